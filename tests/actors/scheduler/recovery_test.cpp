// Sequences outlive their workers. The fake engine checks each output against a cold run.
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::simulation {
namespace {

constexpr cache_geometry geometry = fake_geometry(128);

std::vector<sequence_id> submit_some(fake_engine& engine, std::int32_t count) {
  std::vector<sequence_id> ids;
  ids.reserve(count);
  for (std::int32_t topic = 0; topic < count; ++topic) {
    ids.push_back(engine.submit({.prompt = text(topic % 3, 30 + 25 * topic),
                                 .sampling = {.presence_penalty = 1},
                                 .logprobs = {.prompt_after = 20},
                                 .max_tokens = topic == 4 ? 0 : 40}));
  }
  return ids;
}

}  // namespace

BOOST_AUTO_TEST_CASE(no_token_is_lost_or_repeated_wherever_two_crashes_fall) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    fake_engine engine(geometry, {.cache_memory = 24 * geometry.page_bytes(),
                                  .chunked_prefill_size = 37,
                                  .max_running_requests = 4});
    const auto ids = submit_some(engine, 6);
    for (int crash = 0; crash < 2; ++crash) {
      for (auto steps = 1 + random() % (seed % 2 == 0 ? 2 : 50); steps > 0; --steps) {
        engine.step();
      }
      engine.drop(ids[random() % ids.size()]);
      engine.crash();
    }
    BOOST_REQUIRE_NO_THROW(engine.drain());
  }
}

BOOST_AUTO_TEST_CASE(the_totals_go_on_after_a_crash) {
  fake_engine engine(geometry, {.cache_memory = 24 * geometry.page_bytes()});
  for (int round = 0; round < 2; ++round) {
    submit_some(engine, 8);
    engine.drain();
  }
  const cache_stats before = engine.stats().cache;
  engine.crash();
  const cache_stats after = engine.stats().cache;
  BOOST_TEST(after.free_bytes == after.pool_bytes);
  for (const auto total :
       {&cache_stats::lookups, &cache_stats::hit_tokens, &cache_stats::checkpoints_taken,
        &cache_stats::evicted_pages, &cache_stats::evicted_checkpoints}) {
    BOOST_TEST((before.*total) > 0);
    BOOST_TEST((after.*total) == (before.*total));
  }
}

BOOST_AUTO_TEST_CASE(a_smaller_pool_fails_only_the_sequences_that_have_outgrown_it) {
  fake_engine engine(geometry, {.cache_memory = 4 << 20});
  const sequence_id brief = engine.submit({.prompt = text(0, 50), .max_tokens = 50});
  const sequence_id unbounded = engine.submit({.prompt = text(1, 50), .max_tokens = 5000});
  const sequence_id outgrown = engine.submit({.prompt = text(2, 315), .max_tokens = 50});
  for (int step = 0; step < 10; ++step) {
    engine.step();
  }
  engine.crash(cache::mamba_radix_cache::pool_bytes_for(geometry, 320));
  engine.drain();
  BOOST_TEST(engine.reply_to(brief).tokens.size() == 50U);
  BOOST_TEST(engine.reply_to(unbounded).tokens.size() == 320U - 50U);
  const error cause = engine.reply_to(outgrown).end.value().error.value();
  BOOST_TEST(cause.message.find("the context length is 320 tokens") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(only_the_sequence_that_crashes_the_workers_fails) {
  for (const std::int32_t position : {10, 100}) {  // In its prefill, and in its decode.
    fake_engine engine(geometry, {.cache_memory = 4 << 20});
    const auto ids = submit_some(engine, 6);
    engine.poison(ids[2], position);
    engine.drain();
    BOOST_TEST(engine.crashes() == 3);
    for (const sequence_id id : ids) {
      const auto reason = engine.reply_to(id).end.value().reason;
      BOOST_TEST((reason == (id == ids[2] ? finish_reason::failed : finish_reason::length)));
    }
  }
}

}  // namespace troupe::simulation
