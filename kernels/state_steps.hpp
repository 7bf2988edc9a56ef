// How a step's rows advance the pool's states. Every kind of block that keeps one shares this.
#pragma once

#include "troupe/kernels/pool_view.hpp"
#include "troupe/kernels/seat.hpp"

namespace troupe::kernels {

inline constexpr std::int32_t state_chunk_tokens = 64;

/// Up to `state_chunk_tokens` consecutive rows of one sequence. A sequence is cut at each of its
/// checkpoints, so a short chunk may stand anywhere in it.
struct state_chunk {
  std::int32_t first_token;
  std::int32_t tokens;
  std::int32_t sequence;  ///< An index into `sequences`.
  bool has_checkpoint;
  physical_state checkpoint;  ///< Gets the state after this chunk, if it has one.
};

struct state_sequence {
  std::int32_t first_token;
  std::int32_t tokens;
  std::int32_t first_chunk;
  std::int32_t chunks;
  physical_state state;  ///< Read at the start, and written at the end.
};

/// Each row is the next token of another sequence. The host uploads all tables.
struct decode_tables {
  const std::int32_t* positions;  ///< [rows]
  const physical_state* states;   ///< [rows]
};

/// Ragged sequences, which tile the rows in order.
struct prefill_tables {
  const std::int32_t* positions;  ///< [rows]
  mirrored<state_sequence> sequences;
  mirrored<state_chunk> chunks;
};

/// A sequence's next token and its drafts, at most `max_chain_tokens` in all.
struct token_chain {
  std::int32_t first_token;
  std::int32_t tokens;
  seat_id seat;
  physical_state state;
};

/// Chains, which tile the rows in order. An operation runs twice on the same inputs. First it
/// verifies: it gives every row's output, and only reads the states. Then it folds: it advances
/// the states by the tokens that were accepted, and its `out` has no rows.
/// The folds of several layers may run at once, so `backend::settle` must precede the first.
struct chain_tables {
  const std::int32_t* positions;  ///< [rows]
  mirrored<token_chain> chains;
  const seat_state* verdicts = nullptr;  ///< Set to fold.

  constexpr bool folds() const { return verdicts != nullptr; }
  TROUPE_HOST_DEVICE std::int32_t tokens_of(const token_chain& chain) const {
    return chain.tokens - (folds() ? verdicts[chain.seat.value()].rejected : 0);
  }
};

/// A layer's part of each state that holds its sequence's last `length` rows. Position p lies in
/// row p % length, so a decode step writes one row and moves none.
struct state_rings {
  std::byte* base = nullptr;  ///< In state 0.
  std::int64_t state_bytes = 0;
  std::int32_t length = 0;
  std::int32_t columns = 0;  ///< A multiple of `row_alignment`.

  /// Positions down to `-length` are rows that nothing has written since the state was cleared.
  TROUPE_HOST_DEVICE bf16* row(physical_state state, std::int32_t position) const {
    return reinterpret_cast<bf16*>(base + state.index() * state_bytes) +
           std::int64_t{(position + length) % length} * columns;
  }
};

/// One sequence's rows by position: those of this step, and before them those of its ring.
struct recent_rows {
  state_rings rings;
  physical_state state;
  matrix<const bf16> fresh;
  std::int32_t start;  ///< The position of the first fresh row.

  TROUPE_HOST_DEVICE recent_rows(const state_rings& all, matrix<const bf16> rows,
                                 const decode_tables& tables, std::int32_t row)
      : rings(all),
        state(tables.states[row]),
        fresh(rows.row_range(row, 1)),
        start(tables.positions[row]) {}

  TROUPE_HOST_DEVICE recent_rows(const state_rings& all, matrix<const bf16> rows,
                                 const prefill_tables& tables, const state_sequence& sequence)
      : rings(all),
        state(sequence.state),
        fresh(rows.row_range(sequence.first_token, sequence.tokens)),
        start(tables.positions[sequence.first_token]) {}

  TROUPE_HOST_DEVICE recent_rows(const state_rings& all, matrix<const bf16> rows,
                                 const chain_tables& tables, std::int32_t chain)
      : rings(all),
        state(tables.chains.device[chain].state),
        fresh(rows.row_range(tables.chains.device[chain].first_token,
                             tables.chains.device[chain].tokens)),
        start(tables.positions[tables.chains.device[chain].first_token]) {}

  TROUPE_HOST_DEVICE const bf16* at(std::int32_t position) const {
    return position < start ? rings.row(state, position) : fresh.row(position - start);
  }
};

/// Calls `copy(to, from)` for what row `slot` of the ring is in each of a sequence's checkpoints,
/// and last in its own state. Slots are independent, but nothing else may read the ring meanwhile.
template <class Copy>
TROUPE_HOST_DEVICE void keep_ring_row(const recent_rows& rows, const state_sequence& sequence,
                                      const state_chunk* chunks, std::int32_t slot, Copy copy) {
  const auto newest_of = [&](std::int32_t tokens) {
    const auto last = rows.start + tokens - 1;
    return last - (last - slot + rows.rings.length) % rows.rings.length;
  };
  for (std::int32_t index = 0; index < sequence.chunks; ++index) {
    if (const state_chunk& chunk = chunks[sequence.first_chunk + index]; chunk.has_checkpoint) {
      copy(rows.rings.row(chunk.checkpoint, slot),
           rows.at(newest_of(chunk.first_token + chunk.tokens - sequence.first_token)));
    }
  }
  if (const auto position = newest_of(sequence.tokens); position >= rows.start) {
    copy(rows.rings.row(rows.state, slot), rows.at(position));
  }
}

}  // namespace troupe::kernels
