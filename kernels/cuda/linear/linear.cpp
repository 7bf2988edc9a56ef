// Chooses the kernels for a matrix product: our own for decoding, and cuBLASLt for more tokens.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/linear/blas.hpp"
#include "troupe/kernels/cuda/linear/streamed.hpp"
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/quantized/products.hpp"

namespace troupe::kernels::cuda {
namespace {

/// Runs a product in one launch, if it has few enough tokens.
bool try_decode(const context& on, const linear_op<bf16>& op, const fused_activation& then = {}) {
  if (op.in.rows <= most_streamed_tokens) {
    stream_product(on, op, then);
    return true;
  }
  const bool fits =
      on.hopper() && is_in_chunks(op.out) && op.in.rows <= hopper::most_clustered_tokens;
  if (fits) {
    hopper::multiply_in_clusters(on, op, then);
  }
  return fits;
}

bool try_decode(const context& on, const linear_op<float>& op) {
  const bool fits = op.in.rows <= most_streamed_tokens;
  if (fits) {
    stream_product(on, op);
  }
  return fits;
}

template <class Out>
void multiply(const context& on, blas& library, const linear_op<Out>& op) {
  if (op.out.empty()) {
    return;
  }
  TROUPE_ENSURE(op.in.columns > 0 && op.in.columns % row_alignment == 0);
  if (try_decode(on, op)) {
    return;
  }
  if (op.weight.is_quantized()) {
    multiply_quantized(on, library, op);
    return;
  }
  // cuBLASLt has only slow kernels for an odd number of outputs, such as Falcon-H1's vocabulary.
  const auto weight = op.weight.as_bf16();
  const int even = weight.rows / row_alignment * row_alignment;
  if (even > 0) {
    library.multiply(op.out.column_range(0, even), op.in, weight.row_range(0, even));
  }
  if (const int rest = weight.rows - even; rest > 0) {
    multiply_thin(
        on, linear_op<Out>{op.out.column_range(even, rest), op.in, weight.row_range(even, rest)});
  }
}

/// Whether the MLP's first product could take its activation along.
bool try_fused_activation(const context& on, const mlp_op& op) {
  const linear_op<bf16> up{op.activations, op.in, op.gate_up.front()};
  if (!op.activation.gated || op.gate_up.size() > 1 || op.in.empty()) {
    return false;
  }
  const bool has_whole_tiles = !up.weight.is_quantized() || up.out.columns % weight_tile_rows == 0;
  return has_whole_tiles && try_decode(on, up, op.activation);
}

}  // namespace

void cuda_backend::linear(const linear_op<bf16>& op) {
  multiply(context_, *blas_, op);
}

/// Checkpoints leave DeltaNet's few rows for decay and beta in bf16, below many quantised ones.
void cuda_backend::stacked_linear(const stacked_linear_op& op) {
  constexpr std::int32_t most_thin_rows = 256;
  const auto& first = op.weight.front();
  const auto& last = op.weight.back();
  if (op.weight.size() != 2 || !first.is_quantized() || last.is_quantized() ||
      last.rows > most_thin_rows || op.in.empty() || op.in.rows > most_thin_tokens) {
    backend::stacked_linear(op);
    return;
  }
  const linear_op<bf16> large{op.out.column_range(0, first.rows), op.in, first, op.padded};
  const linear_op<bf16> thin{op.out.column_range(first.rows, last.rows), op.in, last};
  if (op.in.rows <= most_streamed_tokens) {
    stream_products(context_, large, thin);
  } else {
    multiply_thin(context_, thin);
    linear(large);
  }
}

void cuda_backend::mlp(const mlp_op& op) {
  if (try_fused_activation(context_, op)) {
    stacked_linear({op.out, op.activations, op.down, op.padded});
  } else if (!try_mlp_in_fp8(*this, context_, *blas_, op)) {
    backend::mlp(op);
  }
}

void cuda_backend::logits(const linear_op<float>& op) {
  multiply(context_, *blas_, op);
}

}  // namespace troupe::kernels::cuda
