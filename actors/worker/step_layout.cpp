#include "troupe/actors/worker/step_layout.hpp"

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>

namespace troupe::worker {
namespace {

using kernels::context_block;

/// Over a long prefix, absorbing costs less than expanding up to about this many new tokens, as
/// `mla_benchmark --break-even` measures it on an H200.
constexpr double absorbed_break_even_tokens = 224;

template <class T>
std::int32_t count(const std::vector<T>& values) {
  return static_cast<std::int32_t>(values.size());
}

bool is_prefill(const batch_sequence& sequence) {
  return !is_decode(sequence) && sequence.drafts.empty();
}

/// Appends the sequence's rows and pages, and returns how it attends from the range at `origin`.
kernels::paged_sequence add_rows(step_layout& layout, const batch_sequence& sequence,
                                 std::int32_t origin) {
  const kernels::paged_sequence placed{.first_token = layout.rows - origin,
                                       .tokens = sequence.length(),
                                       .context = sequence.end(),
                                       .first_page = count(layout.pages)};
  if (sequence.tokens.empty()) {
    layout.sources.push_back({.from_seat = true, .seat = sequence.seat});
  }
  for (const token_id token : sequence.tokens) {
    layout.sources.push_back({.token = token});
  }
  for (std::int32_t ahead = 1; ahead <= count(sequence.drafts); ++ahead) {
    const token_id draft = sequence.drafts[ahead - 1];
    layout.sources.push_back({draft == head_draft, draft, sequence.seat, ahead});
  }
  for (auto position = sequence.position; position < sequence.end(); ++position) {
    layout.positions.push_back(position);
    layout.slots.push_back({sequence.pages[position / page_tokens], position % page_tokens});
  }
  layout.pages.insert(layout.pages.end(), sequence.pages.begin(),
                      sequence.pages.begin() + pages_for(sequence.end()));
  layout.rows += sequence.length();
  return placed;
}

void add_state_chunks(step_layout& layout, const batch_sequence& sequence, physical_state state,
                      std::int32_t first_token) {
  const auto first_chunk = count(layout.state_chunks);
  auto checkpoint = sequence.checkpoints.begin();
  for (auto start = sequence.position; start < sequence.end();) {
    auto end = std::min(start + kernels::state_chunk_tokens, sequence.end());
    const bool saves = checkpoint != sequence.checkpoints.end() && checkpoint->length <= end;
    end = saves ? checkpoint->length : end;
    layout.state_chunks.push_back({.first_token = first_token + start - sequence.position,
                                   .tokens = end - start,
                                   .sequence = count(layout.state_sequences),
                                   .has_checkpoint = saves,
                                   .checkpoint = saves ? (checkpoint++)->state : state});
    start = end;
  }
  layout.state_sequences.push_back({.first_token = first_token,
                                    .tokens = sequence.length(),
                                    .first_chunk = first_chunk,
                                    .chunks = count(layout.state_chunks) - first_chunk,
                                    .state = state});
}

/// One-shot is a single causal block. Chunked-prefix is a causal block of the new tokens alone,
/// then the prefix in pieces.
std::deque<context_block> cut_context(const kernels::paged_sequence& sequence,
                                      const attention_policy& policy) {
  const auto prefix = sequence.context - sequence.tokens;
  const bool whole = policy.choose(prefix, sequence.tokens) == mla_path::one_shot;
  const auto causal_from = whole ? 0 : prefix;
  std::deque<context_block> blocks;
  const auto add = [&](std::int32_t position, std::int32_t rows) {
    blocks.push_back({.first_token = sequence.first_token,
                      .tokens = sequence.tokens,
                      .rows = rows,
                      .position = position,
                      .first_page = sequence.first_page,
                      .causal = blocks.empty(),
                      .resumes = !blocks.empty()});
  };
  add(causal_from, sequence.context - causal_from);
  for (std::int32_t position = 0; position < causal_from; position += policy.prefix_chunk_rows) {
    add(position, std::min(policy.prefix_chunk_rows, causal_from - position));
  }
  blocks.back().ends = true;
  return blocks;
}

std::vector<std::vector<context_block>> pack_rounds(std::vector<std::deque<context_block>> pending,
                                                    std::int32_t workspace_rows) {
  std::vector<std::vector<context_block>> rounds;
  while (!pending.empty()) {
    auto& round = rounds.emplace_back();
    std::int32_t used = 0;
    for (auto& blocks : pending) {
      if (used + blocks.front().rows <= workspace_rows) {
        round.push_back(blocks.front());
        round.back().first_row = used;
        used += blocks.front().rows;
        blocks.pop_front();
      }
    }
    std::erase_if(pending, [](const auto& blocks) { return blocks.empty(); });
  }
  return rounds;
}

}  // namespace

mla_path attention_policy::choose(std::int32_t prefix, std::int32_t tokens) const {
  // Absorbing spares the expansion of the prefix, and pays for it in each query-key pair.
  const double pairs = tokens * (prefix + tokens / 2.0);
  if (path == mla_path::absorbed ||
      (path == mla_path::automatic && pairs < absorbed_break_even_tokens * prefix)) {
    return mla_path::absorbed;
  }
  const bool chunked = path == mla_path::chunked_prefix || prefix > prefix_chunk_rows;
  return chunked ? mla_path::chunked_prefix : mla_path::one_shot;
}

step_layout lay_out(const std::vector<batch_sequence>& sequences, const attention_policy& policy) {
  step_layout layout;
  layout.first_rows.resize(sequences.size());
  const auto is_absorbed = [&](const batch_sequence& sequence) {
    return policy.choose(sequence.position, sequence.length()) == mla_path::absorbed;
  };
  const auto place = [&](std::size_t index, std::int32_t origin) {
    const auto& sequence = sequences[index];
    layout.first_rows[index] = layout.rows;
    if (sequence.state && is_decode(sequence)) {
      layout.decode_states.push_back(*sequence.state);
    } else if (sequence.state && is_prefill(sequence)) {
      add_state_chunks(layout, sequence, *sequence.state, layout.rows - origin);
    } else if (sequence.state) {
      layout.state_chains.push_back(
          {layout.rows - origin, sequence.length(), sequence.seat, *sequence.state});
    }
    return add_rows(layout, sequence, origin);
  };

  for (std::size_t index = 0; index < sequences.size(); ++index) {
    if (is_decode(sequences[index])) {
      layout.decode_attention.push_back(place(index, 0));
    }
  }
  layout.decode_rows = layout.rows;

  for (std::size_t index = 0; index < sequences.size(); ++index) {
    if (!sequences[index].drafts.empty()) {
      layout.chain_attention.push_back(place(index, layout.decode_rows));
    }
  }
  layout.chained_rows = layout.rows;

  for (std::size_t index = 0; index < sequences.size(); ++index) {
    if (is_prefill(sequences[index]) && is_absorbed(sequences[index])) {
      layout.absorbed_attention.push_back(place(index, layout.chained_rows));
    }
  }
  layout.absorbed_rows = layout.rows;
  layout.prefill_attention = layout.absorbed_attention;

  std::vector<std::deque<context_block>> blocks;
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    if (is_prefill(sequences[index]) && !is_absorbed(sequences[index])) {
      auto placed = layout.prefill_attention.emplace_back(place(index, layout.chained_rows));
      placed.first_token -= layout.absorbed_rows - layout.chained_rows;
      blocks.push_back(cut_context(placed, policy));
    }
  }
  layout.expansion_rounds = pack_rounds(std::move(blocks), policy.workspace_rows());
  layout.result_rows = layout.rows;
  return layout;
}

