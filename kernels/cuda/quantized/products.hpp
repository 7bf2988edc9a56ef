// The products with quantised weights that `linear` and `moe` choose among.
#pragma once

#include "troupe/kernels/cuda/linear/clusters.hpp"
#include "troupe/kernels/cuda/moe/stages.hpp"

namespace troupe::kernels::cuda {

/// Chooses the kernels for more tokens than a decoding product takes.
void multiply_quantized(const context& on, blas& library, const linear_op<bf16>& op);
void multiply_quantized(const context& on, blas& library, const linear_op<float>& op);

// For more than a few tokens, and for experts (tiles.cu, tiles_hopper.cu).

/// The rows of weights that a block multiplies at a time.
inline constexpr std::int32_t tile_job_width = 256;
/// Each of them stores its share of a task.
inline constexpr int multiplying_warps = 8;

/// A product, cut into tasks of one tile of tokens, `tile_job_width` rows of weights, and a range
/// of the inputs.
struct tile_job {
  weight_matrix weight;
  std::int32_t outputs = 0;  ///< Of each expert.
  /// An expert has `outputs` rows of gate and then of up, and gives their activation.
  bool gated = false;
  kernels::activation activation;
  const float* bias = nullptr;  ///< Of experts: one for each row of `weight`, or null.

  matrix<const bf16> in;
  fp8_rows rounded_in;      ///< If it has values, they take the place of `in`. Scaled by token.
  std::int32_t height = 0;  ///< The most tokens in a tile: one of the heights below.

  /// Of experts. Without them there is one expert, and the tokens are cut into even tiles.
  const moe_tile* tiles = nullptr;
  const std::int32_t* tile_count = nullptr;
  const std::int32_t* tokens = nullptr;  ///< As in `moe_scratch`. Null if `in` is sorted already.
  std::int32_t most_tiles = 0;

  /// On Hopper, the experts' second product can start in the room that the first one's blocks
  /// leave. The first counts each tile's stores in `finished_stores`. The second has `next_ticket`
  /// too, by which its blocks draw tasks, and reads a tile once it has `awaited_stores`.
  std::int32_t* finished_stores = nullptr;
  std::int32_t* next_ticket = nullptr;
  std::int32_t awaited_stores = 0;

  /// The first `whole_parts` parts of the outputs go to `out`, whose rows must be whole chunks of
  /// 16 bytes. The others are summed in `splits` ranges of the inputs, each into `in.rows` rows of
  /// `sums`.
  matrix<bf16> out;
  std::int32_t whole_parts = 0;
  matrix<float> sums;
  std::int32_t splits = 1;

  /// Whether it is the experts' first product, which alone has an activation.
  constexpr bool is_first() const { return tokens != nullptr; }
  constexpr std::int32_t task_outputs() const { return tile_job_width / (gated ? 2 : 1); }
  constexpr std::int32_t parts() const { return ceil_div(outputs, task_outputs()); }
  constexpr std::int32_t split_parts() const { return parts() - whole_parts; }
  constexpr std::int32_t tasks_per_tile() const { return whole_parts + split_parts() * splits; }
  /// Of all but the last tile, without experts.
  constexpr std::int32_t even_rows() const { return round_up(ceil_div(in.rows, most_tiles), 8); }
};

/// What the rounding of inputs to FP8 does first.
enum class fusion : std::uint8_t { none, swiglu };

inline constexpr std::int32_t low_tile_height = 32;
inline constexpr std::int32_t middle_tile_height = 64;
void run_tiles(const context& on, const tile_job& job);

/// `out = sum of the splits`, in a fixed order.
void add_splits(const context& on, matrix<bf16> out, matrix<const float> sums);

namespace hopper {
/// The heights at which three stages of a format fit in shared memory.
constexpr std::int32_t tall_tile_height(weight_format format) {
  return format == weight_format::fp8 ? 128 : 160;
}
/// With FP8 inputs, registers hold the sums and one step's products of this many tokens.
inline constexpr std::int32_t fp8_tile_height = 144;
void run_tiles(const context& on, const tile_job& job);

/// Rounds `in`, or its activations, to FP8. Each scale maps the largest of its values to the
/// largest FP8.
void round_inputs(const context& on, const fp8_rows& out, matrix<const bf16> in, fusion first);
}  // namespace hopper

/// Routes the tokens and runs both products of the experts.
void run_quantized_experts(const context& on, blas& library, const moe_op& op,
                           const moe_scratch& scratch);

/// The MLP with its activation in the rounding of the second product's inputs, if those go to FP8.
bool try_mlp_in_fp8(backend& device, const context& on, blas& library, const mlp_op& op);

void widen_weights(const context& on, const widen_op& op);

}  // namespace troupe::kernels::cuda
