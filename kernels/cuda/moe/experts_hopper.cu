// Both products of all experts, in one persistent kernel.
//
// Weights are wgmma's M operand and tokens its N, which can be any multiple of 8. A tile therefore
// costs what its rows need, and the same code streams an expert for two tokens and keeps the tensor
// cores busy for hundreds. Blocks draw tasks by ticket: all of gate and up, then all of down. A
// task waits only for ones with lower tickets, which running blocks hold, so none waits for ever.
//
// In a block, one warp draws tasks, one loads weights by TMA, two gather rows with cp.async, and
// two warpgroups multiply and store.
#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/hopper/tma.cuh"
#include "troupe/kernels/cuda/hopper/wgmma.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/moe/epilogue.cuh"
#include "troupe/kernels/cuda/moe/stages.hpp"

namespace troupe::kernels::cuda::hopper {
namespace {

constexpr int height = moe_tile_height;
/// A task has two halves of weights: gate and up, or else adjacent rows.
constexpr int half_width = 128;
constexpr int stages = 4;
constexpr int multipliers = 2;  ///< Warpgroups, each with 64 rows of both halves.
constexpr int multiplier_warps = multipliers * warpgroup_size / warp_size;
constexpr int gather_warps = 2;
constexpr int threads = (multipliers + 1) * warpgroup_size;
constexpr int staged_rows = 64;
/// The next task is drawn this many steps before the loads of the present one end: in time to hide
/// the latency, yet late enough that tasks go to the blocks that are free first.
constexpr int lookahead_steps = 8;

struct task {
  moe_tile tile;  ///< No rows: there is no more work.
  int tile_index;
  int first_column;  ///< Of the output.
  int steps;
  bool down;
};

struct storage {
  panel<2 * half_width> weights[stages];
  panel<height> inputs[stages];
  panel<staged_rows> staged[multipliers];
  task next;
  std::uint32_t next_sources[height];  ///< Where each input row starts, in chunks of 16 bytes.
  mbarrier full[stages];
  mbarrier empty[stages];
  mbarrier posted;  ///< `next` is written.
  mbarrier taken;   ///< The gatherers and multipliers have read it, and stored the task before it.
  mbarrier wanted;  ///< The weights' loader has read it, and will soon need another.
};

struct parameters {
  CUtensorMap gate_up;  ///< [experts * halves, inner, hidden]
  CUtensorMap down;     ///< [experts, hidden, inner]
  matrix<const bf16> in;
  moe_shape shape;
  moe_scratch scratch;
  kernels::activation activation;
  const float* gate_up_bias;
  const float* down_bias;

