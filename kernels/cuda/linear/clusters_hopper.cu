// A dense product in one launch, for tiles of up to 64 tokens.
//
// A block has 64 rows of weights for each of its warpgroups, which share the inputs. Quantised
// weights are widened into wgmma's register operand. Where whole rows would leave multiprocessors
// idle, the blocks of a cluster split the inputs, and add their sums through each other's shared
// memory. One thread loads, and fills the ring with weights before the inputs exist.
#include <algorithm>
#include <array>
#include <limits>

#include "troupe/kernels/cuda/hopper/tma.cuh"
#include "troupe/kernels/cuda/hopper/wgmma.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/clusters.hpp"
#include "troupe/kernels/cuda/quantized/formats.cuh"

namespace troupe::kernels::cuda::hopper {
namespace {

constexpr int most_groups = 5;
constexpr int most_splits = 8;
constexpr int most_stages = 16;
constexpr int most_threads = most_groups * warpgroup_size + warp_size;
constexpr int ring_bytes = 224 * 1024;
/// Enough for a few tokens, and leaves room for the next kernel to start beside this one.
constexpr int short_ring_bytes = 160 * 1024;
/// Likewise for quantised weights, unless that would be fewer stages than these.
constexpr int quantized_ring_bytes = 128 * 1024;
constexpr int least_quantized_stages = 5;
constexpr int group_rows = 64;

/// wgmma reads it from shared memory as it is. A tile is 16 rows of a panel.
struct bf16_format {
  static constexpr auto name = weight_format::bf16;
  static constexpr int bytes(const weight_matrix& /*weight*/) {
    return weight_tile_rows * panel_row_bytes;
  }
};

/// The panels of inputs that one tile of weights meets.
constexpr int step_panels(weight_format format) {
  return format == weight_format::bf16 ? 1 : weight_tile_columns / panel_columns;
}

constexpr int count_steps(const weight_matrix& weight) {
  return ceil_div(weight.columns, step_panels(weight.format) * panel_columns);
}

/// The ring follows it. A stage is a step's inputs and two halves of the weights.
struct alignas(panel_alignment) barriers {
  mbarrier full[most_stages];
  mbarrier empty[most_stages];
};

/// The grid is [splits, parts of the outputs, tiles of tokens].
struct parameters {
  CUtensorMap weights;  ///< One box is a half: gate or up, or else half of the block's rows.
  CUtensorMap inputs;
  linear_op<bf16> op;
  fused_activation gated;
  int groups;
  int stages;
  int half_bytes;   ///< The room for one in a stage.
  int lower_scale;  ///< From an FP8 row's scale to that of the row eight below.

  constexpr int half_rows() const { return groups * group_rows / 2; }
  constexpr int half_strips() const { return half_rows() / weight_tile_rows; }
  constexpr int block_outputs() const { return (gated ? 1 : 2) * half_rows(); }
  /// Of a block's sums in shared memory: [tokens, rows], padded against bank conflicts.
  constexpr int sum_stride() const { return groups * group_rows + 4; }
};

template <class Format, int Tokens>
class block_product {
public:
  static constexpr int panels = step_panels(Format::name);
  static constexpr int panel_bytes = Tokens * panel_row_bytes;
  static constexpr int input_bytes = panels * panel_bytes;

  __device__ explicit block_product(const parameters& p)
      : p_(p),
        first_step_(blockIdx.x * count_steps(p.op.weight) / gridDim.x),
        steps_((blockIdx.x + 1) * count_steps(p.op.weight) / gridDim.x - first_step_) {}

  /// The loading thread calls this before the inputs exist, and then `load_rest`.
  __device__ void load_first_weights() const {
    for (int stage = 0; stage < p_.stages; ++stage) {
      shared().full[stage].init(1);
      shared().empty[stage].init(p_.groups * warpgroup_size);
    }
    fence_async_proxy();
    for (int step = 0; step < min(p_.stages, steps_); ++step) {
      load_weights(step, step);
    }
    prefetch_map(p_.inputs);
  }

  __device__ void load_rest() const {
    for_each_step([&](int step, int stage, int parity) {
      if (step >= p_.stages) {
        shared().empty[stage].wait(parity ^ 1);
        load_weights(stage, step);
      }
      for (int panel = 0; panel < panels; ++panel) {
        load_box(inputs(stage) + panel * panel_bytes, p_.inputs, shared().full[stage],
                 (panels * (first_step_ + step) + panel) * panel_columns, first_token());
      }
    });
  }

