// The host and disk tiers, and KV events. The fake engine checks each output against a cold run.
#include <boost/test/unit_test.hpp>

#include "troupe/actors/cache_manager/pool_sizing.hpp"
#include "troupe/tests/simulation/fake_engine.hpp"
#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::simulation {
namespace {

constexpr cache_geometry hybrid = fake_geometry(1000);
constexpr std::int64_t entry_bytes = hybrid.state_bytes + 1024 * hybrid.token_bytes;

/// Sizes are in entries of about 1,000 tokens.
engine_options tiered(std::int64_t pool, std::int64_t host, const char* disk = "") {
  return {.cache_memory = pool * entry_bytes,
          .host_cache_memory = host * (entry_bytes + hybrid.page_bytes()),
          .cache_dir = disk};
}

/// Makes every earlier entry leave the pool. A prompt of this length leaves one checkpoint.
void flood(fake_engine& engine, std::int32_t prompts = 30) {
  for (std::int32_t topic = 500; topic < 500 + prompts; ++topic) {
    engine.run({.prompt = text(topic + 100 * engine.stats().cache.lookups, 961), .max_tokens = 1});
  }
}

cache_usage usage_of(fake_engine& engine, std::vector<token_id> prompt) {
  return engine.run({.prompt = std::move(prompt), .max_tokens = 1}).cache;
}

/// The blocks that a subscriber believes in.
std::map<cache_medium, std::set<std::uint64_t>> announced(const fake_engine& engine) {
  std::map<cache_medium, std::set<std::uint64_t>> blocks;
  for (const cache_event& event : engine.events()) {
    if (event.what == cache_event::kind::cleared) {
      blocks.clear();
    }
    auto& known = blocks[event.medium];
    TROUPE_ENSURE(!event.parent || known.contains(*event.parent));
    for (const std::uint64_t block : event.blocks) {
      TROUPE_ENSURE(event.what == cache_event::kind::stored ? known.insert(block).second
                                                            : known.erase(block) == 1);
    }
  }
  return blocks;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(tiers)

// https://github.com/vllm-project/vllm/issues/51094
BOOST_AUTO_TEST_CASE(a_repeat_hits_all_but_its_last_token_in_every_tier) {
  for (const cache_geometry geometry : {hybrid, fake_geometry(0)}) {
    for (const std::int32_t length : {64, 65, 128, 129, 401}) {
      fake_engine engine(geometry, tiered(3, 100, "folder"));
      engine.hit(text(1, length));
      flood(engine);
      const cache_usage from_host = usage_of(engine, text(1, length));
      BOOST_TEST(from_host.cached_tokens == length - 1);
      BOOST_TEST(from_host.host_tokens == length - 1);
      engine.save();
      engine.crash();
      const std::int32_t wanted = geometry.has_state() ? length - 1 : (length - 1) / 64 * 64;
      BOOST_TEST(usage_of(engine, text(1, length)).disk_tokens == wanted);
    }
  }
}

// https://github.com/sgl-project/sglang/issues/26728
BOOST_AUTO_TEST_CASE(with_both_tiers_full_a_restore_keeps_its_own_entry) {
  fake_engine engine(hybrid, tiered(3, 2));
  for (std::int32_t turn = 0; turn < 40; ++turn) {
    engine.hit(text(turn * turn % 7, 961));
  }
  BOOST_TEST(engine.stats().cache.host.hit_tokens >= 5 * 960);
}

// https://github.com/vllm-project/vllm/issues/45704
BOOST_AUTO_TEST_CASE(entries_are_right_even_if_their_copies_run_as_late_as_they_may) {
  fake_engine engine(hybrid, tiered(3, 100));
  engine.hold_tier_jobs(true);
  engine.hit(text(1, 961));
  flood(engine);
  BOOST_TEST(engine.stalls() > 0);
  engine.hold_tier_jobs(false);
  BOOST_TEST(usage_of(engine, text(1, 961)).host_tokens == 960);
}

BOOST_AUTO_TEST_CASE(steady_traffic_waits_for_no_copy) {
  auto options = tiered(64, 128);
  options.max_running_requests = 2;
  fake_engine engine(hybrid, options);
  for (std::int32_t topic = 0; topic < 300; ++topic) {
    engine.submit({.prompt = text(topic, 1000), .max_tokens = 4});
  }
  engine.drain();
  BOOST_TEST(engine.stats().cache.host.used_bytes > 100 * entry_bytes);
  BOOST_TEST(engine.stalls() == 0);
}

BOOST_AUTO_TEST_CASE(short_entries_build_no_long_queue_of_copies_for_a_step_to_wait_behind) {
  const auto longest_queue = [](std::int32_t length) {
    auto options = tiered(400, 400);
    options.max_running_requests = 2;
    fake_engine engine(hybrid, options);
    engine.hold_tier_jobs(true);
    for (std::int32_t topic = 0; topic < 700; ++topic) {
      engine.submit({.prompt = text(topic, length), .max_tokens = 1 + topic % 2});
    }
    std::int64_t longest = 0;
    while (engine.step()) {
      longest = std::max<std::int64_t>(longest, engine.stats().cache.host.transfers);
    }
    return longest;
  };
  const std::int64_t states_ahead = 400 / 8 * entry_bytes / hybrid.state_bytes;
  BOOST_TEST(longest_queue(449) <= states_ahead / 3 + 4);
  BOOST_TEST(longest_queue(513) > states_ahead / 3 + 4);
}

BOOST_AUTO_TEST_CASE(a_sequence_that_waits_for_the_host_holds_up_nobody) {
  fake_engine engine(hybrid, tiered(6, 100));
  engine.hit(text(1, 961));
  flood(engine);
  engine.hold_tier_jobs(true);
  const sequence_id waiting = engine.submit({.prompt = text(1, 961), .max_tokens = 3});
  const sequence_id other = engine.submit({.prompt = text(2, 20), .max_tokens = 3});
  while (engine.step()) {
  }
  BOOST_TEST(engine.reply_to(other).end.has_value());
  BOOST_TEST(engine.reply_to(other).first_step < engine.reply_to(waiting).first_step);
  engine.hold_tier_jobs(false);
  engine.drain();
  BOOST_TEST(engine.reply_to(waiting).cache.host_tokens == 960);
}

BOOST_AUTO_TEST_CASE(sequences_that_end_together_go_to_the_disk_a_few_at_a_time) {
  fake_engine engine(hybrid, tiered(100, 100, "folder"));
  for (std::int32_t topic = 0; topic < 20; ++topic) {
    engine.submit({.prompt = text(topic, 193), .max_tokens = 30});
  }
  while (engine.stats().running < 20) {
    engine.step();
  }
  engine.hold_tier_jobs(true);
  engine.drain();
  BOOST_TEST(engine.stats().cache.host.transfers <= 3);
  engine.hold_tier_jobs(false);
  engine.drain();
  engine.crash();
  for (std::int32_t topic = 0; topic < 20; ++topic) {
    BOOST_TEST(usage_of(engine, text(topic, 193)).disk_tokens == 192);
  }
}

BOOST_AUTO_TEST_CASE(a_disk_that_hangs_keeps_no_seat_and_is_given_up) {
  auto options = tiered(6, 100, "folder");
  options.max_running_requests = 1;
  fake_engine engine(hybrid, options);
  engine.hold_tier_jobs(true);
  const sequence_id waiting = engine.submit({.prompt = text(1, 100), .max_tokens = 3});
  engine.step();
  const sequence_id other = engine.submit({.prompt = text(2, 31), .max_tokens = 3});
  while (engine.step()) {
  }
  BOOST_TEST(engine.reply_to(other).end.has_value());
  BOOST_TEST(engine.reply_to(waiting).tokens.empty());
  for (std::int64_t tick = 0; tick < cache::disk_tier::patience_ticks; ++tick) {
    engine.tick_disk();
  }
  engine.drain();
  BOOST_TEST(engine.stats().cache.disk.failures == 1);
  BOOST_TEST(engine.hit(text(3, 100)) == 0);  // It does not wait at all.
}

BOOST_AUTO_TEST_CASE(samples_of_one_prompt_read_and_restore_its_pages_once) {
  fake_engine engine(hybrid, tiered(20, 100, "folder"));
  engine.hit(text(1, 961));
  engine.crash();
  const sequence_id first = engine.submit({.prompt = text(1, 961), .max_tokens = 2}, 8);
  engine.drain();
  std::int64_t restored_pages = 0;
  for (const host_copy& copy : engine.copies()) {
    restored_pages += copy.direction == copy_direction::to_device ? std::ssize(copy.pages) : 0;
  }
  BOOST_TEST(restored_pages == 15);
  BOOST_TEST(engine.stats().cache.disk.read_bytes == 1);  // The fake disk counts reads.
  BOOST_TEST(engine.reply_to(sequence_id{first.value() + 7}).cache.cached_tokens == 960);
}

BOOST_AUTO_TEST_CASE(a_preempted_sequence_parks_on_the_host) {
  const auto recomputed = [](std::int64_t host) {
    auto options = tiered(3, host);
    options.max_running_requests = 1;
    fake_engine engine(hybrid, options);
    for (const char* tenant : {"a", "b", "c"}) {
      engine.submit({.prompt = text(1, 2000), .owner = {tenant}, .max_tokens = 700});
    }
    engine.drain();
    BOOST_TEST(engine.stats().preemptions >= 3);
    return engine.stats().prefill_tokens - 3 * 2000 - engine.stats().preemptions;
  };
  BOOST_TEST(recomputed(0) > 6000);
  BOOST_TEST(recomputed(100) == 0);
}

BOOST_AUTO_TEST_CASE(a_flush_and_a_failure_reach_every_tier) {
  fake_engine engine(hybrid, tiered(3, 100, "folder"));
  engine.hit(text(1, 961));
  engine.hit(join(text(1, 961), {poison}));
  BOOST_TEST(engine.disk().empty());
  BOOST_TEST(engine.stats().cache.host.used_bytes == 0);
  flood(engine, 5);
  engine.flush();
  BOOST_TEST(engine.disk().empty());
  BOOST_TEST(engine.stats().cache.host.used_bytes == 0);
}

BOOST_AUTO_TEST_CASE(the_host_tier_is_on_by_default_only_beside_a_gpu_or_before_a_disk) {
  const auto size = [](engine_options options, bool is_apart, bool is_restart = false) {
    options.cache_memory = options.cache_memory.value_or(1 << 20);
    const std::array reports{
        worker_report{
            .geometry = hybrid, .free_bytes = 1 << 30, .host = {64 << 20, 16 << 20, is_apart}},
        worker_report{
            .geometry = hybrid, .free_bytes = 1 << 30, .host = {48 << 20, 12 << 20, is_apart}}};
    return cache::size_pool(options, reports, is_restart).host_bytes;
  };
  BOOST_TEST(size({}, false) == 0);
  BOOST_TEST(size({}, true) == 8 << 20);
  BOOST_TEST(size({.cache_memory = 4 << 20}, true) == 12 << 20);
  BOOST_TEST(size({.cache_dir = "folder"}, false) == 2 << 20);
  BOOST_TEST(size({.hicache_ratio = 20}, false) == 20 << 20);
  BOOST_TEST(size({.host_cache_memory = 0, .hicache_ratio = 2}, true) == 0);
  BOOST_TEST(size({.disable_radix_cache = true}, true) == 0);
  BOOST_TEST(size({.host_cache_memory = 50 << 20}, true, true) == 8 << 20);
  BOOST_TEST(
      testing::fails_with("has only 48", [&] { size({.host_cache_memory = 50 << 20}, true); }));
  BOOST_TEST(testing::fails_with("one entry", [&] { size({.host_cache_memory = 100}, true); }));
}

BOOST_AUTO_TEST_CASE(events_name_just_the_blocks_that_can_be_hit) {
  for (const cache_geometry geometry : {hybrid, fake_geometry(0)}) {
    auto options = tiered(3, 4);
    options.on_cache_events = [](const auto& /*the fake engine takes them itself*/) {};
    fake_engine engine(geometry, options);
    engine.run({.prompt = text(1, 200), .owner = {.salt = "secret"}, .max_tokens = 1});
    BOOST_TEST(engine.events().size() == 1U);
    engine.hit(text(1, 200));
    BOOST_TEST(engine.events().at(1).tokens == text(1, 192));
    const auto own = announced(engine)[cache_medium::device];
    BOOST_TEST(own.size() == 3U);
    flood(engine);
    auto known = announced(engine);
    BOOST_TEST(!known[cache_medium::device].contains(*own.begin()));
    BOOST_TEST(!known[cache_medium::host].contains(*own.begin()));
    BOOST_TEST(!known[cache_medium::host].empty());
    BOOST_TEST(engine.hit(text(1, 200)) == 0);
    engine.flush();
    BOOST_TEST(announced(engine)[cache_medium::device].empty());
  }
}

// https://github.com/sgl-project/sglang/issues/23678
BOOST_AUTO_TEST_CASE(pages_that_lead_to_no_checkpoint_are_not_announced) {
  engine_options options{.cache_memory = 8 * entry_bytes, .chunked_prefill_size = 128};
  options.on_cache_events = [](const auto& /*the fake engine takes them itself*/) {};
  fake_engine engine(fake_geometry(5384), options);
  engine.submit({.prompt = text(1, 1000), .max_tokens = 1});
  engine.step();
  engine.step();
  BOOST_TEST(engine.stats().cache.kv_bytes > 0);
  BOOST_TEST(announced(engine)[cache_medium::device].empty());
  engine.drain();
  BOOST_TEST(announced(engine)[cache_medium::device].size() == 15U);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::simulation