  __device__ bool is_gated(bool is_down) const { return !is_down && activation.gated; }
  __device__ int task_columns(bool is_down) const {
    return (is_gated(is_down) ? 1 : 2) * half_width;
  }
  __device__ int gate_up_parts() const { return ceil_div(shape.inner, task_columns(false)); }
  __device__ int down_parts() const { return ceil_div(shape.hidden, 2 * half_width); }
  __device__ int input_columns(bool is_down) const { return is_down ? shape.inner : shape.hidden; }
};

__device__ task task_of(int ticket, int tiles, const parameters& p) {
  const bool down = ticket >= tiles * p.gate_up_parts();
  const int index = down ? ticket - tiles * p.gate_up_parts() : ticket;
  const int parts = down ? p.down_parts() : p.gate_up_parts();
  const int tile = index / parts;
  return {tile < tiles ? p.scratch.tiles[tile] : moe_tile{}, tile,
          index % parts * p.task_columns(down), ceil_div(p.input_columns(down), panel_columns),
          down};
}

__device__ void post_sources(storage& shared, const task& drawn, const parameters& p) {
  const auto& tile = drawn.tile;
  const std::int32_t* tokens =
      p.scratch.tokens + std::int64_t{tile.expert} * p.in.rows + tile.first_rank;
  const std::uint32_t stride = (drawn.down ? p.shape.inner : p.in.stride) / row_alignment;
#pragma unroll
  for (int first = 0; first < height; first += warp_size) {
    const int row = first + static_cast<int>(threadIdx.x) % warp_size;
    const int source = drawn.down || row >= tile.rows ? tile.first_row + row : tokens[row];
    shared.next_sources[row] = source * stride;
  }
}

/// Also tells other blocks of finished activations, which spares the multipliers a fence.
__device__ void draw_tasks(storage& shared, const parameters& p) {
  const bool leads = threadIdx.x % warp_size == 0;
  const int tiles = *p.scratch.tile_count;
  std::int32_t* unannounced = nullptr;
  for (int parity = 0;; parity ^= 1) {
    const int ticket = __shfl_sync(all_lanes, leads ? atomicAdd(p.scratch.next_ticket, 1) : 0, 0);
    const task drawn = task_of(ticket, tiles, p);
    post_sources(shared, drawn, p);
    if (leads) {
      shared.next = drawn;
    }
    shared.posted.arrive();
    shared.taken.wait(parity);
    if (leads && unannounced != nullptr) {
      release_writes();
      atomicAdd(unannounced, 1);
    }
    if (drawn.tile.rows == 0) {
      return;
    }
    unannounced = drawn.down ? nullptr : &p.scratch.finished_parts[drawn.tile_index];
    shared.wanted.wait(parity);
  }
}

__device__ void load_weights(storage& shared, const parameters& p) {
  ring_position<stages> ring;
  for (int parity = 0;; parity ^= 1) {
    shared.posted.wait(parity);
    const task now = shared.next;
    if (now.tile.rows == 0) {
      return;
    }
    for (int step = 0; step < now.steps; ++step, ring.advance()) {
      if (step == max(now.steps - lookahead_steps, 0)) {
        shared.wanted.arrive();
      }
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      shared.full[ring.stage].arrive_expecting(sizeof shared.weights[0]);
      load_box(&shared.weights[ring.stage], now.down ? p.down : p.gate_up, shared.full[ring.stage],
               step * panel_columns, now.first_column,
               (p.is_gated(now.down) ? 2 : 1) * now.tile.expert);
    }
  }
}

/// Rows beyond the tile's keep stale bytes, which reach only sums that are not stored.
__device__ void gather_inputs(storage& shared, const parameters& p) {
  constexpr int row_chunks = panel_columns / row_alignment;
  constexpr int pass_rows = gather_warps * warp_size / row_chunks;
  constexpr int passes = height / pass_rows;
  const int chunk = static_cast<int>(threadIdx.x) % row_chunks;
  const int first_row = static_cast<int>(threadIdx.x) / row_chunks % pass_rows;
  ring_position<stages> ring;
  for (int parity = 0;; parity ^= 1) {
    shared.posted.wait(parity);
    const task now = shared.next;
    std::uint32_t sources[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      sources[pass] = shared.next_sources[first_row + pass * pass_rows];
    }
    shared.taken.arrive();
    if (now.tile.rows == 0) {
      break;
    }
    if (now.down) {
      await_count(&p.scratch.finished_parts[now.tile_index], p.gate_up_parts());
    }
    const auto* rows = reinterpret_cast<const uint4*>(now.down ? p.scratch.activations : p.in.data);
    const int chunks = p.input_columns(now.down) / row_alignment;
    const int rows_left = now.tile.rows - first_row;
    for (int at = chunk; at < now.steps * row_chunks; at += row_chunks, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      const uint4* from = rows + min(at, chunks - 1);
      const std::uint32_t to = shared_address(shared.inputs[ring.stage].at(first_row, chunk));
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        gather_async(to + pass * pass_rows * panel_row_bytes, from, sources[pass], sizeof *from,
                     at < chunks ? 16 : 0, pass * pass_rows < rows_left);
      }
      shared.full[ring.stage].arrive_after_copies();
    }
  }
  commit_copies();
  await_copies<0>();
}

/// [64 columns of the output, tokens], in the fragments of wgmma.
using half_sums = float[height / 2];

template <int Tokens>
__device__ __forceinline__ void multiply(half_sums& low, half_sums& high, storage& shared,
                                         ring_position<stages>& ring, int group, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const auto low_weights = operand(shared.weights[ring.stage].from_row(64 * group));
    const auto high_weights = low_weights.offset(half_width * panel_row_bytes);
    const auto inputs = operand(&shared.inputs[ring.stage]);
    shared.full[ring.stage].wait(ring.parity);
    begin_products();
#pragma unroll
    for (int part = 0; part < panel_columns / 16; ++part) {
      wgmma<Tokens>(low, low_weights.step(part), inputs.step(part), step > 0 || part > 0);
      wgmma<Tokens>(high, high_weights.step(part), inputs.step(part), step > 0 || part > 0);
    }
    commit_products();
    await_products<0>();
    shared.empty[ring.stage].arrive_as_warp();
  }
}

/// Stores `value(i)` for each place i of a `half_sums`. The fragments are transposed through shared
/// memory, so that each token's 64 columns leave as one cache line.
template <class Value>
__device__ __forceinline__ void store_half(matrix<bf16> out, storage& shared, int group,
                                           Value value) {
  const int thread = static_cast<int>(threadIdx.x) % warpgroup_size;
  const int lane = thread % warp_size;
  auto& staged = shared.staged[group];
#pragma unroll
  for (int first = 0; first < height; first += staged_rows) {
    if (first >= out.rows) {
      break;
    }
    sync_named(1 + group, warpgroup_size);
#pragma unroll
    for (int row = 0; row < staged_rows && first + row < height; row += 16) {
      if (first + row < out.rows) {
        const auto pair = [&](int tile) {
          return pack(value((first + row) / 2 + 2 * tile), value((first + row) / 2 + 2 * tile + 1));
        };
        store_tiles_transposed(
            staged.at(row + 8 * (lane / 16) + lane % 8, 2 * (thread / warp_size) + lane / 8 % 2),
            {pair(0), pair(1), pair(2), pair(3)});
      }
    }
    sync_named(1 + group, warpgroup_size);
#pragma unroll
    for (int row = 0; row < staged_rows && first + row < height; row += 16) {
      const int token = first + row + thread / 8;
      const int chunk = thread % 8;
      const uint4 values = *staged.at(row + thread / 8, chunk);
      if (token < out.rows && chunk * row_alignment < out.columns) {
        reinterpret_cast<uint4*>(out.row(token))[chunk] = values;
      }
    }
  }
}

