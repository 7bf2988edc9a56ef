// Attention over pages, for sm_80 and later.
//
// Prefill has eight warps in a block, which share each key. Decode has no more than 16 queries for
// a key, so there a block is a single warp, and several blocks keep a multiprocessor's loads going.
#include <algorithm>

#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/gqa/flash.cuh"
#include "troupe/kernels/cuda/gqa/pieces.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda::gqa {
namespace {

/// A step lies within one page.
template <int HeadSize>
struct paged_keys {
  static constexpr int value_offset = page_tokens * HeadSize;

  const attention_plan& plan;
  const piece& work;
  int first;
  int end;
  int seen_by_all;
  int seen[2];  ///< By this quad's queries.

  __device__ auto rows_from(int key) const {
    const bf16* const page =
        plan.op.shape.keys(plan.op.cache, work.page_of(plan, key), work.key_head);
    return [rows = page + key % page_tokens * HeadSize](int row) { return rows + row * HeadSize; };
  }

  template <int Size>
  __device__ __forceinline__ void hide(float (&scores)[Size], int key) const {
    if (key + 2 * Size > seen_by_all || key < plan.op.scoring.first_key) {
      hide_outside(scores, plan.op.scoring.first_key - key, {seen[0] - key, seen[1] - key});
    }
  }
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
  const int own = Block::own_query();
  const paged_keys<Block::head_size> keys{
      .plan = plan,
      .work = work,
      .first = work.first_key,
      .end = work.end_key,
      .seen_by_all = work.keys_seen_by(plan, 0),
      .seen = {work.keys_seen_by(plan, own), work.keys_seen_by(plan, own + 8)}};
  Block block;
  block.softmax = work.start_softmax(plan, own);
  await_inputs();
  block.run(
      dynamic_shared<typename Block::ring>(), keys,
      [&](int query) { return work.head_in(plan.op.queries, plan, query); }, plan.to_exponent);
  finish(plan, work, own, block.softmax, block.sums);
}

template <class Block>
attention_kernel describe(const context& on, int least_pages, std::size_t most_resident) {
  const auto fitting = on.properties().sharedMemPerMultiprocessor /
                       (sizeof(typename Block::ring) + on.properties().reservedSharedMemPerBlock);
  const auto resident = static_cast<int>(std::min(fitting, most_resident)) * on.multiprocessors();
  return {{Block::strip_queries, least_pages, resident, Block::step_keys},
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
