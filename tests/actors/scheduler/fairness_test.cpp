// How tenants and requests share the engine. The fake engine checks each output against a cold run.
#include <algorithm>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::simulation {
namespace {

using scheduling::scheduler;

constexpr cache_geometry geometry = fake_geometry(128);
constexpr std::int64_t roomy = 4 << 20;
/// A preempted sequence's steps in flight, then the newcomer's own.
constexpr std::int64_t promptly = 8;

constexpr std::int64_t pages(std::int64_t count) {
  return count * geometry.page_bytes();
}

sequence_spec request(const char* tenant, std::int32_t topic, std::int32_t prompt_tokens,
                      std::int32_t max_tokens, std::optional<std::uint64_t> group = {}) {
  return {.prompt = text(topic, prompt_tokens),
          .owner = {tenant},
          .group = group,
          .max_tokens = max_tokens};
}

void run_steps(fake_engine& engine, std::int32_t count) {
  for (; count > 0; --count) {
    engine.step();
  }
}

std::int64_t steps_until_end(fake_engine& engine, sequence_id id) {
  const std::int64_t before = engine.stats().steps;
  while (!engine.reply_to(id).end && engine.step()) {
  }
  BOOST_TEST_REQUIRE(engine.reply_to(id).end.has_value());
  return engine.stats().steps - before;
}

/// Submits to a scheduler that never plans. Returns whether the request was taken.
struct queue_probe {
  bool takes(sequence_spec spec, std::size_t samples = 1) {
    const sequence_id first{std::exchange(next_id, next_id + samples)};
    try {
      queue.submit({std::move(spec), first, std::vector<std::uint64_t>(samples)});
      return true;
    } catch (const failure& refusal) {
      BOOST_TEST((refusal.to_error().code == errc::overloaded));
      return false;
    }
  }

  std::int32_t fill(const sequence_spec& spec) {
    std::int32_t taken = 0;
    while (taken < 1000 && takes(spec)) {
      ++taken;
    }
    return taken;
  }

