// The order and size of steps. The fake engine checks each output against a cold run.
#include <algorithm>

#include "troupe/tests/simulation/fake_engine.hpp"
#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::simulation {
namespace {

constexpr cache_geometry geometry = fake_geometry(128);
constexpr std::int64_t roomy = 4 << 20;

constexpr std::int64_t pages(std::int64_t count) {
  return count * geometry.page_bytes();
}

}  // namespace

BOOST_AUTO_TEST_CASE(requests_that_arrive_together_share_their_steps) {
  fake_engine engine(geometry, {.cache_memory = roomy});
  for (std::int32_t topic = 0; topic < 40; ++topic) {
    engine.submit({.prompt = text(topic, 50), .max_tokens = 6});
  }
  engine.drain();
  BOOST_TEST(engine.stats().steps == 6);
  BOOST_TEST(engine.stats().generated_tokens == 40 * 6);
}

BOOST_AUTO_TEST_CASE(decodes_take_their_token_on_the_device_and_stop_at_max_tokens) {
  fake_engine engine(geometry, {.cache_memory = roomy});
  engine.run({.prompt = text(0, 8192), .max_tokens = 3});
  BOOST_TEST_REQUIRE(engine.batches().size() == 3U);
  BOOST_TEST(engine.batches()[0].sequences[0].length() == 8192);
  BOOST_TEST(engine.batches()[1].sequences[0].tokens.empty());
  BOOST_TEST(engine.batches()[2].sequences[0].tokens.empty());
}

BOOST_AUTO_TEST_CASE(max_tokens_0_computes_the_prompt_and_samples_nothing) {
  fake_engine engine(geometry, {.cache_memory = roomy});
  BOOST_TEST(engine.run({.prompt = text(0, 100)}).tokens.empty());
  BOOST_TEST(!engine.batches().back().sequences[0].sample);
  BOOST_TEST(engine.hit(text(0, 101)) == 100);
}

BOOST_AUTO_TEST_CASE(no_stop_token_comes_before_min_tokens) {
  fake_engine engine(geometry, {.cache_memory = roomy});
  const reply& answer = engine.run({.prompt = text(0, 5),
                                    .max_tokens = 200,
                                    .min_tokens = 30,
                                    .stop_tokens = {0, 1, 2, 3, 4, 5, 6, 7}});
  BOOST_TEST(answer.tokens.size() > 30U);
  BOOST_TEST((answer.end && answer.end->reason == finish_reason::stop));
}

BOOST_AUTO_TEST_CASE(the_queue_takes_all_samples_or_none_and_a_drop_makes_room) {
  scheduling::scheduler scheduler({.max_running_requests = 1, .max_queued_requests = 2});
  const auto two_samples = [](std::uint64_t id) {
    return submit_sequences{{.prompt = {1}}, sequence_id{id}, {0, 0}};
  };
  scheduler.submit(two_samples(1));
  BOOST_TEST(
      testing::fails_with("--max-queued-requests is 2", [&] { scheduler.submit(two_samples(3)); }));
  BOOST_TEST(scheduler.stats().queued == 2);
  scheduler.drop(std::vector{sequence_id{1}, sequence_id{77}});
  scheduler.submit(two_samples(3));
  BOOST_TEST(scheduler.stats().queued == 3);
}

BOOST_AUTO_TEST_CASE(a_cached_prompt_goes_before_an_earlier_cold_one) {
  fake_engine engine(geometry, {.cache_memory = roomy, .max_running_requests = 1});
  engine.hit(text(0, 3000));
  engine.submit({.prompt = text(1, 10), .max_tokens = 5});
  engine.step();
  const sequence_id cold = engine.submit({.prompt = text(2, 500), .max_tokens = 1});
  const sequence_id cached = engine.submit({.prompt = text(0, 3010), .max_tokens = 1});
  engine.drain();
  BOOST_TEST(engine.reply_to(cached).first_step < engine.reply_to(cold).first_step);
}

