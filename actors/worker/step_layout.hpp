// Turns a batch into rows, and into the tables that the kernels read. No device is involved.
#pragma once

#include <vector>

#include "troupe/kernels/dense.hpp"
#include "troupe/kernels/kda_journal.hpp"
#include "troupe/kernels/mla.hpp"
#include "troupe/kernels/state_steps.hpp"
#include "troupe/protocol/inner/batch.hpp"
#include "troupe/protocol/inner/worker_settings.hpp"

namespace troupe::worker {

struct attention_policy {
  mla_path path = mla_path::automatic;
  std::int32_t prefix_chunk_rows = 0;
  std::int32_t max_tokens = 0;

  /// Rows that are expanded at once: a one-shot sequence's prefix and its new tokens.
  std::int32_t workspace_rows() const { return prefix_chunk_rows + max_tokens; }

  /// The path of `tokens` new tokens after a prefix. Never `automatic`.
  mla_path choose(std::int32_t prefix, std::int32_t tokens) const;
};

inline bool is_decode(const batch_sequence& sequence) {
  return sequence.length() == 1 && sequence.checkpoints.empty();
}

/// The rows of a step come in four runs, so that each kernel gets one range:
///
///   [0, decode_rows)                one token of a sequence   kda_decode    mla_absorbed
///   [decode_rows, chained_rows)     a token and its drafts    kda_chains    mla_absorbed
///   [chained_rows, absorbed_rows)   short prefills            kda_prefill   mla_absorbed
///   [absorbed_rows, rows)           other prefills            kda_prefill   mla_expanded
///
/// Every other kernel with a state or pages gets the last two runs together. Within a run,
/// sequences keep the batch's order.
/// A table's `first_token` counts from the start of the range that its kernel gets.
struct step_layout {
  std::int32_t decode_rows = 0;
  std::int32_t chained_rows = 0;
  std::int32_t absorbed_rows = 0;
  std::int32_t rows = 0;
  std::vector<std::int32_t> first_rows;  ///< Of each sequence, in the batch's order.

  std::vector<kernels::token_source> sources;
  std::vector<std::int32_t> positions;
  std::vector<kernels::row_slot> slots;
  std::vector<physical_page> pages;

  std::vector<physical_state> decode_states;
  std::vector<kernels::journal_use> decode_journals;  ///< Left to the `journal_keeper`.
  std::vector<kernels::token_chain> state_chains;
  std::vector<kernels::state_sequence> state_sequences;
  std::vector<kernels::state_chunk> state_chunks;

  std::vector<kernels::paged_sequence> decode_attention;
  std::vector<kernels::paged_sequence> chain_attention;
  std::vector<kernels::paged_sequence> prefill_attention;
  std::vector<kernels::paged_sequence> absorbed_attention;
  /// Each round fits the workspace, and has at most one block of a sequence.
  std::vector<std::vector<kernels::context_block>> expansion_rounds;

  /// The rows that come out of the pass. The next two tables matter only if they are not all.
  std::int32_t result_rows = 0;
  std::vector<std::int32_t> kept_rows;  ///< Which of the step's they are, ascending.
  /// For each prefill among them: its last token, over its whole context.
  std::vector<kernels::paged_sequence> last_token_attention;

  /// Where in the result a row that was kept is.
  std::int32_t result_row_of(std::int32_t row) const;
};

step_layout lay_out(const std::vector<batch_sequence>& sequences, const attention_policy& policy);

/// Of a prefill, leaves only the row that is drawn from in the result. A pass needs the others no
/// further than the last block that keeps something in the pool. If a prompt is scored, all stay.
void drop_unread_rows(step_layout& layout, const std::vector<batch_sequence>& sequences);

}  // namespace troupe::worker
