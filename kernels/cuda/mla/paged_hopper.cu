// Attention over paged rows, with wgmma and TMA.
//
// One warp loads a strip's queries and streams its pages through two stages. The leading warpgroup
// scores a page and hands the weights to the following one; each adds half the values' columns.
#include "troupe/kernels/cuda/hopper/tma.cuh"
#include "troupe/kernels/cuda/hopper/wgmma.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/mla/paged.cuh"

namespace troupe::kernels::cuda::hopper {
namespace {

constexpr int strip_queries = 64;
constexpr int stages = 2;
constexpr int consumer_threads = 2 * warpgroup_size;
constexpr int consumer_warps = consumer_threads / warp_size;
constexpr int block_threads = consumer_threads + warpgroup_size;
constexpr int row_panels = mla_row_size / panel_columns;
constexpr int panel_bytes = sizeof(panel<page_tokens>);
constexpr int group_columns = mla_latent_size / 2;
constexpr int key_steps = page_tokens / 16;
static_assert(strip_queries == page_tokens,
              "Queries and pages are loaded and stepped through alike");

struct storage {
  panel<strip_queries> queries[row_panels];
  panel<page_tokens> pages[stages][row_panels];
  // From each thread of the leader to its counterpart in the follower.
  uint4 weights[key_steps][warpgroup_size];
  float4 decays_and_totals[warpgroup_size];
  mbarrier queries_full;
  mbarrier queries_empty;
  mbarrier page_full[stages];
  mbarrier page_empty[stages];
};

struct tensor_maps {
  CUtensorMap queries;
  CUtensorMap pages;
};

/// A page that is not full is loaded from a negative row, so that its rows end the stage and zeros
/// come before them. What lies beyond the context is never read.
__device__ int missing_rows(const piece& work, int page) {
  return max((page + 1) * page_tokens - work.context, 0);
}

__device__ void produce(storage& shared, const tensor_maps& maps,
                        const paged_attention& attention) {
  const bool loads = threadIdx.x % warp_size == 0;
  ring_position<1> queries;
  ring_position<stages> ring;
  piece_cursor<strip_queries> cursor(attention);
  for (piece work; cursor.next(work); queries.advance()) {
    for (int step = 0; loads && step < work.pages; ++step, ring.advance()) {
      const int page = work.page(step);
      const auto index = static_cast<int>(attention.pages[work.page_table + page].index());
      shared.page_empty[ring.stage].wait(ring.parity ^ 1);
      shared.page_full[ring.stage].arrive_expecting(sizeof shared.pages[0]);
      for (int at = 0; at < row_panels; ++at) {
        load_box(&shared.pages[ring.stage][at], maps.pages, shared.page_full[ring.stage],
                 at * panel_columns, -missing_rows(work, page), index);
      }
      if (step == 0) {
        await_inputs();
        shared.queries_empty.wait(queries.parity ^ 1);
        shared.queries_full.arrive_expecting(sizeof shared.queries);
        for (int at = 0; at < row_panels; ++at) {
          load_box(&shared.queries[at], maps.queries, shared.queries_full, at * panel_columns,
                   work.first_query);
        }
      }
    }
    __syncwarp();
  }
}

template <bool Leads>
class consumer {
public:
  __device__ consumer(storage& shared, const paged_attention& attention)
      : shared_(shared), attention_(attention) {}

  __device__ __forceinline__ void run() {
    piece_cursor<strip_queries> cursor(attention_);
    for (piece work; cursor.next(work); queries_.advance()) {
      const int visible[2] = {work.rows_seen_by(attention_, query(0)),
                              work.rows_seen_by(attention_, query(1))};
      running_softmax softmax;
      float sums[group_columns / 2] = {};
      if constexpr (Leads) {
        shared_.queries_full.wait(queries_.parity);
      }
      for (int step = 0; step < work.pages; ++step, ring_.advance()) {
        std::uint32_t weights[key_steps][4];
        shared_.page_full[ring_.stage].wait(ring_.parity);
        if constexpr (Leads) {
          weigh_page(weights, softmax, work, step, visible);
          give(weights, softmax);
        } else {
          take(weights, softmax);
        }
        softmax.decay(sums);
        add_values(sums, weights);
        shared_.page_empty[ring_.stage].arrive_as_warp();
      }
      store_part(work, softmax, sums);
    }
  }

private:
  __device__ static void sync_consumers() { sync_named(1, consumer_threads); }
  __device__ static int thread() { return threadIdx.x % warpgroup_size; }
  __device__ static int query(int half) {
    return thread() / warp_size * 16 + quad_in_warp() + 8 * half;
  }