/// With one special-function instruction instead of two, while the tensor cores wait.
__device__ float silu_by_tanh(float x) {
  const float half = 0.5F * x;
  return half * fast_tanh(half) + half;
}

__device__ void multiply_and_store(storage& shared, const parameters& p, int group) {
  ring_position<stages> ring;
  half_sums low = {};
  half_sums high = {};
  for (int parity = 0;; parity ^= 1) {
    shared.posted.wait(parity);
    const task now = shared.next;
    shared.taken.arrive();
    const int rows = __shfl_sync(all_lanes, now.tile.rows, 0);
    if (rows == 0) {
      return;
    }
    const int steps = __shfl_sync(all_lanes, now.steps, 0);
    with_least_width<8, height>(rows, [&](auto tokens) TROUPE_INLINED {
      multiply<decltype(tokens)::value>(low, high, shared, ring, group, steps);
    });
    pin(low);
    pin(high);
    const int columns = now.down ? p.shape.hidden : p.shape.inner;
    const int first = now.first_column + 64 * group;
    const bool gated = p.is_gated(now.down);
    const float* const bias = now.down ? p.down_bias : p.gate_up_bias;
    if (bias != nullptr || (!now.down && !p.activation.is_swiglu())) {
      const int own =
          first + threadIdx.x % warpgroup_size / warp_size * 16 + threadIdx.x % warp_size / 4;
      adjust_sums(low, high, now.down ? nullptr : &p.activation, [&](int half, int lower) {
        const int column = min(own + 8 * lower + (gated ? 0 : half * half_width), columns - 1);
        return bias_at(bias,
                       (gated ? 2 * now.tile.expert + half : now.tile.expert) * columns + column);
      });
    }
    const auto part_from = [&](int column) {
      bf16* const all = now.down ? p.scratch.outputs : p.scratch.activations;
      return matrix<bf16>{all + std::int64_t{now.tile.first_row} * columns + column, rows,
                          columns - column, columns};
    };
    if (gated) {
      store_half(part_from(first), shared, group,
                 [&](int at) { return silu_by_tanh(low[at]) * high[at]; });
    } else {
      store_half(part_from(first), shared, group, [&](int at) { return low[at]; });
      store_half(part_from(first + half_width), shared, group, [&](int at) { return high[at]; });
    }
  }
}

__global__ void __launch_bounds__(threads, 1) moe_experts(const __grid_constant__ parameters p) {
  auto& shared = shared_storage<storage>();
  if (threadIdx.x == 0) {
    prefetch_map(p.gate_up);
    prefetch_map(p.down);
    for (int stage = 0; stage < stages; ++stage) {
      shared.full[stage].init(1 + gather_warps * warp_size);
      shared.empty[stage].init(multiplier_warps);
    }
    shared.posted.init(warp_size);
    shared.taken.init((multiplier_warps + gather_warps) * warp_size);
    shared.wanted.init(1);
    fence_async_proxy();
  }
  __syncthreads();
  await_inputs();
  allow_next_kernel();

  const int warp = warp_index();
  if (warp < multiplier_warps) {
    grow_registers<216>();
    multiply_and_store(shared, p, warp / 4);
  } else {
    shrink_registers<72>();
    if (warp < multiplier_warps + gather_warps) {
      gather_inputs(shared, p);
    } else if (warp == multiplier_warps + gather_warps) {
      draw_tasks(shared, p);
    } else if (threadIdx.x % warp_size == 0) {
      load_weights(shared, p);
    }
  }
}

}  // namespace

void run_experts(const context& on, const moe_op& op, const moe_scratch& scratch) {
  const auto& shape = op.weights.shape;
  const std::int64_t experts = all_experts(shape);
  const std::int64_t size = std::int64_t{shape.hidden} * shape.inner;
  constexpr std::int64_t source_limit = std::int64_t{row_alignment} << 32U;
  TROUPE_ENSURE(op.in.rows *
                    std::max<std::int64_t>(op.in.stride, active_experts(shape) * shape.inner) <
                source_limit);
  const int halves = op.weights.activation.halves();
  const parameters p{
      make_tensor_map(
          op.weights.gate_up.as_bf16().data, shape.hidden,
          {{shape.inner, shape.hidden, 2 * half_width / halves}, {halves * experts, size, halves}}),
      make_tensor_map(op.weights.down.as_bf16().data, shape.inner,
                      {{shape.hidden, shape.inner, 2 * half_width}, {experts, size, 1}}),
      op.in,
      shape,
      scratch,
      op.weights.activation,
      op.weights.gate_up_bias,
      op.weights.down_bias};
  launch(on, moe_experts, {dim3(on.multiprocessors()), threads, sizeof(storage)}, p);
}

}  // namespace troupe::kernels::cuda::hopper
