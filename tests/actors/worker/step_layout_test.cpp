#include "troupe/actors/worker/step_layout.hpp"

#include <map>
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::worker {
namespace {

using testing::page_at;
using testing::state_at;

batch_sequence share(std::int32_t position, std::int32_t tokens) {
  return {.position = position,
          .tokens = std::vector<token_id>(tokens, 1),
          .pages = std::vector(pages_for(position + tokens), page_at(0)),
          .state = state_at(0)};
}

constexpr attention_policy automatic{.prefix_chunk_rows = 4096, .max_tokens = 8192};

BOOST_AUTO_TEST_SUITE(layout)

BOOST_AUTO_TEST_CASE(the_path_follows_the_new_tokens_not_the_prefix) {
  BOOST_TEST((automatic.choose(100'000, 17) == mla_path::absorbed));
  BOOST_TEST((automatic.choose(64, 8000) == mla_path::one_shot));
  BOOST_TEST((automatic.choose(4096, 2048) == mla_path::one_shot));
  BOOST_TEST((automatic.choose(4097, 2048) == mla_path::chunked_prefix));
}

BOOST_AUTO_TEST_CASE(rows_are_ordered_by_kernel) {
  const auto layout = lay_out({share(0, 900), share(4000, 5), share(70, 1)}, automatic);
  BOOST_TEST(layout.first_rows == (std::vector{6, 1, 0}));
  BOOST_TEST(layout.decode_rows == 1);
  BOOST_TEST(layout.absorbed_rows == 6);
  BOOST_TEST(layout.slots.at(0).row == 6);
  BOOST_TEST(layout.positions.at(0) == 70);
  BOOST_TEST(layout.positions.at(5) == 4004);
  BOOST_TEST(layout.prefill_attention.at(1).first_token == 5);
  BOOST_TEST(layout.state_sequences.at(1).first_token == 5);
  BOOST_TEST(layout.expansion_rounds.at(0).at(0).first_token == 0);
}

BOOST_AUTO_TEST_CASE(a_prefill_outputs_only_the_row_that_is_drawn_from) {
  std::vector sequences{share(0, 900), share(0, 30), share(4000, 5), share(70, 1)};
  sequences[1].sample = sequences[2].sample = true;
  auto layout = lay_out(sequences, automatic);
  drop_unread_rows(layout, sequences);
  BOOST_TEST(layout.kept_rows == (std::vector{0, 5, 935}));
  BOOST_TEST(layout.result_rows == 3);
  BOOST_TEST(layout.result_row_of(935) == 2);
  const auto& last = layout.last_token_attention.at(1);
  BOOST_TEST((last.first_token == 1 && last.tokens == 1 && last.context == 30));
  BOOST_TEST(last.first_page == layout.prefill_attention.at(2).first_page);
}

BOOST_AUTO_TEST_CASE(a_scored_prompt_keeps_every_row) {
  std::vector sequences{share(0, 900), share(0, 30)};
  sequences[1].scored_tokens = {1};
  auto layout = lay_out(sequences, automatic);
  drop_unread_rows(layout, sequences);
  BOOST_TEST(layout.result_rows == 930);
  BOOST_TEST(layout.result_row_of(929) == 929);
}

BOOST_AUTO_TEST_CASE(chunks_end_at_every_checkpoint) {
  auto sequence = share(10, 150);
  sequence.checkpoints = {{11, state_at(1)}, {75, state_at(2)}, {160, state_at(3)}};
  std::vector<std::int32_t> lengths;
  std::vector<std::int64_t> saved;
  for (const auto& chunk : lay_out({sequence}, automatic).state_chunks) {
    lengths.push_back(chunk.tokens);
    saved.push_back(chunk.has_checkpoint ? chunk.checkpoint.index() : 0);
  }
  BOOST_TEST(lengths == (std::vector{1, 64, 64, 21}));
  BOOST_TEST(saved == (std::vector<std::int64_t>{1, 2, 0, 3}));
}

BOOST_AUTO_TEST_CASE(rounds_cover_each_context_once_within_the_workspace) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const attention_policy policy{trial % 2 == 0 ? mla_path::one_shot : mla_path::chunked_prefix,
                                  100, 400};
    std::vector<batch_sequence> sequences;
    std::map<std::int32_t, std::vector<int>> visits;  // By first token, for each context row.
    for (std::int32_t first = 0, index = 0; index < 5; ++index) {
      const auto& added =
          sequences.emplace_back(share(static_cast<std::int32_t>(random() % 4 * (random() % 150)),
                                       static_cast<std::int32_t>(2 + random() % 78)));
      visits[first].resize(added.end());
      first += added.length();
    }
    for (const auto& round : lay_out(sequences, policy).expansion_rounds) {
      BOOST_TEST_REQUIRE(round.back().first_row + round.back().rows <= policy.workspace_rows());
      for (const auto& block : round) {
        auto& rows = visits.at(block.first_token);
        BOOST_TEST_REQUIRE(block.resumes == (rows.back() == 1));
        BOOST_TEST_REQUIRE(block.causal == (block.position + block.rows == std::ssize(rows)));
        for (std::int32_t row = 0; row < block.rows; ++row) {
          ++rows.at(block.position + row);
        }
        BOOST_TEST_REQUIRE(block.ends == (rows == std::vector(rows.size(), 1)));
      }
    }
    for (const auto& [first, rows] : visits) {
      BOOST_TEST_REQUIRE((rows == std::vector(rows.size(), 1)));
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
