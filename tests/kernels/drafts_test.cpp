#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;
using tokens = std::vector<token_id>;

constexpr std::int32_t vocabulary = 16;
constexpr token_id stop = 15;

struct verdict {
  tokens drawn;  ///< Those that count.
  seat_state seat;
  std::vector<std::uint32_t> counts;
};

/// Draws along a chain whose rows each like one token best, and token 0 next. A `no_token` among
/// those makes the row NaN. The first input is the seat's, and the drafts are given.
verdict verify(backend& device, const tokens& inputs, const tokens& liked, sampler_row row = {}) {
  const auto length = static_cast<std::int32_t>(inputs.size());
  std::vector<float> logits(inputs.size() * vocabulary);
  std::vector<token_source> sources{{.from_seat = true, .seat = seat_id(1)}};
  std::vector<sampler_row> rows;
  row.seat = seat_id(1);
  row.use = draw_use::in_chain;
  for (std::int64_t at = 0; at < length; ++at, ++row.drafts, ++row.position) {
    logits[at * vocabulary] = 1;
    logits[at * vocabulary + std::max(liked[at], 0)] = liked[at] == no_token ? NAN : 2;
    rows.push_back(row);
    sources.push_back({.token = inputs[std::min<std::int64_t>(at + 1, length - 1)]});
  }
  device.reserve_sampling(vocabulary);
  const device_array values(device, logits);
  const device_table table(device, rows);
  const device_array source_table(device, sources);
  const device_array<logit_bias> bans(device, std::vector<logit_bias>{{stop, -INFINITY}});
  const device_array<token_id> drawn(device, length);
  const device_array<seat_state> seats(device, {{}, {{inputs.front()}}});
  const device_array counts(device, std::vector<std::uint32_t>(std::size_t{2} * vocabulary));
  const device_table<drawn_chain> chains(device, {{0, length, 1, 1}});
  const device_array<token_id> stops(device, tokens{inputs.front(), stop});
  const device_array<std::int32_t> accepted(device, 1);
  const sample_op draws{
      drawn.data(), values.as_matrix(vocabulary), table.view(), bans.data(),
      seats.data(), counts.as_matrix(vocabulary), {},           source_table.data()};
  device.sample(draws);
  device.accept({accepted.data(), chains.view(), stops.data(), draws});

  verdict found{drawn.download(), seats.download().at(1), counts.download()};
  found.drawn.resize(accepted.download().at(0) + 1);
  found.counts.erase(found.counts.begin(), found.counts.begin() + vocabulary);
  BOOST_TEST(found.seat.tokens[0] == std::max(found.drawn.back(), 0));
  BOOST_TEST(found.seat.rejected == length - std::ssize(found.drawn));
  return found;
}

}  // namespace

TROUPE_DEVICE_CASE(drafts_count_while_they_equal_the_draws) {
  const auto device = make_backend({});
  BOOST_TEST(verify(*device, {1, 2, 3, 4}, {2, 3, 4, 5}).drawn == (tokens{2, 3, 4, 5}));
  BOOST_TEST(verify(*device, {1, 2, 9, 4}, {2, 3, 4, 5}).drawn == (tokens{2, 3}));
  BOOST_TEST(verify(*device, {1, 9, 3, 4}, {2, 3, 4, 5}).drawn == tokens{2});
}

TROUPE_DEVICE_CASE(a_chain_ends_at_a_stop_token_and_before_a_row_without_a_draw) {
  const auto device = make_backend({});
  BOOST_TEST(verify(*device, {1, 2, stop, 4}, {2, stop, 4, 5}).drawn == (tokens{2, stop}));
  BOOST_TEST(verify(*device, {stop, 2, 3}, {2, 3, 4}).drawn == tokens{2});
  BOOST_TEST(verify(*device, {1, 2, 3, 4}, {2, 3, no_token, 5}).drawn == (tokens{2, 3}));
  BOOST_TEST(verify(*device, {1, 0}, {no_token, 3}).drawn == tokens{no_token});
}

TROUPE_DEVICE_CASE(penalties_count_earlier_drafts_and_only_accepted_ones_stay_counted) {
  const auto device = make_backend({});
  const sampler_row row{.has_penalties = true, .frequency_penalty = 0.6F, .repetition_penalty = 1};
  const auto found = verify(*device, {1, 7, 7, 7, 8}, {7, 7, 7, 8, 9}, row);
  BOOST_TEST(found.drawn == (tokens{7, 7, 0}));
  std::vector<std::uint32_t> counts(vocabulary);
  counts[7] = 2;
  counts[0] = 1;
  BOOST_TEST(found.counts == counts);
}

TROUPE_DEVICE_CASE(a_ban_ends_within_a_chain) {
  const auto device = make_backend({});
  const sampler_row row{.position = 10, .bans = 1, .banned_until = 12};
  BOOST_TEST(verify(*device, {1, 0, 0, 0}, {stop, stop, stop, stop}, row).drawn ==
             (tokens{0, 0, stop}));
}

TROUPE_DEVICE_CASE(rows_move_back_across_a_page_by_what_was_rejected) {
  const auto device = make_backend({});
  const device_array<physical_page> pages(*device, {page_at(9), page_at(4), page_at(6)});
  const device_array<std::int32_t> positions(*device, {66, 67});
  const device_array<row_slot> slots(*device, {{page_at(6), 2}, {page_at(6), 3}});
  const device_array<sampler_row> draws(*device, {{.position = 67}, {.position = 68}});
  const device_array<paged_sequence> attention(*device, std::vector<paged_sequence>{{0, 2, 68, 1}});
  const device_array<seat_state> seats(*device, {{.rejected = 1}, {.rejected = 3}});
  const device_table<hopeful_rows> table(*device, {{seat_id(1), 2, positions.data(), slots.data(),
                                                    draws.data(), attention.data(), pages.data()}});
  device->rewind({table.view(), seats.data()});

  BOOST_TEST(positions.download() == (std::vector{63, 64}));
  BOOST_TEST(draws.download().at(1).position == 65);
  BOOST_TEST(attention.download().at(0).context == 65);
  std::vector<row_slot> moved(2, {page_at(0), 0});
  device->download(moved.data(), slots.data(), slots.bytes());
  device->synchronize();
  BOOST_TEST((moved[0].page == page_at(4) && moved[0].row == 63));
  BOOST_TEST((moved[1].page == page_at(6) && moved[1].row == 0));
}

}  // namespace troupe::testing
