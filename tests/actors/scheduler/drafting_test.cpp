#include <numeric>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::scheduling {
namespace {

using simulation::fake_engine;
using simulation::text;
using tokens = std::vector<token_id>;

token_window window_of(const tokens& all) {
  token_window window;
  std::ranges::for_each(all, [&](token_id token) { window.append(token); });
  return window;
}

tokens guess_after(const tokens& prompt, std::int32_t most) {
  suffix_guesser guesser(nullptr);
  guesser.skim(prompt);
  return guesser.next(most, {}).tokens;
}

fake_engine make_engine(engine_options options = {}) {
  options.cache_memory = 1 << 20;
  return {simulation::fake_geometry(23), options};
}

/// The steps that a reply of 400 tokens takes.
std::int64_t steps_for(fake_engine& engine, sequence_spec spec = {}) {
  spec.prompt = text(0, 50);
  spec.max_tokens = 400;
  const auto before = engine.stats().steps;
  engine.run(std::move(spec));
  return engine.stats().steps - before;
}

/// Plays one sequence that copies its prompt, on a device whose steps take `time(drafts)`. Returns
/// the mean time for a token.
template <class Time>
double time_a_token(std::int32_t one_wrong_in, Time time) {
  const auto request = std::make_shared<submission>();
  request->spec = std::make_shared<sequence_spec>(
      sequence_spec{.prompt = text(0, 2000), .max_tokens = 1 << 20});
  scheduled_sequence sequence({}, request, 0);
  sequence.prefill_tokens = sequence.prompt_tokens;
  const auto draw = [&] {
    const bool is_wrong = simulation::mix(sequence.known(), 1) % one_wrong_in == 0;
    return is_wrong ? 5000 + sequence.known() : 1000 + sequence.known() % 1000;
  };
  drafter chooser({});
  std::int64_t total = 0;
  for (std::uint64_t step = 0; step < 3000; ++step) {
    chooser.choose(std::array{&sequence}, step, 100);
    const auto& drafts = sequence.drafting.drafts;
    for (std::size_t at = 0; sequence.generated.push_back(draw()),
                     at < drafts.size() && drafts[at] == sequence.generated.back();) {
      ++at;
    }
    const auto count = static_cast<std::int32_t>(drafts.size());
    chooser.observe_step({1, count}, time(count));
    total += time(count);
  }
  return static_cast<double>(total) / static_cast<double>(sequence.generated.size());
}

BOOST_AUTO_TEST_SUITE(drafting)

BOOST_AUTO_TEST_CASE(the_longest_match_wins_and_then_the_latest) {
  BOOST_TEST(guess_after({9, 1, 2, 3, 4, 8, 1, 2, 3, 5, 9, 1, 2, 3}, 2) == (tokens{4, 8}));
  BOOST_TEST(guess_after({9, 1, 2, 3, 4, 8, 1, 2, 3, 5, 7, 1, 2, 3}, 2) == (tokens{5, 7}));
  BOOST_TEST(guess_after({1, 2, 4, 1, 2}, 2).empty());
}

BOOST_AUTO_TEST_CASE(a_repetition_goes_on_past_the_end) {
  BOOST_TEST(guess_after({1, 2, 1, 2, 1}, 5) == (tokens{2, 1, 2, 1, 2}));
}

BOOST_AUTO_TEST_CASE(one_token_after_an_edit_finds_the_place_again) {
  const auto guess_after_copying = [](std::int32_t copied, const tokens& rest) {
    tokens prompt(100);
    std::iota(prompt.begin(), prompt.end(), 0);
    suffix_guesser guesser(nullptr);
    match_odds odds;
    guesser.skim(prompt);
    for (const auto& part : {tokens(&prompt[20 - copied], &prompt[20]), rest}) {
      std::ranges::for_each(part, [&](token_id token) { guesser.read(token, odds); });
    }
    return guesser.next(2, odds).tokens;
  };
  BOOST_TEST(guess_after_copying(10, {500, 501, 20}) == (tokens{21, 22}));
  BOOST_TEST(guess_after_copying(10, {500, 21}) == (tokens{22, 23}));
  BOOST_TEST(guess_after_copying(10, {25}) == (tokens{26, 27}));
  BOOST_TEST(guess_after_copying(10, {80}).empty());
  BOOST_TEST(guess_after_copying(4, {500, 21}).empty());
}

BOOST_AUTO_TEST_CASE(a_window_finds_what_it_holds_and_nothing_older) {
  tokens all(token_window::capacity * 5 / 2);
  std::iota(all.begin(), all.end(), 0);
  const auto window = window_of(all);
  const auto find = [&](token_id last) {
    return window.find_suffix_of(window_of({last - 3, last - 2, last - 1, last}));
  };
  const auto oldest = static_cast<token_id>(window.end() - token_window::capacity);
  for (const token_id last : {oldest + 3, oldest + 70000, all.back() - 1}) {
    BOOST_TEST(find(last).position == last + 1);
    BOOST_TEST(find(last).length == 4);
  }
  BOOST_TEST(find(oldest).length == 0);
  BOOST_TEST(find(all.back()).length == 0);
}

BOOST_AUTO_TEST_CASE(drafts_are_taken_as_far_as_they_pay) {
  BOOST_TEST(time_a_token(1000, [](int drafts) { return 1000 + 20 * drafts; }) < 180);
  BOOST_TEST(time_a_token(1000, [](int drafts) { return drafts <= 3 ? 1000 : 9000; }) < 300);
  BOOST_TEST(time_a_token(1000, [](int drafts) { return 1000 + 1100 * drafts; }) < 1020);
  BOOST_TEST(time_a_token(2, [](int drafts) { return 1000 + 900 * drafts; }) < 1020);
}

BOOST_AUTO_TEST_CASE(only_a_slow_step_with_doubtful_drafts_is_waited_for) {
  const auto request = std::make_shared<submission>();
  request->spec = std::make_shared<sequence_spec>(
      sequence_spec{.prompt = simulation::join(text(0, 40), text(0, 8)), .max_tokens = 100});
  scheduled_sequence sequence({}, request, 0);
  sequence.prefill_tokens = sequence.prompt_tokens;
  drafter chooser({});
  const auto choose = [&] { chooser.choose(std::array{&sequence}, 0, 100); };
  choose();
  BOOST_TEST(sequence.drafting.drafts.empty());
  BOOST_TEST(!chooser.should_await_result(20'000));
  for (std::int32_t step = 0; step < 3; ++step) {
    chooser.observe_step({1, 0}, 1000);
  }
  choose();
  BOOST_TEST(chooser.should_await_result(20'000));
  BOOST_TEST(!chooser.should_await_result(2'000));
}

BOOST_AUTO_TEST_CASE(neither_masks_nor_a_long_context_make_drafts_look_dear) {
  draft_costs costs;
  const auto time = [&](step_size size, std::int64_t plain_us, std::int64_t drafted_us) {
    for (std::int32_t step = 0; step < 20; ++step) {
      size.drafts = costs.knows_plain_step(size) ? 7 : 0;
      costs.observe(size, size.drafts > 0 ? drafted_us : plain_us);
    }
  };
  time({.sequences = 1}, 1000, 1200);
  time({.sequences = 1, .is_masked = true}, 1100, 9000);
  time({.sequences = 1, .context = 200'000}, 5000, 6000);
  BOOST_TEST(costs.slowdown({1, 7}) == 1.2, boost::test_tools::tolerance(0.01));
  BOOST_TEST(costs.slowdown({.sequences = 1, .drafts = 7, .is_masked = true}) > 8);
}

BOOST_AUTO_TEST_CASE(forced_text_is_not_drafted_once_the_model_cuts_it_otherwise) {
  const auto request = std::make_shared<submission>();
  request->spec = std::make_shared<sequence_spec>(
      sequence_spec{.prompt = {1}, .max_tokens = 100, .masked = true});
  scheduled_sequence sequence({}, request, 0);
  sequence.prefill_tokens = sequence.steps_in_flight = 1;
  sequence.mask = next_mask{.forced = text(0, 20)};
  drafter chooser({});
  const auto drafts_after = [&](token_id drawn) {
    for (std::uint64_t step = 0; step < 40; ++step) {
      chooser.observe_forced(sequence, std::array{drawn});
      chooser.observe_step({.sequences = 1, .is_masked = true}, 1000);
    }
    sequence.drafting.drafts.clear();
    chooser.choose(std::array{&sequence}, 0, 100);
    return sequence.drafting.drafts.size();
  };
  BOOST_TEST(drafts_after(5) == 0U);
  BOOST_TEST(drafts_after(sequence.mask->forced.front()) > 0U);
}

BOOST_AUTO_TEST_CASE(a_key_with_many_salts_pushes_out_only_its_own_replies) {
  earlier_replies replies;
  const auto kept = replies.of({.tenant = "modest"});
  for (std::size_t salt = 0; salt < 2 * earlier_replies::most_owners; ++salt) {
    replies.of({"greedy", std::to_string(salt)});
  }
  BOOST_TEST(replies.of({.tenant = "modest"}) == kept);
}

BOOST_AUTO_TEST_CASE(a_reply_drafts_for_its_own_key_and_salt_until_a_flush) {
  auto engine = make_engine();
  const auto first = steps_for(engine);
  BOOST_TEST(first > 350);
  BOOST_TEST(steps_for(engine) < first / 4);
  BOOST_TEST(steps_for(engine, {.owner = {.tenant = "other"}}) > 350);
  BOOST_TEST(steps_for(engine, {.owner = {.salt = "other"}}) > 350);
  engine.flush();
  BOOST_TEST(steps_for(engine) > 350);
}

BOOST_AUTO_TEST_CASE(nothing_is_kept_without_the_cache_and_nothing_drafted_without_speculation) {
  for (const engine_options& options :
       {engine_options{.disable_radix_cache = true}, {.disable_speculation = true}}) {
    auto engine = make_engine(options);
    steps_for(engine);
    BOOST_TEST(steps_for(engine) > 350);
    BOOST_TEST((engine.stats().speculation.chains == 0 || !options.disable_speculation));
  }
}

BOOST_AUTO_TEST_CASE(masked_sequences_draft_too) {
  auto engine = make_engine();
  steps_for(engine, {.masked = true});
  BOOST_TEST(steps_for(engine, {.masked = true}) < 100);
}

BOOST_AUTO_TEST_CASE(a_fixed_number_of_the_heads_drafts_is_kept_to) {
  auto engine =
      make_engine({.speculative_algorithm = draft_source::head, .speculative_num_steps = 3});
  steps_for(engine);
  const auto totals = engine.stats().speculation;
  BOOST_TEST(totals.drafted_tokens > 3 * (totals.chains - 3));
  BOOST_TEST(totals.drafted_tokens <= 3 * totals.chains);
  BOOST_TEST(totals.accept_length() > 2);
}

BOOST_AUTO_TEST_CASE(a_head_that_fails_is_only_probed_and_is_taken_up_when_it_mends) {
  const auto request = std::make_shared<submission>();
  request->spec = std::make_shared<sequence_spec>(sequence_spec{.prompt = {1}, .max_tokens = 100});
  scheduled_sequence sequence({}, request, 0);
  sequence.prefill_tokens = sequence.prompt_tokens;
  drafter chooser({});
  chooser.set_has_head(true);
  const auto drafts_in_1000_steps = [&](bool is_right) {
    std::int32_t total = 0;
    for (std::uint64_t step = 0; step < 1000; ++step) {
      chooser.choose(std::array{&sequence}, step, 100);
      const auto drafts = static_cast<std::int32_t>(sequence.drafting.drafts.size());
      chooser.observe_step({1, drafts, drafts}, 1000 + 120 * drafts);
      if (drafts > 0) {
        chooser.observe_head(sequence.drafting, drafts, is_right ? drafts : 0);
      }
      total += drafts;
    }
    return total;
  };
  drafts_in_1000_steps(false);
  BOOST_TEST(drafts_in_1000_steps(false) < 20);
  BOOST_TEST(drafts_in_1000_steps(true) > 3000);
}

// https://github.com/vllm-project/vllm/issues/38182, and 44858
BOOST_AUTO_TEST_CASE(a_stop_among_drafts_leaves_the_checkpoint_that_plain_decoding_does) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const auto next_turns_hit = [&](const engine_options& options) {
      auto engine = make_engine(options);
      const sequence_spec spec{
          .prompt = text(0, 50), .sampling = {.seed = seed}, .max_tokens = 400, .stop_tokens = {3}};
      const auto turn = simulation::join(spec.prompt, engine.run(spec).tokens);
      return engine.hit(simulation::join(turn, text(1, 9)));
    };
    BOOST_TEST(
        next_turns_hit({.speculative_algorithm = draft_source::head, .speculative_num_steps = 7}) ==
        next_turns_hit({.disable_speculation = true}));
  }
}

BOOST_AUTO_TEST_CASE(a_next_turn_that_comes_at_once_hits_the_whole_reply) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    auto engine =
        make_engine({.speculative_algorithm = draft_source::head, .speculative_num_steps = 7});
    const sequence_id id = engine.submit(
        {.prompt = text(0, 50), .sampling = {.seed = seed}, .max_tokens = 400, .stop_tokens = {3}});
    while (!engine.reply_to(id).end) {
      engine.step();
    }
    const auto turn = simulation::join(text(0, 50), engine.reply_to(id).tokens);
    BOOST_TEST(engine.hit(simulation::join(turn, text(1, 9))) == std::ssize(turn));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::scheduling
