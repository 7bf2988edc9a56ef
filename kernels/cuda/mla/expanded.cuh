// What the portable and the Hopper kernel of `mla_expanded` share: the tiles and their epilogue.
#pragma once

#include "troupe/kernels/cuda/context.hpp"
#include "troupe/kernels/cuda/mla/softmax.cuh"

namespace troupe::kernels::cuda {

inline constexpr int tile_queries = 128;
/// A lane's share of the sums of its warp's 16 queries.
inline constexpr int lane_sums = 16 * mla_value_size / warp_size;

/// One head of up to `tile_queries` of a block's queries. Tiles of queries and of keys are counted
/// from the end, so the causal diagonal fills whole tiles and only the first of each kind is short.
struct query_tile {
  int head;
  int first_token;  ///< Of query 0, even if that lies before the block.
  int first_query;  ///< The first that lies in the block.
  int first_row;
  int rows;  ///< Those that the last query sees.
  bool causal;
  bool resumes;
  bool ends;

  /// Where the first tile of keys starts in the block's rows: at 0 or before.
  __device__ int first_key(int tile_keys) const { return rows - round_up(rows, tile_keys); }

  /// Hides what `query` and `query + 8` may not see of the keys from `key` on.
  template <int Size>
  __device__ __forceinline__ void mask(float (&scores)[Size], int query, int key) const {
    const int step = causal ? 1 : 0;
    const int least_end = rows - key - step * (tile_queries - 1);
    if (key < 0 || least_end < 2 * Size) {
      hide_outside(scores, -key, {least_end + step * query, least_end + step * (query + 8)});
    }
  }
};

/// The operation, as kernels take it.
struct expanded_attention {
  matrix<bf16> out;
  matrix<float> partial;  ///< Within a head, in the order in which `finish` holds the columns.
  matrix<float> log_sum;
  matrix<const bf16> queries;
  matrix<const bf16> keys_values;
  matrix<const bf16> shared_keys;
  const context_block* blocks;
  int heads;
  int tiles;
};

/// Numbers the tiles block by block. A block takes a few heads at a time, whose keys and values fit
/// the L2 cache, and starts with their longest tiles, so that all multiprocessors end together.
class tile_finder {
public:
  /// `index` must not fall from one call to the next.
  __device__ query_tile find(const expanded_attention& attention, int index) {
    constexpr int heads_together = 4;
    context_block block = attention.blocks[block_];
    while (index - first_index_ >= tiles_of(block) * attention.heads) {
      first_index_ += tiles_of(block) * attention.heads;
      block = attention.blocks[++block_];
    }
    const int first_head =
        (index - first_index_) / (tiles_of(block) * heads_together) * heads_together;
    const int heads = min(heads_together, attention.heads - first_head);
    const int place = index - first_index_ - first_head * tiles_of(block);
    const int later_tokens = place / heads * tile_queries;
    const int start = block.tokens - later_tokens - tile_queries;
    return {.head = first_head + place % heads,
            .first_token = block.first_token + start,
            .first_query = max(-start, 0),
            .first_row = block.first_row,
            .rows = block.causal ? block.rows - later_tokens : block.rows,
            .causal = block.causal,
            .resumes = block.resumes,
            .ends = block.ends};
  }

  static constexpr int tiles_of(const context_block& block) {
    return ceil_div(block.tokens, int{tile_queries});
  }

private:
  int block_ = 0;
  int first_index_ = 0;
};

/// Merges the sums of `query` and `query + 8` with what earlier blocks left, and stores them.
__device__ __forceinline__ void finish(const expanded_attention& attention, const query_tile& tile,
                                       int query, const running_softmax& softmax,
                                       float (&sums)[lane_sums]) {
  constexpr int groups = lane_sums / 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool wanted = query + 8 * half >= tile.first_query;
    const int token = tile.first_token + query + 8 * half;
    const int column = tile.head * mla_value_size;
    auto* partial = reinterpret_cast<float4*>(attention.partial.row(token) + column);
    float* log_sum = attention.log_sum.row(token) + tile.head;
    float top = softmax.tops[half];
    float total = softmax.total(half);
    if (tile.resumes && wanted) {
      const float earlier = *log_sum;
      const float kept = fast_exp2(fminf(top - earlier, 0));
      const float added = fast_exp2(fminf(earlier - top, 0));
      top = fmaxf(top, earlier);
      total = total * kept + added;
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const float4 mean = partial[quad_size * group + lane_in_quad()];
        const int at = 8 * group + 2 * half;
        sums[at] = sums[at] * kept + mean.x * added;
        sums[at + 1] = sums[at + 1] * kept + mean.y * added;
        sums[at + 4] = sums[at + 4] * kept + mean.z * added;
        sums[at + 5] = sums[at + 5] * kept + mean.w * added;
      }
    }
    __syncwarp();  // The whole quad has read `log_sum`.
    const float factor = inverse_total(total);
    if (tile.ends) {
      store_half(attention.out.row(token) + column, sums, half, factor, wanted);
    } else if (wanted) {
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        const int at = 8 * group + 2 * half;
        partial[quad_size * group + lane_in_quad()] = {
            sums[at] * factor, sums[at + 1] * factor, sums[at + 4] * factor, sums[at + 5] * factor};
      }
      if (lane_in_quad() == 0) {
        *log_sum = top + __log2f(total);
      }
    }
  }
}

namespace hopper {
void attend(const context& on, const expanded_attention& attention);
}  // namespace hopper

}  // namespace troupe::kernels::cuda
