// Flash attention over expanded keys and values, with wgmma and TMA.
//
// A block stays on its multiprocessor and draws tiles of queries. One thread loads; two warpgroups
// take 64 queries each. They take turns on the tensor cores, so that one's softmax runs during the
// other's products. A turn scores a tile of keys and adds the values of the tile before.
#include <algorithm>

#include "troupe/kernels/cuda/hopper/tma.cuh"
#include "troupe/kernels/cuda/hopper/wgmma.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/mla/expanded.cuh"

namespace troupe::kernels::cuda::hopper {
namespace {

constexpr int tile_keys = 128;
constexpr int stages = 2;
constexpr int group_queries = 64;
constexpr int consumer_threads = tile_queries / group_queries * warpgroup_size;
constexpr int consumer_warps = consumer_threads / warp_size;
constexpr int block_threads = warpgroup_size + consumer_threads;
constexpr int query_panels = mla_query_size / panel_columns;
constexpr int value_panels = mla_value_size / panel_columns;
constexpr int query_steps = mla_query_size / 16;
static_assert(tile_queries == tile_keys, "Panels of queries and of keys are stepped through alike");

struct handover {
  mbarrier full;
  mbarrier empty;

  __device__ void init(int releases) {
    full.init(1);
    empty.init(releases);
  }
};

struct storage {
  panel<tile_queries> queries[query_panels];
  panel<tile_keys> keys[stages][query_panels];
  panel<tile_keys> values[stages][value_panels];
  query_tile tile;  ///< Travels with the queries. One without rows ends the block.
  handover query_state;
  handover key_state[stages];
  handover value_state[stages];
};

/// Keys are addressed as (column, place in the block, the block's first row). Places before the
/// block are negative, so they load as zeros, whatever those rows hold.
struct tensor_maps {
  CUtensorMap queries;
  CUtensorMap keys_values;
  CUtensorMap shared_keys;
};

CUtensorMap map_blocks(matrix<const bf16> rows) {
  return make_tensor_map(rows.data, rows.columns,
                         {{rows.rows, rows.stride, tile_keys}, {rows.rows, rows.stride, 1}});
}

class producer {
public:
  __device__ producer(storage& shared, const tensor_maps& maps) : shared_(shared), maps_(maps) {}

  /// Each tile draws one ticket, and the last draw wraps the counter round to zero.
  __device__ void run(const expanded_attention& attention, unsigned* tickets) {
    tile_finder finder;
    for (int index = blockIdx.x; index < attention.tiles;
         index = gridDim.x + atomicInc(tickets, attention.tiles - 1)) {
      const query_tile tile = finder.find(attention, index);
      int key = tile.first_key(tile_keys);
      load_keys(tile, key);
      load_queries(tile);
      for (; key + tile_keys < tile.rows; key += tile_keys) {
        load_keys(tile, key + tile_keys);
        load_values(tile, key);
      }
      load_values(tile, key);
    }
    shared_.query_state.empty.wait(queries_.parity ^ 1);
    shared_.tile.rows = 0;
    shared_.query_state.full.arrive();
  }

private:
  __device__ void load_queries(const query_tile& tile) {
    handover& state = shared_.query_state;
    state.empty.wait(queries_.parity ^ 1);
    shared_.tile = tile;
    state.full.arrive_expecting(sizeof shared_.queries);
    for (int at = 0; at < query_panels; ++at) {
      load_box(&shared_.queries[at], maps_.queries, state.full,
               tile.head * mla_query_size + at * panel_columns, tile.first_token);
    }
    queries_.advance();
  }

  __device__ void load_keys(const query_tile& tile, int key) {
    handover& state = shared_.key_state[keys_.stage];
    auto& panels = shared_.keys[keys_.stage];
    state.empty.wait(keys_.parity ^ 1);
    state.full.arrive_expecting(sizeof panels);
    for (int at = 0; at < query_panels - 1; ++at) {
      load_box(&panels[at], maps_.keys_values, state.full,
               tile.head * mla_expanded_size + at * panel_columns, key, tile.first_row);
    }
    load_box(&panels[query_panels - 1], maps_.shared_keys, state.full, 0, key, tile.first_row);
    keys_.advance();
  }

  __device__ void load_values(const query_tile& tile, int key) {
    handover& state = shared_.value_state[values_.stage];
    auto& panels = shared_.values[values_.stage];
    state.empty.wait(values_.parity ^ 1);
    state.full.arrive_expecting(sizeof panels);
    for (int at = 0; at < value_panels; ++at) {
      load_box(&panels[at], maps_.keys_values, state.full,
               tile.head * mla_expanded_size + mla_key_size + at * panel_columns, key,
               tile.first_row);
    }
    values_.advance();
  }

  storage& shared_;
  const tensor_maps& maps_;
  ring_position<1> queries_;
  ring_position<stages> keys_;
  ring_position<stages> values_;
};

class consumer {
public:
  __device__ consumer(storage& shared, int warp)
      : shared_(shared), group_(warp / 4), query_(16 * warp + quad_in_warp()) {}

