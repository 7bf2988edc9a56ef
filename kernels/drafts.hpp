// The bookkeeping of speculation, which the device does because the host is a step ahead of it.
// Each operation is a few scalar steps for each sequence, so all back ends share its code.
#pragma once

#include "troupe/kernels/pool_view.hpp"
#include "troupe/kernels/sampling.hpp"

namespace troupe::kernels {

/// One sequence's entries in a step's tables, which the host wrote as if the step before had
/// rejected none of its drafts.
struct hopeful_rows {
  seat_id seat;
  std::int32_t rows;
  std::int32_t* positions;  ///< These three are [rows].
  row_slot* slots;
  sampler_row* draws;
  paged_sequence* attention;
  const physical_page* pages;  ///< The whole table.
};

/// Moves rows back by the drafts that their seats rejected. An `embed` must follow, before any
/// other operation reads the tables.
struct rewind_op {
  mirrored<hopeful_rows> sequences;
  const seat_state* seats;

  TROUPE_HOST_DEVICE void apply(std::int32_t index) const {
    const hopeful_rows& sequence = sequences.device[index];
    const std::int32_t rejected = seats[sequence.seat.value()].rejected;
    const physical_page* const pages = sequence.pages + sequence.attention->first_page;
    sequence.attention->context -= rejected;
    for (std::int32_t row = 0; row < sequence.rows; ++row) {
      const std::int32_t position = sequence.positions[row] -= rejected;
      sequence.slots[row] = {pages[position / page_tokens], position % page_tokens};
      sequence.draws[row].position -= rejected;
    }
  }
};

struct drawn_chain {
  std::int32_t first_draw;
  std::int32_t tokens;
  std::int32_t first_stop;  ///< A range of `stop_tokens`.
  std::int32_t stops;
};

/// Accepts each draft that equals the draw before it, up to the first that does not. Then does for
/// the draws that count what `sample_op` does for a next token.
///
/// No draft is accepted at or after a stop token, so that the state ends where it would without
/// drafts. Nor is one whose own row gave no token: the next step meets that cause again.
struct accept_op {
  std::int32_t* accepted;  ///< [chains]
  mirrored<drawn_chain> chains;
  const token_id* stop_tokens;
  sample_op draws;  ///< It has run.

  TROUPE_HOST_DEVICE void apply(std::int32_t index) const {
    const drawn_chain& chain = chains.device[index];
    const sampler_row& row = draws.rows.device[chain.first_draw];
    const token_id* const drawn = draws.tokens + chain.first_draw;
    const auto input = [&](std::int32_t at) { return draws.input(row, at); };
    std::int32_t last = 0;
    if (!is_stop(chain, input(0))) {
      while (last + 1 < chain.tokens && drawn[last] == input(last + 1) &&
             !is_stop(chain, drawn[last]) && drawn[last + 1] != no_token) {
        ++last;
      }
    }
    for (std::int32_t at = 0; at <= last; ++at) {
      draws.take_as_next(row, drawn[at]);
    }
    accepted[index] = last;
    draws.seats[row.seat.value()].rejected = chain.tokens - 1 - last;
  }

private:
  TROUPE_HOST_DEVICE bool is_stop(const drawn_chain& chain, token_id token) const {
    bool found = false;
    for (std::int32_t at = 0; at < chain.stops; ++at) {
      found = found || stop_tokens[chain.first_stop + at] == token;
    }
    return found;
  }
};

}  // namespace troupe::kernels
