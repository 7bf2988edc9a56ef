// Flash attention over pages, for sm_80 and later. A warp keeps 16 queries in registers, and its
// block streams keys and values through a ring of stages.
//
// Prefill has eight warps in a block, which share each key. Decode has no more than 16 queries for
// a key, so there a block is a single warp, and several blocks keep a multiprocessor's loads going.
#include <algorithm>

#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/gqa/pieces.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda::gqa {
namespace {

template <int HeadSize, int Warps, int StepKeys, int Stages>
class flash_block {
public:
  static constexpr int threads = Warps * warp_size;
  static constexpr int strip_queries = 16 * Warps;

  /// Rows are padded so that eight of them cover all banks.
  using tile = bf16[StepKeys][HeadSize + row_alignment];
  struct alignas(16) stage {
    tile keys;
    tile values;
  };
  using ring = stage[Stages];

  __device__ flash_block(const attention_plan& plan, const piece& work)
      : plan_(plan), work_(work), query_(threadIdx.x / warp_size * 16 + quad_in_warp()) {}

  __device__ __forceinline__ void run(ring& stages) {
#pragma unroll
    for (int step = 0; step < Stages - 1; ++step) {
      start_loading(stages[step], work_.first_key + step * StepKeys);
    }
    load_queries();
    const int seen[2] = {work_.keys_seen_by(plan_, query_), work_.keys_seen_by(plan_, query_ + 8)};
    const int seen_by_all = work_.keys_seen_by(plan_, 0);
    running_softmax softmax;
    float sums[HeadSize / 2] = {};
    for (int key = work_.first_key, at = 0; key < work_.end_key;
         key += StepKeys, at = (at + 1) % Stages) {
      await_copies<Stages - 2>();
      __syncthreads();
      start_loading(stages[(at + Stages - 1) % Stages], key + (Stages - 1) * StepKeys);
      float scores[StepKeys / 2] = {};
      score(scores, stages[at].keys);
      if (key + StepKeys > seen_by_all) {
        hide_outside(scores, 0, {seen[0] - key, seen[1] - key});
      }
      softmax.weigh(scores, plan_.to_exponent);
      softmax.decay(sums);
      std::uint32_t weights[StepKeys / 16][4];
      pack_weights(weights, scores);
      add_weighted_rows<0>(sums, weights, stages[at].values);
    }
    finish(plan_, work_, query_, softmax, sums);
  }

private:
  static constexpr int row_threads = HeadSize / row_alignment;
  static constexpr int rows_at_once = threads / row_threads;
  static_assert(StepKeys % rows_at_once == 0 && page_tokens % StepKeys == 0);

  /// Rows from the piece's end on become zeros. A step past it is an empty group of copies.
  __device__ void start_loading(stage& to, int first_key) const {
    if (first_key < work_.end_key) {
      const bf16* const keys =
          plan_.op.shape.keys(plan_.op.cache, work_.page_of(plan_, first_key), work_.key_head) +
          first_key % page_tokens * HeadSize;
      const int column = threadIdx.x % row_threads * row_alignment;
#pragma unroll
      for (int first = 0; first < StepKeys; first += rows_at_once) {
        const int row = first + threadIdx.x / row_threads;
        const bf16* const from = keys + row * HeadSize + column;
        const bool exists = first_key + row < work_.end_key;
        copy_async(&to.keys[row][column], from, exists);
        copy_async(&to.values[row][column], from + page_tokens * HeadSize, exists);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* const row = work_.head_in(plan_.op.queries, plan_, query_ + 8 * half);
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(row) + lane_in_quad();
#pragma unroll
      for (int step = 0; step < HeadSize / 16; ++step) {
        queries_[step][half] = pairs[8 * step];
        queries_[step][half + 2] = pairs[8 * step + quad_size];
      }
    }
  }

  __device__ __forceinline__ void score(float (&scores)[StepKeys / 2], const tile& keys) const {
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int step = 0; step < HeadSize / 16; ++step) {
#pragma unroll
      for (int key = 0; key < StepKeys; key += 16) {
        std::uint32_t tiles[4];
        load_tiles(tiles, &keys[key + lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8]);
        mma(fragment(scores, key / 8), queries_[step], tiles[0], tiles[1]);
        mma(fragment(scores, key / 8 + 1), queries_[step], tiles[2], tiles[3]);
      }
    }
  }

  const attention_plan& plan_;
  const piece& work_;
  int query_;
  std::uint32_t queries_[HeadSize / 16][4];
};

/// A block without a piece leaves at once, to make room. Block 0 always has one, and its wait keeps
/// the launch from ending before the earlier ones.
template <class Block>
__global__ void __launch_bounds__(Block::threads)
    attend(const __grid_constant__ attention_plan plan) {
  allow_next_kernel();
  piece work;
  if (!piece_finder(plan).find<counting::pieces>(work)) {
    return;
  }
  if (threadIdx.x == 0 && work.first_key < work.end_key) {
    const gqa_shape& shape = plan.op.shape;
    prefetch_to_l2(shape.keys(plan.op.cache, work.page_of(plan, work.first_key), work.key_head),
                   2 * page_tokens * shape.head_size * sizeof(bf16));
  }
  await_inputs();
  Block(plan, work).run(dynamic_shared<typename Block::ring>());
}

template <class Block>
attention_kernel describe(const context& on, int least_pages, std::size_t most_resident) {
  const auto fitting = on.properties().sharedMemPerMultiprocessor /
                       (sizeof(typename Block::ring) + on.properties().reservedSharedMemPerBlock);
  const auto resident = static_cast<int>(std::min(fitting, most_resident)) * on.multiprocessors();
  return {{Block::strip_queries, least_pages, resident},
          [](const context& on, const attention_plan& plan) {
            launch(on, attend<Block>,
                   {dim3(plan.most_blocks()), Block::threads, sizeof(typename Block::ring)}, plan);
          }};
}

}  // namespace

attention_kernel decode_kernel(const context& on, int head_size) {
  return for_head_size(head_size, [&](auto size) {
    constexpr int channels = decltype(size)::value;
    return describe<flash_block<channels, 1, channels == 64 ? 32 : 16, 3>>(on, 1, 8);
  });
}

attention_kernel portable_prefill_kernel(const context& on, int head_size) {
  return for_head_size(head_size, [&](auto size) {
    constexpr int channels = decltype(size)::value;
    return describe<flash_block<channels, 8, channels == 256 ? 32 : 64, 2>>(on, least_prefill_pages,
                                                                            1);
  });
}

}  // namespace troupe::kernels::cuda::gqa
