#include "troupe/actors/worker/device_worker.hpp"

#include <barrier>

#include "troupe/tests/support/expect_failure.hpp"
#include "troupe/tests/support/model_copy.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::worker {
namespace {

using testing::fails_with;
using testing::page_at;
using testing::state_at;

struct demo_worker {
  model_shard shard;
  kernels::all_gather exchange;
  device_worker worker{{.model_path = testing::demo_model, .cpu_threads = 1},
                       {.shard = shard,
                        .device = device_kind::cpu,
                        .mla_prefix_chunk_size = 64,
                        .max_context = 128,
                        .chunked_prefill_size = 64,
                        .max_running_requests = 2,
                        .speculates = true},
                       read_model_config(testing::demo_model),
                       exchange,
                       [] {}};
  bind_worker binding{{translator_id{1}, 0}, worker.report().geometry, 4 << 20};

  /// Four tokens on a fresh state.
  batch first_batch() const {
    return {.identity = binding.identity,
            .transfers = {state_clear{state_at(0)}},
            .seats = {{.sampling = {.temperature = 0, .seed = 0}, .output_logprobs = true}},
            .sequences = {{.tokens = {771, 40, 41, 42},
                           .pages = {page_at(20)},
                           .state = state_at(0),
                           .sample = true}}};
  }

  /// The same, as step 7, with a draw that waits for its mask.
  batch masked_batch() const {
    auto work = first_batch();
    work.step = 7;
    work.sequences[0].masked = true;
    return work;
  }

  /// Decodes the token that the first batch drew.
  batch second_batch() const {
    return {.identity = binding.identity,
            .serial = 1,
            .step = 8,
            .sequences = {
                {.position = 4, .pages = {page_at(20)}, .state = state_at(0), .sample = true}}};
  }

  static step_masks allowing_only(token_id token, std::uint32_t epoch = 0, std::uint64_t step = 7) {
    std::vector<std::uint32_t> words((read_model_config(testing::demo_model).vocab_size + 31) / 32);
    words.at(token / 32) = 1U << (token % 32);
    return {epoch, step, {{.allowed = words}}};
  }

  auto refuses(const batch& work, const char* why) {
    return fails_with(why, [&] { worker.forward(work); });
  }