  /// The first scale of this lane's upper row of FP8. Beyond the last strip it is that strip's.
  __device__ const float* first_scale(int warp) const {
    const auto& weight = p_.op.weight;
    const int row = first_row(warp / p_.half_strips()) + warp % p_.half_strips() * weight_tile_rows;
    return fp8_scale(weight, min(row, (weight.rows - 1) & -weight_tile_rows) + lane_index() / 4,
                     first_step_ * weight_tile_columns);
  }

  __device__ float2 row_scales(const float* upper) const {
    if constexpr (Format::name == weight_format::fp8) {
      return {__ldg(upper), __ldg(upper + p_.lower_scale)};
    } else {
      return {};
    }
  }

  __device__ auto make_widener(const std::byte* tile, float2 scales) const {
    if constexpr (Format::name == weight_format::fp8) {
      return typename Format::widener(tile, scales);
    } else {
      return typename Format::widener(tile, nullptr, p_.op.weight);
    }
  }

  /// For bf16.
  __device__ __forceinline__ void multiply(float (&sums)[Tokens / 2], int warp) const {
    for_each_step([&](int /*step*/, int stage, int parity) TROUPE_INLINED {
      const auto right = operand(inputs(stage));
      const auto left = right.offset(input_bytes + warp / 4 * group_rows * panel_row_bytes);
      shared().full[stage].wait(parity);
      begin_products();
#pragma unroll
      for (int part = 0; part < panel_columns / 16; ++part) {
        wgmma<Tokens>(sums, left.step(part), right.step(part));
      }
      commit_products();
      await_products<0>();
      shared().empty[stage].arrive();
    });
    pin(sums);
  }

  /// `scales` have been read from `scale`. Each step reads those of the next.
  __device__ __forceinline__ void multiply(float (&sums)[Tokens / 2], int warp, const float* scale,
                                           float2 scales) const {
    const int offset = input_bytes + warp / p_.half_strips() * p_.half_bytes +
                       warp % p_.half_strips() * Format::bytes(p_.op.weight);
    for_each_step([&](int step, int stage, int parity) TROUPE_INLINED {
      auto widener = make_widener(inputs(stage) + offset, scales);
      scale += step + 1 < steps_ && p_.op.weight.scale_columns > 0 ? 1 : 0;
      scales = row_scales(scale);
      shared().full[stage].wait(parity);
#pragma unroll
      for (int quarter = 0; quarter < tile_quarters; ++quarter) {
        quarter_tile weights;
        widener.get(quarter, weights);
        pin(weights);
        const auto right = operand(inputs(stage) + quarter / 2 * panel_bytes);
        begin_products();
        wgmma<Tokens>(sums, weights[0], right.step(quarter % 2 * 2));
        wgmma<Tokens>(sums, weights[1], right.step(quarter % 2 * 2 + 1));
        commit_products();
        quarter + 1 < tile_quarters ? await_products<1>() : await_products<0>();
      }
      shared().empty[stage].arrive();
    });
    pin(sums);
  }

  /// The sums take the place of the ring.
  __device__ void post(const float (&sums)[Tokens / 2], int warp) const {
    float* const own = posted_sums() + lane_index() % 4 * 2 * p_.sum_stride() +
                       warp * weight_tile_rows + lane_index() / 4;
#pragma unroll
    for (int at = 0; at < Tokens / 2; ++at) {
      own[(at / 4 * 8 + at % 2) * p_.sum_stride() + at / 2 % 2 * 8] = sums[at];
    }
  }

  /// The cluster's threads share the outputs, four at a time.
  __device__ void write_outputs() const {
    const auto out =
        p_.op.out.row_range(first_token(), min(Tokens, p_.op.out.rows - first_token()));
    const int first = static_cast<int>(blockIdx.y) * p_.block_outputs();
    const int quads = min(p_.block_outputs(), out.columns - first) / 4;
#pragma unroll 2
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < out.rows * quads;
         at += gridDim.x * blockDim.x) {
      const int token = at / quads;
      const int output = at % quads * 4;
      float4 sum = total(token * p_.sum_stride() + output);
      if (p_.gated) {
        const float4 up = total(token * p_.sum_stride() + output + p_.half_rows());
        const activation& form = *p_.gated;
        sum = {activated(form, sum.x, up.x), activated(form, sum.y, up.y),
               activated(form, sum.z, up.z), activated(form, sum.w, up.w)};
      }
      *reinterpret_cast<uint2*>(out.row(token) + first + output) = {pack(sum.x, sum.y),
                                                                    pack(sum.z, sum.w)};
    }
  }

private:
  __device__ static barriers& shared() {
    return shared_storage<barriers>();
  }
  __device__ static int first_token() {
    return static_cast<int>(blockIdx.z) * Tokens;
  }
  __device__ static float* posted_sums() {
    return reinterpret_cast<float*>(&shared() + 1);
  }