BOOST_AUTO_TEST_CASE(an_endless_stream_of_cached_prompts_does_not_starve_a_large_cold_one) {
  // The cold prompt needs nearly the whole pool, so everything else must drain first.
  fake_engine engine(geometry, {.cache_memory = pages(36), .max_running_requests = 4});
  const sequence_spec light{.prompt = text(0, 40), .max_tokens = 4};
  engine.submit(light);
  engine.step();
  const sequence_id cold = engine.submit({.prompt = text(1, 2048), .max_tokens = 1});
  for (std::int32_t step = 0; !engine.reply_to(cold).end && step < 1000; ++step) {
    engine.submit(light);
    engine.step();
  }
  using scheduling::fair_queue;
  // Those that were submitted before the clock passed its deadline: the admitted, and their
  // backlog.
  const std::int64_t admissions = fair_queue::patience * 2048 / fair_queue::admission_ticks;
  BOOST_TEST(engine.reply_to(cold).end.has_value());
  BOOST_TEST(engine.stats().cache.lookups > 4);  // Some passed it.
  BOOST_TEST(engine.stats().cache.lookups <= 2 * admissions);
  engine.drain();
}

BOOST_AUTO_TEST_CASE(a_long_prompt_is_paced_for_the_decodes_and_overtaken_by_short_ones) {
  fake_engine engine(fake_geometry(5384), {.cache_memory = roomy});
  const sequence_id stream = engine.submit({.prompt = text(0, 10), .max_tokens = 500});
  engine.step();
  const sequence_id longest = engine.submit({.prompt = text(1, 262'144), .max_tokens = 1});
  for (std::int32_t topic = 2; !engine.reply_to(longest).end; ++topic) {
    const sequence_id brief = engine.submit({.prompt = text(topic, 100), .max_tokens = 1});
    for (std::int32_t step = 0; step <= max_steps_in_flight; ++step) {
      engine.step();
    }
    BOOST_TEST(engine.reply_to(brief).end.has_value());
  }
  BOOST_TEST(engine.reply_to(stream).tokens.size() == engine.batches().size());
  BOOST_TEST(*std::max_element(engine.step_us().begin(), engine.step_us().end()) <= 200'000);
  // The steps are nearly as long as they may be, too.
  BOOST_TEST(engine.stats().device_busy_us / engine.stats().steps >= 140'000);
}

BOOST_AUTO_TEST_CASE(the_pacer_follows_full_steps_and_ignores_quick_small_ones) {
  scheduling::prefill_pacer pacer(8192);
  pacer.observe(8192, 720'000);
  BOOST_TEST(pacer.work_budget() == 2048);
  pacer.observe(10, 30'000);
  BOOST_TEST(pacer.work_budget() == 2048);
  pacer.observe(2048, 90'000);
  BOOST_TEST(pacer.work_budget() == 4096);
  pacer.observe(4096, 60'000'000);
  BOOST_TEST(pacer.work_budget() == scheduling::prefill_pacer::least_work);
}

BOOST_AUTO_TEST_CASE(the_youngest_is_preempted_and_its_output_goes_on_unchanged) {
  // The victim has come least far, which drafts would leave to chance.
  fake_engine engine(geometry, {.cache_memory = pages(16), .disable_speculation = true});
  // Both are admitted, because all replies so far were short.
  for (std::int32_t count = 0; count < 30; ++count) {
    engine.run({.prompt = {1}, .max_tokens = 400, .stop_tokens = {0, 1, 2, 3, 4, 5, 6, 7}});
  }
  sequence_spec spec{.prompt = text(0, 60),
                     .sampling = {.presence_penalty = 1},
                     .max_tokens = 400,
                     .stop_tokens = {poison}};
  const sequence_id older = engine.submit(spec);
  spec.prompt = text(1, 60);
  const sequence_id younger = engine.submit(spec);
  engine.drain();
  BOOST_TEST(engine.reply_to(older).cache.preemptions == 0);
  BOOST_TEST(engine.reply_to(younger).cache.preemptions == 1);
  BOOST_TEST(engine.reply_to(younger).cache.cached_tokens == 0);
  BOOST_TEST(engine.stats().cache.lookups == 30 + 2);
}

BOOST_AUTO_TEST_CASE(a_preempted_prefill_resumes_from_its_own_state_and_keeps_its_scores) {
  fake_engine engine(geometry, {.cache_memory = pages(13), .chunked_prefill_size = 2});
  engine.submit({.prompt = text(0, 2), .max_tokens = 150});
  engine.step();
  const sequence_id scored =
      engine.submit({.prompt = text(1, 440), .logprobs = {.prompt_after = 5}, .max_tokens = 2});
  engine.drain();
  BOOST_TEST(engine.reply_to(scored).cache.preemptions == 1);
  BOOST_TEST(engine.stats().prefill_tokens == 2 + 440);
}

}  // namespace troupe::simulation
