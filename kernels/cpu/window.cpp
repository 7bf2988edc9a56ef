// Attention over a sliding window. The heads of one token that share a key head go together.
#include "troupe/kernels/window.hpp"

#include <array>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/rings.hpp"
#include "troupe/kernels/cpu/running_attention.hpp"

namespace troupe::kernels::cpu {
namespace {

constexpr std::int32_t tile_keys = running_attention::tile_keys;

/// The rows from position `first` on that lie evenly spaced: up to a tile, and none from `end` on.
matrix<const bf16> run_from(const recent_rows& rows, std::int32_t first, std::int32_t end) {
  const auto count = std::min(tile_keys, end - first);
  if (first >= rows.start) {
    return rows.fresh.row_range(first - rows.start, count);
  }
  const auto& rings = rows.rings;
  return {rows.at(first),
          std::min({count, rows.start - first, rings.length - first % rings.length}), rings.columns,
          rings.columns};
}

template <class Op>
void attend(const Op& op, const recent_rows& rows, std::int32_t token, std::int32_t key_head) {
  thread_local running_attention attention;
  thread_local std::vector<float> storage;
  thread_local std::vector<std::int32_t> visible;
  const auto size = op.shape.head_size;
  const auto group = op.shape.group();
  storage.resize(std::int64_t{group} * tile_keys);
  visible.assign(group, tile_keys);
  const matrix<float> scores{storage.data(), group, tile_keys, tile_keys};
  const std::int64_t first_head = std::int64_t{key_head} * group;
  const matrix<const bf16> queries{op.qkv.row(token) + first_head * size, group, size, size};

  attention.reset(group, size, op.scoring.of_products(size));
  for (std::int32_t query = 0; op.scoring.sinks != nullptr && query < group; ++query) {
    attention.start_with_sink(query, op.scoring.sinks[first_head + query]);
  }
  const auto end = op.tables.positions[token] + 1;
  for (auto first = std::max(end - op.rings.length, 0); first < end;) {
    const auto run = run_from(rows, first, end);
    matmul(scores.column_range(0, run.rows), queries, run.column_range(key_head * size, size));
    attention.add_keys(scores, visible,
                       run.column_range((op.shape.key_heads + key_head) * size, size));
    first += run.rows;
  }
  for (std::int32_t query = 0; query < group; ++query) {
    attention.mean(query, op.out.row(token) + (first_head + query) * size, op.scoring.out_scale);
  }
}

}  // namespace

void cpu_backend::window_decode(const window_op<decode_tables>& op) {
  const auto key_heads = op.shape.key_heads;
  threads_.for_each(op.out.rows * key_heads, [&](std::int32_t task) {
    const auto token = task / key_heads;
    attend(op, {op.rings, op.keys_and_values(), op.tables, token}, token, task % key_heads);
  });
  keep_rows(threads_, op.rings, op.keys_and_values(), op.tables);
}

void cpu_backend::window_chains(const window_op<chain_tables>& op) {
  if (op.tables.folds()) {
    keep_rows(threads_, op.rings, op.keys_and_values(), op.tables);
    return;
  }
  const auto key_heads = op.shape.key_heads;
  threads_.for_each(op.tables.chains.size() * key_heads, [&](std::int32_t task) {
    const token_chain& chain = op.tables.chains.host[task / key_heads];
    const recent_rows rows(op.rings, op.keys_and_values(), op.tables, task / key_heads);
    for (std::int32_t token = 0; token < chain.tokens; ++token) {
      attend(op, rows, chain.first_token + token, task % key_heads);
    }
  });
}

void cpu_backend::window_prefill(const window_op<prefill_tables>& op) {
  const auto key_heads = op.shape.key_heads;
  threads_.for_each(op.tables.chunks.size() * key_heads, [&](std::int32_t task) {
    const state_chunk& chunk = op.tables.chunks.host[task / key_heads];
    const recent_rows rows(op.rings, op.keys_and_values(), op.tables,
                           op.tables.sequences.host[chunk.sequence]);
    for (std::int32_t token = 0; token < chunk.tokens; ++token) {
      attend(op, rows, chunk.first_token + token, task % key_heads);
    }
  });
  keep_rows(threads_, op.rings, op.keys_and_values(), op.tables);
}

}  // namespace troupe::kernels::cpu