  sequence_result run(const batch& work) {
    worker.forward(work);
    return worker.take_results().at(0).sequences.at(0);
  }
};

BOOST_FIXTURE_TEST_SUITE(batches, demo_worker)

BOOST_AUTO_TEST_CASE(a_foreign_translator_is_refused) {
  worker.bind(binding);
  auto foreign = first_batch();
  foreign.identity.translator = translator_id{2};
  BOOST_TEST(refuses(foreign, "a batch from another translator"));
  BOOST_TEST(fails_with("a second translator", [&] {
    worker.bind({{translator_id{2}, 1}, binding.geometry, binding.pool_bytes});
  }));
  BOOST_TEST(run(first_batch()).tokens.size() == 1U);
}

BOOST_AUTO_TEST_CASE(another_geometry_is_refused) {
  ++binding.geometry.state_bytes;
  BOOST_TEST(fails_with("another geometry", [&] { worker.bind(binding); }));
}

BOOST_AUTO_TEST_CASE(batches_come_after_the_binding_in_order_and_in_its_epoch) {
  const auto work = first_batch();
  BOOST_TEST(refuses(work, "before its binding"));
  worker.bind(binding);
  run(work);
  BOOST_TEST(refuses(work, "out of order"));
  BOOST_TEST(fails_with("raise the epoch", [&] { worker.bind(binding); }));
  ++binding.identity.epoch;
  worker.bind(binding);
  BOOST_TEST(refuses(work, "another epoch"));
  BOOST_TEST(run(first_batch()).tokens.size() == 1U);
}

BOOST_AUTO_TEST_CASE(entries_outside_the_pool_are_refused) {
  worker.bind(binding);
  auto work = first_batch();
  work.sequences[0].pages = {page_at(1000)};
  BOOST_TEST(refuses(work, "a page outside the pool"));
  work = first_batch();
  work.transfers.emplace_back(state_copy{state_at(0), state_at(1000)});
  BOOST_TEST(refuses(work, "a state outside the pool"));
}

BOOST_AUTO_TEST_CASE(a_state_that_was_never_cleared_gives_no_token) {
  worker.bind(binding);
  auto work = first_batch();
  work.transfers.clear();
  const auto result = run(work);
  BOOST_TEST(result.not_finite);
  BOOST_TEST(result.tokens.empty());
}

BOOST_AUTO_TEST_CASE(a_token_fed_on_the_device_equals_one_that_is_given) {
  worker.bind(binding);
  const auto drawn = run(first_batch()).tokens.at(0);
  batch next{
      .identity = binding.identity,
      .serial = 1,
      .transfers = {state_copy{state_at(0), state_at(1)}, page_copy{page_at(20), page_at(21)}},
      .sequences = {{.position = 4, .pages = {page_at(20)}, .state = state_at(0), .sample = true}}};
  const auto fed = run(next).scores.at(0).actual;
  const auto given = run({.identity = binding.identity,
                          .serial = 2,
                          .sequences = {{.position = 4,
                                         .tokens = {drawn},
                                         .pages = {page_at(21)},
                                         .state = state_at(1),
                                         .sample = true}}})
                         .scores.at(0)
                         .actual;
  BOOST_TEST(fed.token == given.token);
  BOOST_TEST(fed.logprob == given.logprob);
}

BOOST_AUTO_TEST_CASE(draws_and_later_batches_wait_for_the_masks_of_their_step) {
  worker.bind(binding);
  worker.forward(masked_batch());
  worker.forward(second_batch());
  worker.sample(allowing_only(99, 0, 6));
  BOOST_TEST(worker.take_results().empty());
  worker.sample(allowing_only(77));
  const auto results = worker.take_results();
  BOOST_TEST_REQUIRE(results.size() == 2U);
  BOOST_TEST(results[0].sequences.at(0).tokens == std::vector{77});

  // The second batch was fed that token.
  ++binding.identity.epoch;
  worker.bind(binding);
  run(first_batch());
  auto given = second_batch();
  given.sequences[0].tokens = {77};
  BOOST_TEST(run(given).scores.at(0).actual.logprob ==
             results[1].sequences.at(0).scores.at(0).actual.logprob);
}

BOOST_AUTO_TEST_CASE(masks_may_come_first_but_serve_only_their_epoch) {
  worker.bind(binding);
  worker.forward(masked_batch());
  worker.forward(second_batch());
  worker.sample(allowing_only(55, 1));
  ++binding.identity.epoch;
  worker.bind(binding);
  BOOST_TEST(worker.take_results().empty());
  worker.sample(allowing_only(77, 0));
  BOOST_TEST(run(masked_batch()).tokens == std::vector{55});
}

BOOST_AUTO_TEST_CASE(two_ranks_agree_with_one_and_stay_in_step_when_masks_never_come) {
  const auto run_steps = [](demo_worker& self) {
    self.worker.bind(self.binding);
    self.worker.forward(self.masked_batch());
    self.worker.forward(self.second_batch());
    ++self.binding.identity.epoch;
    self.worker.bind(self.binding);
    if (self.shard.rank == 0) {
      self.worker.sample(allowing_only(700, 1));
    }
    self.worker.forward(self.masked_batch());
    self.worker.forward(self.second_batch());
    return self.worker.take_results();
  };
  std::vector<std::string> posted(2);
  std::barrier meeting(2);
  const auto run_rank = [&](std::int32_t rank) {
    demo_worker self{{rank, 2}, [&, rank](std::string own) {
                       posted[rank] = std::move(own);
                       meeting.arrive_and_wait();
                       auto all = posted;
                       meeting.arrive_and_wait();
                       return all;
                     }};
    return run_steps(self);
  };
  auto second = std::async(std::launch::async, run_rank, 1);
  const auto actual = run_rank(0);
  second.get();
  const auto expected = run_steps(*this);
  for (const std::size_t step : {0, 1}) {
    const auto& score = actual.at(step).sequences.at(0).scores.at(0).actual;
    const auto& alone = expected.at(step).sequences.at(0).scores.at(0).actual;
    BOOST_TEST(score.token == alone.token);
    BOOST_TEST(std::abs(score.logprob - alone.logprob) < 0.05F);  // Partial sums are bf16.
  }
}

BOOST_AUTO_TEST_CASE(drafts_and_masks_that_do_not_fit_are_refused) {
  worker.bind(binding);
  auto drafted = first_batch();
  drafted.sequences[0].drafts = {5};
  BOOST_TEST(refuses(drafted, "outside a decode"));
  drafted.sequences[0].tokens = {771};
  drafted.sequences[0].drafts = {head_draft};
  BOOST_TEST(refuses(drafted, "drafts that it cannot make"));
  auto masks = allowing_only(77);
  masks.masks[0].allowed.pop_back();
  worker.sample(masks);
  BOOST_TEST(refuses(masked_batch(), "masks that do not fit"));
}

// https://github.com/vllm-project/vllm/issues/52942, and 39273
BOOST_AUTO_TEST_CASE(a_step_after_rejected_drafts_goes_on_where_plain_decoding_does) {
  worker.bind(binding);
  run(first_batch());
  std::vector<token_logprob> plain;
  for (auto work = second_batch(); plain.size() < 3; ++work.serial, ++work.sequences[0].position) {
    plain.push_back(run(work).scores.at(0).actual);
  }

  ++binding.identity.epoch;
  worker.bind(binding);
  run(first_batch());
  auto work = second_batch();
  work.sequences[0].drafts = {plain[0].token, plain[1].token + 1, 9};
  auto scores = run(work).scores;
  ++work.serial;
  work.sequences[0].position = work.sequences[0].end();  // As if all had been accepted.
  work.sequences[0].drafts.clear();
  scores.push_back(run(work).scores.at(0));
  BOOST_TEST_REQUIRE(scores.size() == plain.size());
  for (std::size_t at = 0; at < plain.size(); ++at) {
    BOOST_TEST(scores[at].actual.token == plain[at].token);
    BOOST_TEST(std::abs(scores[at].actual.logprob - plain[at].logprob) < 0.02F);
  }
}

BOOST_AUTO_TEST_CASE(a_draft_is_drawn_under_its_own_mask_and_not_accepted_without_one) {
  worker.bind(binding);
  run(first_batch());
  auto work = second_batch();
  work.sequences[0].masked = true;
  work.sequences[0].drafts = {77, 55, 33};
  auto masks = allowing_only(77, 0, 8);
  masks.masks[0].after_drafts = {allowing_only(55).masks[0].allowed};
  worker.sample(masks);
  BOOST_TEST(run(work).tokens == (std::vector{77, 55}));
}

BOOST_AUTO_TEST_CASE(a_ban_outweighs_a_bias) {
  worker.bind(binding);
  auto work = first_batch();
  work.seats[0].sampling.logit_biases = {{9, 100}, {5, 90}, {3, 80}};
  work.seats[0].stop_tokens = {9, 200, 5};
  work.seats[0].banned_until = 5;
  BOOST_TEST(run(work).tokens == std::vector{3});
  BOOST_TEST(run(second_batch()).tokens == std::vector{9});
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