  __device__ std::byte* inputs(int stage) const {
    return reinterpret_cast<std::byte*>(&shared() + 1) + stage * (input_bytes + 2 * p_.half_bytes);
  }

  __device__ int first_row(int half) const {
    return blockIdx.y * p_.block_outputs() + half * (p_.gated ? p_.op.out.columns : p_.half_rows());
  }

  /// Calls `use(step, stage, parity)`, as with a `ring_position`.
  template <class Use>
  __device__ __forceinline__ void for_each_step(Use use) const {
#pragma unroll 1
    for (int step = 0, stage = 0, parity = 0; step < steps_; ++step) {
      use(step, stage, parity);
      if (++stage == p_.stages) {
        stage = 0;
        parity ^= 1;
      }
    }
  }

  __device__ void load_weights(int stage, int step) const {
    constexpr bool by_strips = Format::name != weight_format::bf16;
    const int tile_bytes = Format::bytes(p_.op.weight);
    const int tile_elements =
        Format::name == weight_format::int4 ? tile_bytes / plain_element_bytes : panel_columns;
    auto& landed = shared().full[stage];
    landed.arrive_expecting(input_bytes + 2 * p_.half_strips() * tile_bytes);
    for (int half = 0; half < 2; ++half) {
      const int row = first_row(half);
      load_box(inputs(stage) + input_bytes + half * p_.half_bytes, p_.weights, landed,
               (first_step_ + step) * tile_elements, by_strips ? 0 : row,
               by_strips ? row / weight_tile_rows : 0,
               cache_policy(/*is_read_once=*/gridDim.z == 1));
    }
  }