  __device__ __forceinline__ void weigh_page(std::uint32_t (&weights)[key_steps][4],
                                             running_softmax& softmax, const piece& work, int step,
                                             const int (&visible)[2]) {
    const auto queries = operand(shared_.queries);
    const auto keys = operand(shared_.pages[ring_.stage]);
    float scores[page_tokens / 2];
    begin_products();
#pragma unroll
    for (int at = 0; at < mla_row_size / 16; ++at) {
      wgmma<page_tokens>(scores, queries.offset(at / 4 * panel_bytes).step(at % 4),
                         keys.offset(at / 4 * panel_bytes).step(at % 4), at > 0);
    }
    commit_products();
    const int page = work.page(step);
    const int missing = missing_rows(work, page);
    const int first_key = page * page_tokens - missing;
    await_products<0>();
    pin(scores);
    if (step == work.pages - 1) {
      shared_.queries_empty.arrive_as_warp();
    }
    if (missing > 0 || visible[0] < first_key + page_tokens) {
      hide_outside(scores, missing, {visible[0] - first_key, visible[1] - first_key});
    }
    softmax.weigh(scores);
    pack_weights(weights, scores);
  }

  __device__ __forceinline__ void give(const std::uint32_t (&weights)[key_steps][4],
                                       const running_softmax& softmax) {
    sync_consumers();  // The follower has taken the last page's.
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      shared_.weights[step][thread()] = {weights[step][0], weights[step][1], weights[step][2],
                                         weights[step][3]};
    }
    shared_.decays_and_totals[thread()] = {softmax.decays[0], softmax.decays[1], softmax.totals[0],
                                           softmax.totals[1]};
    sync_consumers();
  }

  __device__ __forceinline__ void take(std::uint32_t (&weights)[key_steps][4],
                                       running_softmax& softmax) {
    sync_consumers();
    sync_consumers();
    const float4 given = shared_.decays_and_totals[thread()];
    softmax = {.totals = {given.z, given.w}, .decays = {given.x, given.y}};
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      const uint4 words = shared_.weights[step][thread()];
      weights[step][0] = words.x;
      weights[step][1] = words.y;
      weights[step][2] = words.z;
      weights[step][3] = words.w;
    }
  }

  __device__ __forceinline__ void add_values(float (&sums)[group_columns / 2],
                                             const std::uint32_t (&weights)[key_steps][4]) {
    const auto values =
        transposed_operand(&shared_.pages[ring_.stage][first_column / panel_columns], panel_bytes);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      wgmma<group_columns>(sums, weights[step], values.step(step));
    }
    commit_products();
    await_products<0>();
    pin(sums);
  }

  __device__ __forceinline__ void store_part(const piece& work, const running_softmax& softmax,
                                             const float (&sums)[group_columns / 2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool wanted = query(half) < work.queries;
      if (__any_sync(all_lanes, wanted)) {
        const float total = softmax.total(half);
        store_half(attention_.means.row(work.part_row(attention_, query(half))) + first_column,
                   sums, half, inverse_total(total), wanted);
        if (Leads && wanted && lane_in_quad() == 0) {
          work.store_log_sum(attention_, query(half), softmax.tops[half], total);
        }
      }
    }
  }

  static constexpr int first_column = Leads ? 0 : group_columns;

  storage& shared_;
  const paged_attention& attention_;
  ring_position<1> queries_;
  ring_position<stages> ring_;
};

/// A block without work leaves at once, to make room for the next kernel. Block 0 always has work,
/// so the grid still ends after those before it. All stores depend on the awaited queries.
__global__ void __launch_bounds__(block_threads, 1)
    attend_paged(const __grid_constant__ tensor_maps maps,
                 const __grid_constant__ paged_attention attention) {
  storage& shared = shared_storage<storage>();
  allow_next_kernel();
  if (threadIdx.x == 0) {
    prefetch_map(maps.pages);
    prefetch_map(maps.queries);
    shared.queries_full.init(1);
    shared.queries_empty.init(consumer_warps / 2);
    for (int stage = 0; stage < stages; ++stage) {
      shared.page_full[stage].init(1);
      shared.page_empty[stage].init(consumer_warps);
    }
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp >= consumer_warps) {
    shrink_registers<56>();
    if (warp == consumer_warps) {
      produce(shared, maps, attention);
    }
  } else {
    grow_registers<224>();
    if (warp < consumer_warps / 2) {
      consumer<true>(shared, attention).run();
    } else {
      consumer<false>(shared, attention).run();
    }
  }
}

}  // namespace

work_split split_paged_attention(const context& on) {
  return {on.multiprocessors(), strip_queries};
}

void attend(const context& on, const paged_attention& attention) {
  const paged_rows& cache = attention.cache;
  const tensor_maps maps{
      make_tensor_map(attention.queries, strip_queries),
      make_tensor_map(reinterpret_cast<const bf16*>(cache.base), mla_row_size,
                      {{page_tokens, cache.columns, page_tokens},
                       {cache.page_count, cache.page_bytes / std::int64_t{sizeof(bf16)}, 1}})};
  launch(on, attend_paged, {dim3(attention.split.blocks), block_threads, sizeof(storage)}, maps,
         attention);
}

}  // namespace troupe::kernels::cuda::hopper
