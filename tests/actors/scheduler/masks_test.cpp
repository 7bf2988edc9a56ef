// Masked draws, and masks that come late. The fake engine checks each output against a cold run.
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::simulation {
namespace {

constexpr cache_geometry geometry = fake_geometry(128);

sequence_spec guided(std::int32_t topic, std::int32_t max_tokens = 40) {
  return {.prompt = text(topic, 100), .max_tokens = max_tokens, .masked = true};
}

struct roomy {
  void step(std::int32_t count) {
    for (; count > 0; --count) {
      BOOST_TEST_REQUIRE(engine.step());
    }
  }

  void run_until_it_waits() {
    while (engine.step()) {
    }
  }

  fake_engine engine{geometry, {.cache_memory = 64 * geometry.page_bytes()}};
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(masks, roomy)

BOOST_AUTO_TEST_CASE(a_masked_sequence_is_in_every_step_and_is_planned_ahead) {
  const auto id = engine.submit(guided(0));
  engine.submit({.prompt = text(1, 100), .max_tokens = 40});
  step(5);
  engine.plan();  // Its next mask has come.
  BOOST_TEST(engine.stats().steps_in_flight == max_steps_in_flight);
  engine.drain();
  BOOST_TEST(engine.stats().steps == 40);
  BOOST_TEST(engine.reply_to(id).cache.preemptions == 0);
}

BOOST_AUTO_TEST_CASE(a_late_mask_holds_others_up_once_and_then_only_its_own_sequence) {
  const auto slow = engine.submit(guided(0));
  const auto other = engine.submit({.prompt = text(1, 100), .max_tokens = 200});
  step(5);
  engine.hold_masks_of(slow);
  run_until_it_waits();
  engine.tick();
  BOOST_TEST(!engine.step());
  engine.tick();
  step(20);

  engine.release_masks();
  step(6);
  const auto prefilled = engine.stats().prefill_tokens;
  BOOST_TEST(prefilled < 200 + 10);  // Its prompt was still cached.
  engine.hold_masks_of(slow);
  run_until_it_waits();
  BOOST_TEST(engine.reply_to(other).end.has_value());
  engine.release_masks();
  engine.drain();
  BOOST_TEST(engine.stats().prefill_tokens == prefilled);
}

BOOST_AUTO_TEST_CASE(a_late_mask_that_delays_nobody_else_is_waited_for) {
  const auto slow = engine.submit(guided(0));
  step(5);
  engine.hold_masks_of(slow);
  for (int tick = 0; tick < 4; ++tick) {
    run_until_it_waits();
    engine.tick();
  }
  engine.release_masks();
  engine.drain();
  BOOST_TEST(engine.reply_to(slow).cache.preemptions == 0);
}

BOOST_AUTO_TEST_CASE(a_sequence_keeps_its_place_through_crashes_and_preemption) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    fake_engine small(geometry,
                      {.cache_memory = 14 * geometry.page_bytes(), .chunked_prefill_size = 37});
    const auto first = small.submit(guided(0, 150), 3);
    small.submit(guided(1, 150));
    for (int crash = 0; crash < 2; ++crash) {
      crash == static_cast<int>(seed % 3) ? small.hold_masks_of(first) : small.release_masks();
      for (auto steps = 1 + random() % 60; steps > 0; --steps) {
        small.step();
        small.tick();
      }
      small.crash();
    }
    small.release_masks();
    small.drain();
    BOOST_TEST(small.reply_to(first).tokens.size() == 150U);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::simulation
