#include "troupe/actors/worker/device_worker.hpp"

#include "troupe/tests/support/expect_failure.hpp"
#include "troupe/tests/support/model_copy.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::worker {
namespace {

using testing::fails_with;
using testing::page_at;
using testing::state_at;

struct demo_worker {
  device_worker worker{{.model_path = testing::demo_model, .cpu_threads = 1},
                       {.device = device_kind::cpu,
                        .mla_prefix_chunk_size = 64,
                        .max_context = 128,
                        .chunked_prefill_size = 64,
                        .max_running_requests = 2},
                       read_model_config(testing::demo_model),
                       {},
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

  auto refuses(const batch& work, const char* why) {
    return fails_with(why, [&] { worker.launch(work); });
  }

  sequence_result run(const batch& work) {
    worker.launch(work);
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

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
