// Files a step's rows in the rings of their states and checkpoints.
#pragma once

#include <algorithm>

#include "troupe/kernels/cpu/thread_pool.hpp"
#include "troupe/kernels/state_steps.hpp"

namespace troupe::kernels::cpu {

inline void keep_rows(thread_pool& /*threads*/, const state_rings& rings, matrix<const bf16> rows,
                      const decode_tables& tables) {
  for (std::int32_t row = 0; row < rows.rows; ++row) {
    std::copy_n(rows.row(row), rings.columns, rings.row(tables.states[row], tables.positions[row]));
  }
}

inline void keep_rows(thread_pool& /*threads*/, const state_rings& rings, matrix<const bf16> rows,
                      const chain_tables& tables) {
  for (const token_chain& chain : tables.chains.host) {
    for (auto row = chain.first_token; row < chain.first_token + tables.tokens_of(chain); ++row) {
      std::copy_n(rows.row(row), rings.columns, rings.row(chain.state, tables.positions[row]));
    }
  }
}

inline void keep_rows(thread_pool& threads, const state_rings& rings, matrix<const bf16> rows,
                      const prefill_tables& tables) {
  threads.for_each(tables.sequences.size(), [&](std::int32_t index) {
    const state_sequence& sequence = tables.sequences.host[index];
    const recent_rows recent(rings, rows, tables, sequence);
    for (std::int32_t slot = 0; slot < rings.length; ++slot) {
      keep_ring_row(recent, sequence, tables.chunks.host.data(), slot,
                    [&](bf16* to, const bf16* from) { std::copy_n(from, rings.columns, to); });
    }
  });
}

}  // namespace troupe::kernels::cpu