  /// Over the cluster's blocks, in a fixed order.
  __device__ static float4 total(int index) {
    auto sum = float4{};
#pragma unroll
    for (unsigned rank = 0; rank < most_splits; ++rank) {
      if (rank < gridDim.x) {
        const auto part =
            *static_cast<const float4*>(__cluster_map_shared_rank(posted_sums() + index, rank));
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
    return sum;
  }

  const parameters& p_;
  int first_step_;
  int steps_;
};

__device__ void sync_cluster() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

template <class Format, int Tokens>
__global__ void __launch_bounds__(most_threads, 1)
    multiply_clustered(const __grid_constant__ parameters p) {
  const block_product<Format, Tokens> product(p);
  const int warp = warp_index();
  const bool multiplies = warp < p.groups * warpgroup_size / warp_size;
  const bool loads = !multiplies && lane_index() == 0;
  if (loads) {
    product.load_first_weights();
  }
  const float* const scale =
      Format::name == weight_format::fp8 ? product.first_scale(warp) : nullptr;
  const float2 scales = product.row_scales(scale);
  __syncthreads();
  await_inputs();
  allow_next_kernel();

  if (multiplies) {
    float sums[Tokens / 2] = {};
    pin(sums);
    if constexpr (Format::name == weight_format::bf16) {
      product.multiply(sums, warp);
    } else {
      product.multiply(sums, warp, scale, scales);
    }
    sync_named(1, p.groups * warpgroup_size);
    product.post(sums, warp);
  } else if (loads) {
    product.load_rest();
  }
  __syncwarp();
  sync_cluster();
  product.write_outputs();
  // No block may end while another still reads its sums.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

/// The map's axes are the columns, the rows of a strip, and the strips. Rows of bf16 are not padded
/// to whole strips, so they count as one.
CUtensorMap map_weights(const weight_matrix& weight, int box_rows) {
  const auto* const data = reinterpret_cast<const bf16*>(weight.data);
  const auto row = weight.row_bytes / 2;
  if (!weight.is_quantized()) {
    return make_tensor_map(data, weight.columns,
                           {{weight.rows, row, box_rows}, {1, weight.rows * row, 1}});
  }
  const tensor_axis strips{ceil_div(weight.rows, weight_tile_rows), weight_tile_rows * row,
                           box_rows / weight_tile_rows};
  if (weight.format == weight_format::fp8) {
    return make_tensor_map(data, row, {{weight_tile_rows, row, weight_tile_rows}, strips},
                           fetch_size::line);
  }
  return make_plain_map(data, strips.stride, weight.tile_bytes / 2,
                        {{1, strips.stride, 1}, strips});
}

/// How many clusters of that size run at once, with a multiprocessor for each block. A cluster lies
/// within one group of multiprocessors, and the groups' sizes vary from chip to chip.
int resident_clusters(int size) {
  static const auto counts = [] {
    constexpr auto* kernel = multiply_clustered<fp8_format, most_clustered_tokens>;
    std::array<int, most_splits + 1> found{};
    for (unsigned blocks = 1; blocks <= most_splits; ++blocks) {
      cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {blocks, 1, 1};
      const cudaLaunchConfig_t config{blocks, most_threads, 0, nullptr, &cluster, 1};
      check(cudaOccupancyMaxActiveClusters(&found[blocks], kernel, &config), "plan clusters");
    }
    return found;
  }();
  return counts[size];
}

struct division {
  int groups;
  int splits;
};

/// Roughly, in nanoseconds, for a block when `blocks` run at once. Quantised weights are bound by
/// widening, and bf16 by what one multiprocessor or all of them can read.
double block_time(const weight_matrix& weight, int tokens, const division& each, int blocks) {
  constexpr double start = 6000;
  const int steps = ceil_div(count_steps(weight), each.splits);
  const int groups = each.groups;
  if (weight.is_quantized()) {
    return start + (each.splits - 1) * 200 + steps * (200 + (130 + 1.4 * tokens) * groups);
  }
  const double bytes_per_ns = std::min(39.0, 4300.0 / blocks);
  return start + (each.splits - 1) * (100 + 2 * tokens * groups) +
         steps * (groups * group_rows + 0.4 * (tokens - 8)) * panel_row_bytes / bytes_per_ns;
}

division divide(const weight_matrix& weight, int tokens, int tiles) {
  division best{};
  double least = std::numeric_limits<double>::infinity();
  for (int groups = 1; groups <= most_groups; ++groups) {
    const int parts = tiles * ceil_div(weight.rows, groups * group_rows);
    for (int splits = 1; splits <= std::min(+most_splits, count_steps(weight)); ++splits) {
      const int at_once = std::min(parts, resident_clusters(splits));
      if (at_once > 0) {
        const double time = ceil_div(parts, at_once) *
                            block_time(weight, tokens, {groups, splits}, at_once * splits);
        best = time < least ? division{groups, splits} : best;
        least = std::min(time, least);
      }
    }
  }
  return best;
}

template <class Format, int Tokens>
void launch_clusters(const context& on, const linear_op<bf16>& op, const fused_activation& then) {
  const int tiles = ceil_div(op.in.rows, Tokens);
  const auto [groups, splits] = divide(op.weight, Tokens, tiles);
  parameters p{
      .inputs = make_tensor_map(op.in, Tokens),
      .op = op,
      .gated = then,
      .groups = groups,
      .lower_scale = op.weight.scale_rows == 1 ? 8 * static_cast<int>(op.weight.scales.stride) : 0};
  p.weights = map_weights(op.weight, p.half_rows());
  p.half_bytes = round_up(p.half_strips() * Format::bytes(op.weight), panel_alignment);
  const int stage_bytes = block_product<Format, Tokens>::input_bytes + 2 * p.half_bytes;
  const int room = Tokens <= 16 && !op.weight.is_quantized() ? short_ring_bytes : ring_bytes;
  const int enough = op.weight.is_quantized()
                         ? std::max(quantized_ring_bytes / stage_bytes, +least_quantized_stages)
                         : most_stages;
  p.stages = std::clamp(std::min(room / stage_bytes, enough), 2, +most_stages);
  const auto bytes =
      std::max<std::size_t>(p.stages * stage_bytes, Tokens * p.sum_stride() * sizeof(float));
  launch(on, multiply_clustered<Format, Tokens>,
         {.blocks = dim3(splits, ceil_div(op.out.columns, p.block_outputs()), tiles),
          .threads = dim3(p.groups * warpgroup_size + warp_size),
          .shared_bytes = sizeof(barriers) + bytes,
          .clustered = true},
         p);
}

}  // namespace

void multiply_in_clusters(const context& on, const linear_op<bf16>& op,
                          const fused_activation& then) {
  const auto launch_format = [&]<class Format>(Format) {
    if (op.in.rows <= 16) {
      launch_clusters<Format, 16>(on, op, then);
    } else if (op.in.rows <= 32) {
      launch_clusters<Format, 32>(on, op, then);
    } else {
      launch_clusters<Format, most_clustered_tokens>(on, op, then);
    }
  };
  op.weight.is_quantized() ? with_format(op.weight, launch_format) : launch_format(bf16_format{});
}

}  // namespace troupe::kernels::cuda::hopper
