// Chooses the kernels for a product with quantised weights, and lays out their scratch memory.
#include "troupe/kernels/cuda/quantized/products.hpp"

#include <algorithm>
#include <limits>

#include "troupe/kernels/cuda/cuda_backend.hpp"

namespace troupe::kernels::cuda {
namespace {

/// From here on, cuBLASLt's rate repays widening the weights into scratch memory first.
constexpr std::int32_t least_widened_tokens = 1024;
constexpr std::int64_t most_widened_values = std::int64_t{1} << 27U;
/// From here on, overlapping the experts' two products gains more than the counting costs.
constexpr std::int32_t least_overlapped_tokens = 12;
constexpr std::int32_t most_splits = 32;
constexpr std::int64_t most_split_sums = std::int64_t{1} << 23U;

void run(const context& on, const tile_job& job) {
  on.hopper() ? hopper::run_tiles(on, job) : run_tiles(on, job);
}

/// The least height that holds `tokens`, or the greatest that there is.
std::int32_t tile_height_for(const context& on, weight_format format, std::int32_t tokens,
                             bool may_round_inputs) {
  if (tokens <= low_tile_height) {
    return low_tile_height;
  }
  if (tokens <= middle_tile_height || !on.hopper()) {
    return middle_tile_height;
  }
  return may_round_inputs ? hopper::fp8_tile_height : hopper::tall_tile_height(format);
}

bool rounds_inputs(const context& on, const weight_matrix& weight, std::int32_t tokens) {
  return on.hopper() && weight.fp8_inputs && tokens > most_tokens_without_fp8;
}

tile_job dense_job(const context& on, matrix<const bf16> in, const weight_matrix& weight,
                   bool in_fp8) {
  // Hopper's low tiles take two blocks on each multiprocessor, and so twice the splits.
  const auto least = on.hopper() ? middle_tile_height : 0;
  const auto height = tile_height_for(on, weight.format, std::max(in.rows, least), in_fp8);
  return {.weight = weight,
          .outputs = weight.rows,
          .in = in,
          .height = height,
          .most_tiles = ceil_div(in.rows, height)};
}

/// Parts are whole while they give every multiprocessor a task. The rest would leave some idle, so
/// its inputs are split, unless writing and adding the splits' sums would cost more than it saves.
void plan_splits(const context& on, tile_job& job, bool can_write_out) {
  // Rough costs in nanoseconds, on Hopper.
  constexpr double task_cost = 1000;
  constexpr double adding_cost = 2000;
  constexpr double sum_cost = 0.002;
  const double step_cost = std::max(800.0, 12.0 * job.even_rows());
  const auto steps = job.weight.tiles_across();
  const auto blocks = on.multiprocessors();
  job.whole_parts =
      can_write_out ? job.most_tiles * job.parts() / blocks * blocks / job.most_tiles : 0;
  const auto sums = std::int64_t{job.in.rows} * job.split_parts() * tile_job_width;
  double least = std::numeric_limits<double>::infinity();
  for (std::int32_t splits = 1; splits <= std::min(steps, most_splits); ++splits) {
    const auto rounds = ceil_div(job.most_tiles * job.split_parts() * splits, blocks);
    const double cost =
        rounds * (task_cost + ceil_div(steps, splits) * step_cost) +
        (splits > 1 ? adding_cost + sum_cost * static_cast<double>(splits * sums) : 0);
    if (cost < least && splits * sums <= most_split_sums) {
      least = cost;
      job.splits = splits;
    }
  }
  if (job.splits == 1 && can_write_out) {
    job.whole_parts = job.parts();
  }
}

/// With `rounded` inputs or, if there are none, `op.in`.
void multiply_in_tiles(const context& on, scratch_layout scratch, const linear_op<bf16>& op,
                       const fp8_rows& rounded = {}) {
  auto job = dense_job(on, op.in, op.weight, !rounded.values.empty());
  job.out = op.out;
  job.rounded_in = rounded;
  plan_splits(on, job, is_in_chunks(op.out));
  const auto rows = job.splits * op.in.rows;
  const auto width = job.split_parts() * tile_job_width;
  job.sums = {scratch.take<float>(std::int64_t{rows} * width), rows, width, width};
  run(on, job);
  if (const auto first = job.whole_parts * tile_job_width; first < op.out.columns) {
    add_splits(on, op.out.column_range(first, op.out.columns - first), job.sums);
  }
}

/// The rows of `weight` that are widened at a time.
std::int32_t widened_rows(const weight_matrix& weight) {
  const auto pieces = ceil_div(std::int64_t{weight.rows} * weight.columns, most_widened_values);
  return round_up(ceil_div(weight.rows, static_cast<std::int32_t>(pieces)), tile_job_width);
}

/// Unlike our own kernels, cuBLASLt reads no weight before the kernel that writes it has ended.
void multiply_widened(const context& on, blas& library, const linear_op<bf16>& op) {
  const auto piece = widened_rows(op.weight);
  const auto columns = op.weight.columns;
  auto* const widened = on.scratch().take<bf16>(std::int64_t{piece} * columns);
  for (std::int32_t first = 0; first < op.weight.rows; first += piece) {
    const matrix<bf16> part{widened, std::min(piece, op.weight.rows - first), columns, columns};
    widen_weights(on, {part, op.weight.row_range(first, part.rows)});
    library.multiply(op.out.column_range(first, part.rows), op.in, part);
  }
}

bool is_in_fp8(const context& on, const linear_op<bf16>& op) {
  return rounds_inputs(on, op.weight, op.in.rows) && is_in_chunks(op.out);
}

/// cuBLASLt does not split the inputs of an FP8 product, so one with few outputs and tokens would
/// leave most multiprocessors idle.
bool is_narrow(const context& on, const linear_op<bf16>& op) {
  constexpr std::int32_t library_tile = 128;
  const auto token_tiles = ceil_div(op.in.rows, library_tile);
  return token_tiles <= 2 &&
         4 * token_tiles * ceil_div(op.weight.rows, library_tile) <= on.multiprocessors();
}

/// The inputs are `first(source)`, of which `op.in` gives only the shape.
void multiply_in_fp8(const context& on, blas& library, const linear_op<bf16>& op,
                     matrix<const bf16> source, fusion first) {
  // cuBLASLt takes FP8 tokens in fours. Those of the padding are stale bytes.
  const auto tokens = op.padded ? round_up(op.in.rows, padded_token_step) : op.in.rows;
  const bool in_library = blas::takes_fp8(op.weight) && tokens % padded_token_step == 0;
  const auto scaling =
      in_library && op.weight.scale_columns > 0 ? input_scaling::by_group : input_scaling::by_token;
  auto scratch = on.scratch();
  const auto rounded = fp8_rows::take(scratch, tokens, op.in.columns, scaling);
  hopper::round_inputs(on, rounded, source, first);
  if (in_library) {
    library.multiply(op.out.row_range(0, tokens), rounded, op.weight);
  } else {
    multiply_in_tiles(on, scratch, op, rounded);
  }
}

}  // namespace

void multiply_quantized(const context& on, blas& library, const linear_op<bf16>& op) {
  if (is_in_fp8(on, op) && is_narrow(on, op)) {
    hopper::multiply_in_clusters(on, op, {});
  } else if (is_in_fp8(on, op)) {
    multiply_in_fp8(on, library, op, op.in, fusion::none);
  } else if (op.in.rows >= least_widened_tokens) {
    multiply_widened(on, library, op);
  } else {
    multiply_in_tiles(on, on.scratch(), op);
  }
}

void multiply_quantized(const context& on, blas& /*library*/, const linear_op<float>& op) {
  auto job = dense_job(on, op.in, op.weight, false);
  job.sums = op.out;
  run(on, job);
}

bool try_mlp_in_fp8(backend& device, const context& on, blas& library, const mlp_op& op) {
  const linear_op<bf16> down{op.out, op.activations, op.down.front(), op.padded};
  if (!op.activation.is_swiglu() || op.down.size() > 1 || !is_in_fp8(on, down)) {
    return false;
  }
  device.stacked_linear({op.projected, op.in, op.gate_up, op.padded});
  multiply_in_fp8(on, library, down, op.projected, fusion::swiglu);
  return true;
}

void cuda_backend::reserve_linear(const weight_matrix& weight) {
  if (!weight.is_quantized()) {
    return;
  }
  const auto tokens = round_up(context_.limits().tokens, padded_token_step);
  scratch_layout tiled;
  if (rounds_inputs(context_, weight, tokens)) {
    fp8_rows::take(tiled, tokens, weight.columns, input_scaling::by_group);
  }
  const auto sums =
      std::min(tokens, least_widened_tokens) * round_up<std::int64_t>(weight.rows, tile_job_width);
  tiled.take<float>(std::max(most_split_sums, sums));
  context_.reserve_scratch(tiled.bytes());
  if (tokens >= least_widened_tokens) {
    scratch_layout widened;
    widened.take<bf16>(std::int64_t{widened_rows(weight)} * weight.columns);
    context_.reserve_scratch(widened.bytes());
  }
}

void run_quantized_experts(const context& on, blas& library, const moe_op& op,
                           const moe_scratch& scratch) {
  const auto& weights = op.weights;
  const auto& shape = weights.shape;
  // Tiles hold half as many again as an average expert gets, so that few experts need two.
  const auto usual_rows = ceil_div(3 * op.in.rows * shape.top_k, 2 * shape.routed);
  const auto height = tile_height_for(on, weights.gate_up.format, usual_rows,
                                      rounds_inputs(on, weights.gate_up, op.in.rows));
  const auto rows = op.in.rows * active_experts(shape);
  const matrix<bf16> activations{scratch.activations, rows, shape.inner, shape.inner};
  const auto multiply = [&](tile_job job, const fp8_rows& rounded) {
    job.outputs = job.out.columns;
    job.whole_parts = job.parts();
    job.height = height;
    job.tiles = scratch.tiles;
    job.tile_count = scratch.tile_count;
    job.most_tiles = most_moe_tiles(shape, op.in.rows, height);
    if (height == hopper::fp8_tile_height) {
      job.rounded_in = rounded;
      hopper::round_inputs(on, rounded, job.in, fusion::none);
    }
    run(on, job);
  };
  tile_job first{.weight = weights.gate_up,
                 .gated = weights.activation.gated,
                 .activation = weights.activation,
                 .bias = weights.gate_up_bias,
                 .in = op.in,
                 .tokens = scratch.tokens,
                 .out = activations};
  tile_job second{.weight = weights.down,
                  .bias = weights.down_bias,
                  .in = activations,
                  .out = {scratch.outputs, rows, shape.hidden, shape.hidden}};
  // Low tiles are bound by memory, which a product's last few tasks would leave idle.
  if (on.hopper() && height <= middle_tile_height && op.in.rows >= least_overlapped_tokens) {
    first.finished_stores = second.finished_stores = scratch.finished_parts;
    second.next_ticket = scratch.next_ticket;
    second.awaited_stores = multiplying_warps * ceil_div(shape.inner, first.task_outputs());
  }
  route_tokens(on, library, op, scratch, height);
  multiply(first, scratch.rounded_inputs);
  multiply(second, scratch.rounded_activations);
}

}  // namespace troupe::kernels::cuda
