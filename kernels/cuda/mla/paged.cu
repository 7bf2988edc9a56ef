// Attention over paged rows, for sm_80 and later. A block streams half pages through two stages.
// To score, a warp keeps a quarter of the columns of 16 queries in registers; to add the values, it
// takes 64 columns of all queries. The softmax between the two passes through shared memory.
#include <algorithm>

#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/mla/paged.cuh"

namespace troupe::kernels::cuda::portable {
namespace {

constexpr int strip_queries = 32;
constexpr int step_keys = page_tokens / 2;
constexpr int block_threads = 256;
constexpr int resident_blocks = 2;
/// A key is loaded, and a query's softmax taken, by this many threads.
constexpr int row_threads = block_threads / step_keys;
constexpr int quarter_columns = mla_row_size / 4;
constexpr int quarter_steps = quarter_columns / 16;
constexpr int warp_columns = mla_latent_size / (block_threads / warp_size);

using stage = bf16[step_keys][mla_row_size + row_alignment];
using strip_sums = float[strip_queries / 16][warp_columns / 2];

/// Rows are padded against bank conflicts.
struct alignas(16) storage {
  stage stages[2];
  float quarter_scores[4][strip_queries][step_keys + 8];
  bf16 weights[strip_queries][step_keys + row_alignment];
  float decays[strip_queries];
  float inverse_totals[strip_queries];
};

__device__ int first_key(const piece& work, int step) {
  return work.page(step / 2) * page_tokens + step % 2 * step_keys;
}

__device__ void start_loading(stage& to, const paged_attention& attention, const piece& work,
                              int step) {
  const int row = threadIdx.x / row_threads;
  const int column = threadIdx.x % row_threads * row_alignment;
  const int key = first_key(work, step) + row;
  const bf16* from =
      attention.cache.row(attention.pages[work.page_table + key / page_tokens], key % page_tokens);
#pragma unroll
  for (int at = 0; at < mla_row_size; at += row_threads * row_alignment) {
    copy_async(&to[row][at + column], from + at + column, key < work.context);
  }
  commit_copies();
}

__device__ __forceinline__ void load_queries(std::uint32_t (&to)[quarter_steps][4],
                                             const paged_attention& attention, const piece& work) {
  const int warp = threadIdx.x / warp_size;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = min(warp % 2 * 16 + quad_in_warp() + 8 * half, work.queries - 1);
    const bf16* row = attention.queries.row(work.first_query + query) + warp / 2 * quarter_columns;
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(row) + lane_in_quad();
#pragma unroll
    for (int step = 0; step < quarter_steps; ++step) {
      to[step][half] = pairs[8 * step];
      to[step][half + 2] = pairs[8 * step + quad_size];
    }
  }
}

__device__ __forceinline__ void score(storage& shared, const stage& keys,
                                      const std::uint32_t (&queries)[quarter_steps][4]) {
  const int warp = threadIdx.x / warp_size;
  const int lane = threadIdx.x % warp_size;
  const int column = warp / 2 * quarter_columns + lane / 8 % 2 * 8;
#pragma unroll
  for (int key = 0; key < step_keys; key += 16) {
    float scores[8] = {};
#pragma unroll
    for (int step = 0; step < quarter_steps; ++step) {
      std::uint32_t tiles[4];
      load_tiles(tiles, &keys[key + lane % 8 + lane / 16 * 8][column + 16 * step]);
      mma(fragment(scores, 0), queries[step], tiles[0], tiles[1]);
      mma(fragment(scores, 1), queries[step], tiles[2], tiles[3]);
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float* row = shared.quarter_scores[warp / 2][warp % 2 * 16 + quad_in_warp() + pair % 2 * 8];
      reinterpret_cast<float2*>(row + key + pair / 2 * 8)[lane_in_quad()] = {scores[2 * pair],
                                                                             scores[2 * pair + 1]};
    }
  }
}

/// The softmax of one query, of whose keys this thread takes four in each step.
struct query_softmax {
  float top = lowest_top;
  float total = 0;

