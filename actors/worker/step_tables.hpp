#pragma once

#include "troupe/actors/worker/step_layout.hpp"
#include "troupe/actors/worker/transfer_arena.hpp"

namespace troupe::worker {

/// A `step_layout` as the device sees it.
///
/// The members are placed in this order. Those up to `pages` have sizes that follow from the
/// numbers of decodes, chains and rows, so all such steps of one shape find them at the same
/// addresses.
struct step_tables {
  step_tables(const step_layout& layout, transfer_arena& arena)
      : decode_rows(layout.decode_rows),
        chained_rows(layout.chained_rows),
        absorbed_rows(layout.absorbed_rows),
        rows(layout.rows),
        result_rows(layout.result_rows),
        sources(arena.put(layout.sources).device),
        positions(arena.put(layout.positions).device),
        slots(arena.put(layout.slots).device),
        decode_states(arena.put(layout.decode_states).device),
        decode_journals(arena.put(layout.decode_journals).device),
        decode_attention(arena.put(layout.decode_attention)),
        state_chains(arena.put(layout.state_chains)),
        chain_attention(arena.put(layout.chain_attention)),
        pages(arena.put(layout.pages).device),
        state_sequences(arena.put(layout.state_sequences)),
        state_chunks(arena.put(layout.state_chunks)),
        prefill_attention(arena.put(layout.prefill_attention)),
        absorbed_attention(arena.put(layout.absorbed_attention)),
        kept_rows(arena.put(layout.kept_rows).device),
        last_token_attention(arena.put(layout.last_token_attention)) {
    for (const auto& round : layout.expansion_rounds) {
      expansion_rounds.push_back(arena.put(round));
    }
  }

  std::int32_t chain_rows() const { return chained_rows - decode_rows; }

  /// A step of the kept rows, once all are stored. Only attention over pages may use it: the
  /// other tables still count all rows.
  step_tables for_kept_attention() const {
    step_tables narrowed = *this;
    narrowed.absorbed_rows = narrowed.rows = result_rows;
    narrowed.absorbed_attention = narrowed.prefill_attention = last_token_attention;
    narrowed.expansion_rounds.clear();
    return narrowed;
  }

  // The runs of something that has all of the step's rows.
  template <class Rows>
  Rows of_decodes(const Rows& all) const {
    return all.row_range(0, decode_rows);
  }
  template <class Rows>
  Rows of_chains(const Rows& all) const {
    return all.row_range(decode_rows, chain_rows());
  }
  template <class Rows>
  Rows of_prefills(const Rows& all) const {
    return all.row_range(chained_rows, rows - chained_rows);
  }

  kernels::decode_tables for_decode() const { return {positions, decode_states}; }
  kernels::chain_tables for_chains(const kernels::seat_state* verdicts = nullptr) const {
    return {positions + decode_rows, state_chains, verdicts};
  }
  kernels::prefill_tables for_prefill() const {
    return {positions + chained_rows, state_sequences, state_chunks};
  }

  /// The most that one step's tables take of an arena.
  static std::int64_t capacity(const kernels::step_limits& limits, const attention_policy& policy,
                               std::int32_t max_context) {
    constexpr std::size_t padding = transfer_arena::alignment;
    const std::size_t blocks = max_context / policy.prefix_chunk_rows + 2;
    const std::size_t each_sequence =
        pages_for(max_context) * sizeof(physical_page) + 3 * sizeof(kernels::paged_sequence) +
        sizeof(kernels::state_sequence) + sizeof(kernels::journal_use) +
        blocks * (sizeof(kernels::context_block) + padding);
    return static_cast<std::int64_t>(
        limits.tokens *
            (sizeof(kernels::token_source) + 2 * sizeof(std::int32_t) + sizeof(kernels::row_slot)) +
        limits.sequences * each_sequence + limits.state_chunks() * sizeof(kernels::state_chunk) +
        15 * padding);
  }

  std::int32_t decode_rows;
  std::int32_t chained_rows;
  std::int32_t absorbed_rows;
  std::int32_t rows;
  std::int32_t result_rows;
  const kernels::token_source* sources;
  const std::int32_t* positions;
  const kernels::row_slot* slots;
  const physical_state* decode_states;
  const kernels::journal_use* decode_journals;
  kernels::mirrored<kernels::paged_sequence> decode_attention;
  kernels::mirrored<kernels::token_chain> state_chains;
  kernels::mirrored<kernels::paged_sequence> chain_attention;
  const physical_page* pages;
  kernels::mirrored<kernels::state_sequence> state_sequences;
  kernels::mirrored<kernels::state_chunk> state_chunks;
  kernels::mirrored<kernels::paged_sequence> prefill_attention;
  kernels::mirrored<kernels::paged_sequence> absorbed_attention;
  const std::int32_t* kept_rows;
  kernels::mirrored<kernels::paged_sequence> last_token_attention;
  std::vector<kernels::mirrored<kernels::context_block>> expansion_rounds;
};

}  // namespace troupe::worker