  scheduler queue{{.max_running_requests = 4, .max_queued_requests = 20}};
  std::uint64_t next_id = 0;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(fairness)

BOOST_AUTO_TEST_CASE(a_newcomer_takes_a_seat_from_samples_a_batch_or_another_tenant) {
  for (const std::string crowd : {"samples", "batch", "tenant"}) {
    BOOST_TEST_INFO_SCOPE(crowd);
    fake_engine engine(geometry, {.cache_memory = roomy, .max_running_requests = 8});
    if (crowd == "samples") {
      engine.submit(request("a", 0, 10, 100), 24);
    }
    for (std::int32_t topic = 0; topic < 24 && crowd != "samples"; ++topic) {
      engine.submit(crowd == "batch" ? request("a", topic, 10, 100, 7)
                                     : request("b", topic, 10, 100));
    }
    run_steps(engine, 5);
    const std::int64_t prefilled = engine.stats().prefill_tokens;
    BOOST_TEST(steps_until_end(engine, engine.submit(request("a", 50, 10, 1))) <= promptly);
    run_steps(engine, 5);
    // The one that gave way has gone on from its own state.
    BOOST_TEST(engine.stats().preemptions == 1);
    BOOST_TEST(engine.stats().prefill_tokens - prefilled == 10 + 1);
    engine.drain();
  }
}

BOOST_AUTO_TEST_CASE(tenants_with_a_backlog_get_equal_seats_and_then_keep_them) {
  fake_engine engine(geometry, {.cache_memory = roomy, .max_running_requests = 8});
  engine.submit(request("a", 0, 10, 200), 40);
  run_steps(engine, 5);
  const sequence_id first_of_b = engine.submit(request("b", 1, 10, 200), 10);
  run_steps(engine, 100);
  BOOST_TEST(std::ranges::count_if(engine.batches().back().sequences,
                                   [&](const auto& one) { return one.id >= first_of_b; }) == 4);
  engine.drain();
  BOOST_TEST(engine.stats().preemptions <= 8);
}

BOOST_AUTO_TEST_CASE(a_step_too_small_for_all_seats_still_has_room_for_a_newcomer) {
  fake_engine engine(geometry, {.cache_memory = roomy, .chunked_prefill_size = 4});
  engine.submit(request("a", 0, 1, 200), 8);
  run_steps(engine, 10);
  BOOST_TEST(steps_until_end(engine, engine.submit(request("b", 1, 1, 1))) <= promptly);
  engine.drain();
}

BOOST_AUTO_TEST_CASE(equal_requests_take_turns_when_no_seat_comes_free) {
  fake_engine engine(geometry, {.cache_memory = roomy, .max_running_requests = 2});
  for (std::int32_t topic = 0; topic < 2; ++topic) {
    engine.submit(request("a", topic, 10, 900));
  }
  run_steps(engine, 10);
  const std::int64_t early = steps_until_end(engine, engine.submit(request("a", 2, 10, 1)));
  BOOST_TEST(early > 200);
  BOOST_TEST(early <= std::int64_t{scheduler::turn_steps} + promptly);
  run_steps(engine, 50);
  BOOST_TEST(steps_until_end(engine, engine.submit(request("a", 3, 10, 1))) <= promptly);
  engine.drain();
  BOOST_TEST(engine.stats().prefill_tokens == 4 * 10 + 2);
}

BOOST_AUTO_TEST_CASE(prefill_is_shared_with_another_tenant_and_with_a_batch) {
  for (const bool is_batch : {false, true}) {
    fake_engine engine(geometry, {.cache_memory = roomy, .chunked_prefill_size = 500});
    for (std::int32_t topic = 0; topic < 60; ++topic) {
      engine.submit(is_batch ? request("b", topic, 500, 1, 7) : request("a", topic, 500, 1));
    }
    run_steps(engine, 2);
    // It takes 4 steps alone.
    const std::int64_t steps = steps_until_end(engine, engine.submit(request("b", 99, 2000, 1)));
    BOOST_TEST(steps >= 6);
    BOOST_TEST(steps <= 14);
    engine.drain();
  }
}

BOOST_AUTO_TEST_CASE(a_newcomer_takes_memory_from_a_tenant_or_batch_that_fills_the_pool) {
  for (const bool is_batch : {false, true}) {
    fake_engine engine(geometry, {.cache_memory = pages(64)});
    for (std::int32_t topic = 0; topic < 12; ++topic) {
      engine.submit(is_batch ? request("b", topic, 385, 60, 7) : request("a", topic, 385, 60));
    }
    run_steps(engine, 5);
    BOOST_TEST(steps_until_end(engine, engine.submit(request("b", 99, 900, 1))) <= 2 * promptly);
    engine.drain();
  }
}

BOOST_AUTO_TEST_CASE(short_prompts_pass_long_ones_that_do_not_fit_and_those_get_their_turn) {
  fake_engine engine(geometry, {.cache_memory = pages(40), .max_running_requests = 4});
  const sequence_id holder = engine.submit(request("a", 0, 300, 1500));
  run_steps(engine, 2);
  std::vector<sequence_id> long_ones;
  for (std::int32_t topic = 1; topic <= 3; ++topic) {
    long_ones.push_back(engine.submit(request("a", topic, 2300, 1)));
  }
  for (std::int32_t topic = 10; topic < 90; ++topic) {
    BOOST_TEST_REQUIRE(steps_until_end(engine, engine.submit(request("a", topic, 8, 1))) <=
                       promptly);
  }
  BOOST_TEST(!engine.reply_to(long_ones.front()).end);

  // Short ones now overlap without end, and one that passed would run for very long.
  engine.submit(request("a", 5, 8, 700));
  run_steps(engine, 5);
  engine.drop(holder);
  std::int32_t steps = 0;
  for (; !engine.reply_to(long_ones.front()).end && steps < 1000; ++steps) {
    engine.submit(request("a", 100 + steps, 8, 3));
    engine.step();
  }
  BOOST_TEST(steps <= std::int64_t{scheduler::turn_steps} + 3 * promptly);
  engine.drain();
}

BOOST_FIXTURE_TEST_CASE(a_full_queue_still_has_a_part_for_each_other_tenant, queue_probe) {
  BOOST_TEST(fill(request("a", 0, 1, 1)) == 24);
  BOOST_TEST(fill(request("b", 0, 1, 1)) == 12);
  BOOST_TEST(!takes(request("c", 0, 1, 1), 9));
  BOOST_TEST(takes(request("c", 0, 1, 1), 8));
  BOOST_TEST(!takes(request("a", 0, 1, 1)));
}

BOOST_FIXTURE_TEST_CASE(a_batch_that_fills_the_queue_leaves_a_part_for_other_requests,
                        queue_probe) {
  BOOST_TEST(fill(request("a", 0, 1, 1, 7)) == 24);
  BOOST_TEST(fill(request("a", 0, 1, 1, 8)) == 12);
  BOOST_TEST(fill(request("a", 0, 1, 1)) == 12);
}

BOOST_AUTO_TEST_CASE(queued_prompt_tokens_count_once_a_request_and_are_shared_too) {
  scheduling::fair_queue queue;
  const auto has_room = [&](const char* tenant, std::int64_t tokens) {
    return queue.has_room(request(tenant, 0, 1, 1, 7), &scheduling::account::prompt_tokens, tokens,
                          1000);
  };
  queue.open(request("a", 0, 900, 1, 7), sequence_id{0}, 128);
  BOOST_TEST(has_room("a", 100));
  BOOST_TEST(!has_room("a", 101));
  BOOST_TEST(has_room("b", 500));
  BOOST_TEST(!has_room("b", 501));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::simulation