void drop_unread_rows(step_layout& layout, const std::vector<batch_sequence>& sequences) {
  if (layout.rows == layout.chained_rows) {
    return;
  }
  std::set<std::int32_t> drawing;  // The first rows of the sequences that draw.
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    if (!sequences[index].scored_tokens.empty()) {
      return;
    }
    if (sequences[index].sample) {
      drawing.insert(layout.first_rows[index]);
    }
  }
  layout.kept_rows.resize(layout.chained_rows);
  std::iota(layout.kept_rows.begin(), layout.kept_rows.end(), 0);
  for (const auto& prefill : layout.prefill_attention) {
    if (const auto first = layout.chained_rows + prefill.first_token; drawing.contains(first)) {
      layout.kept_rows.push_back(first + prefill.tokens - 1);
      layout.last_token_attention.push_back({.first_token = count(layout.last_token_attention),
                                             .tokens = 1,
                                             .context = prefill.context,
                                             .first_page = prefill.first_page});
    }
  }
  layout.result_rows = count(layout.kept_rows);
}

std::int32_t step_layout::result_row_of(std::int32_t row) const {
  return result_rows == rows ? row
                             : static_cast<std::int32_t>(std::ranges::lower_bound(kept_rows, row) -
                                                         kept_rows.begin());
}

}  // namespace troupe::worker