  __device__ __forceinline__ void run(const expanded_attention& attention) {
    if (group_ == 1) {
      pass_turn();
    }
    for (int parity = 0;; parity ^= 1) {
      shared_.query_state.full.wait(parity);
      const query_tile tile = shared_.tile;
      if (tile.rows == 0) {
        return;
      }
      attend(attention, tile);
    }
  }

private:
  __device__ __forceinline__ void attend(const expanded_attention& attention,
                                         const query_tile& tile) {
    running_softmax softmax;
    float scores[tile_keys / 2];
    std::uint32_t weights[tile_keys / 16][4];
    float sums[lane_sums] = {};
    int key = tile.first_key(tile_keys);

    start_scores(scores);
    pass_turn();
    end_scores<0>(scores);
    tile.mask(scores, query_, key);
    softmax.weigh(scores);
    pack_weights(weights, scores);
    for (key += tile_keys; key < tile.rows; key += tile_keys) {
      start_scores(scores);
      start_values(sums, weights);
      pass_turn();
      end_scores<1>(scores);
      tile.mask(scores, query_, key);
      softmax.weigh(scores);
      end_values(sums);
      pack_weights(weights, scores);
      softmax.decay_if_needed(sums);
    }
    shared_.query_state.empty.arrive();
    start_values(sums, weights);
    end_values(sums);
    finish(attention, tile, query_, softmax, sums);
  }

  __device__ void await_turn() const { sync_named(1 + group_, consumer_threads); }
  __device__ void pass_turn() const { arrive_named(2 - group_, consumer_threads); }

  __device__ __forceinline__ void start_scores(float (&scores)[tile_keys / 2]) {
    constexpr int panel_bytes = sizeof(panel<tile_keys>);
    const auto queries = operand(shared_.queries[0].from_row(group_ * group_queries));
    const auto keys = operand(shared_.keys[keys_.stage]);
    shared_.key_state[keys_.stage].full.wait(keys_.parity);
    await_turn();
    begin_products();
#pragma unroll
    for (int step = 0; step < query_steps; ++step) {
      wgmma<tile_keys>(scores, queries.offset(step / 4 * panel_bytes).step(step % 4),
                       keys.offset(step / 4 * panel_bytes).step(step % 4), step > 0);
    }
    commit_products();
  }

  template <int Pending>
  __device__ __forceinline__ void end_scores(float (&scores)[tile_keys / 2]) {
    await_products<Pending>();
    pin(scores);
    shared_.key_state[keys_.stage].empty.arrive_as_warp();
    keys_.advance();
  }

  __device__ __forceinline__ void start_values(float (&sums)[lane_sums],
                                               const std::uint32_t (&weights)[tile_keys / 16][4]) {
    const auto values = transposed_operand(shared_.values[values_.stage], sizeof(panel<tile_keys>));
    shared_.value_state[values_.stage].full.wait(values_.parity);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < tile_keys / 16; ++step) {
      wgmma<mla_value_size>(sums, weights[step], values.step(step));
    }
    commit_products();
  }

  __device__ __forceinline__ void end_values(float (&sums)[lane_sums]) {
    await_products<0>();
    pin(sums);
    shared_.value_state[values_.stage].empty.arrive_as_warp();
    values_.advance();
  }

  storage& shared_;
  int group_;
  int query_;
  ring_position<stages> keys_;
  ring_position<stages> values_;
};

__global__ void __launch_bounds__(block_threads, 1)
    attend_expanded(const __grid_constant__ tensor_maps maps,
                    const __grid_constant__ expanded_attention attention, unsigned* tickets) {
  storage& shared = shared_storage<storage>();
  if (threadIdx.x == 0) {
    prefetch_map(maps.queries);
    prefetch_map(maps.keys_values);
    prefetch_map(maps.shared_keys);
    shared.query_state.init(consumer_threads);
    for (int stage = 0; stage < stages; ++stage) {
      shared.key_state[stage].init(consumer_warps);
      shared.value_state[stage].init(consumer_warps);
    }
    fence_async_proxy();
  }
  __syncthreads();
  allow_next_kernel();
  await_inputs();
  const int warp = warp_index();
  if (warp >= consumer_warps) {
    shrink_registers<40>();
    if (threadIdx.x == consumer_threads) {
      producer(shared, maps).run(attention, tickets);
    }
  } else {
    grow_registers<232>();
    consumer(shared, warp).run(attention);
  }
}

}  // namespace

void attend(const context& on, const expanded_attention& attention) {
  const tensor_maps maps{make_tensor_map(attention.queries, tile_queries),
                         map_blocks(attention.keys_values), map_blocks(attention.shared_keys)};
  const dim3 blocks(std::min(attention.tiles, on.multiprocessors()));
  launch(on, attend_expanded, {blocks, block_threads, sizeof(storage)}, maps, attention,
         reinterpret_cast<unsigned*>(on.counters()));
}

}  // namespace troupe::kernels::cuda::hopper