  __device__ void weigh(storage& shared, int visible) {
    const int query = threadIdx.x / row_threads;
    const int key = threadIdx.x % row_threads * 4;
    float scores[4] = {};
#pragma unroll
    for (const auto& quarter : shared.quarter_scores) {
      const float4 share = reinterpret_cast<const float4&>(quarter[query][key]);
      scores[0] += share.x;
      scores[1] += share.y;
      scores[2] += share.z;
      scores[3] += share.w;
    }
    float highest = top;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      scores[at] = key + at < visible ? scores[at] * score_to_exponent : hidden_score;
      highest = fmaxf(highest, scores[at]);
    }
    highest = warp_max<row_threads>(highest);
    const float decay = fast_exp2(top - highest);
    top = highest;
    total *= decay;
#pragma unroll
    for (float& score : scores) {
      score = fast_exp2(score - top);
      total += score;
    }
    reinterpret_cast<uint2&>(shared.weights[query][key]) = {pack(scores[0], scores[1]),
                                                            pack(scores[2], scores[3])};
    if (key == 0) {
      shared.decays[query] = decay;
    }
  }
};

__device__ __forceinline__ void add_values(strip_sums& sums, const storage& shared,
                                           const stage& values) {
  const int lane = threadIdx.x % warp_size;
  const int first_column = threadIdx.x / warp_size * warp_columns + lane / 16 * 8;
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
    for (int at = 0; at < warp_columns / 2; ++at) {
      sums[tile][at] *= shared.decays[16 * tile + quad_in_warp() + at / 2 % 2 * 8];
    }
  }
#pragma unroll
  for (int key = 0; key < step_keys; key += 16) {
    std::uint32_t weights[2][4];
    load_tiles(weights[0], &shared.weights[lane % 16][key + lane / 16 * 8]);
    load_tiles(weights[1], &shared.weights[16 + lane % 16][key + lane / 16 * 8]);
#pragma unroll
    for (int column = 0; column < warp_columns; column += 16) {
      std::uint32_t tiles[4];
      load_tiles_transposed(tiles, &values[key + lane % 16][first_column + column]);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        mma(fragment(sums[tile], column / 8), weights[tile], tiles[0], tiles[1]);
        mma(fragment(sums[tile], column / 8 + 1), weights[tile], tiles[2], tiles[3]);
      }
    }
  }
}

__device__ __forceinline__ void store_part(const paged_attention& attention, const piece& work,
                                           storage& shared, const query_softmax& softmax,
                                           const strip_sums& sums) {
  const float total = warp_sum<row_threads>(softmax.total);
  if (const int query = threadIdx.x / row_threads; threadIdx.x % row_threads == 0) {
    shared.inverse_totals[query] = inverse_total(total);
    if (query < work.queries) {
      work.store_log_sum(attention, query, softmax.top, total);
    }
  }
  __syncthreads();
#pragma unroll
  for (int eighth = 0; eighth < strip_queries / 8; ++eighth) {
    const int query = 8 * eighth + quad_in_warp();
    bf16* row = attention.means.row(work.part_row(attention, query));
    store_half(row + threadIdx.x / warp_size * warp_columns, sums[eighth / 2], eighth % 2,
               shared.inverse_totals[query], query < work.queries);
  }
}

__global__ void __launch_bounds__(block_threads, resident_blocks)
    attend_paged(const __grid_constant__ paged_attention attention) {
  extern __shared__ storage block_storage[];
  storage& shared = *block_storage;
  await_inputs();
  piece_cursor<strip_queries> cursor(attention);
  for (piece work; cursor.next(work);) {
    start_loading(shared.stages[0], attention, work, 0);
    std::uint32_t queries[quarter_steps][4];
    load_queries(queries, attention, work);
    const int visible = work.rows_seen_by(attention, threadIdx.x / row_threads);
    query_softmax softmax;
    strip_sums sums = {};
    for (int step = 0; step < 2 * work.pages; ++step) {
      await_copies<0>();
      __syncthreads();
      if (step + 1 < 2 * work.pages) {
        start_loading(shared.stages[(step + 1) % 2], attention, work, step + 1);
      }
      score(shared, shared.stages[step % 2], queries);
      __syncthreads();
      softmax.weigh(shared, visible - first_key(work, step));
      __syncthreads();
      add_values(sums, shared, shared.stages[step % 2]);
    }
    store_part(attention, work, shared, softmax, sums);
  }
}

}  // namespace

work_split split_paged_attention(const context& on) {
  const auto fitting = on.properties().sharedMemPerMultiprocessor /
                       (sizeof(storage) + on.properties().reservedSharedMemPerBlock);
  return {std::min(static_cast<int>(fitting), resident_blocks) * on.multiprocessors(),
          strip_queries};
}

void attend(const context& on, const paged_attention& attention) {
  launch(on, attend_paged, {dim3(attention.split.blocks), block_threads, sizeof(storage)},
         attention);
}

}  // namespace troupe::kernels::cuda::portable
