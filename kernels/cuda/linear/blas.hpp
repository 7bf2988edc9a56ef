// Matrix products through cuBLASLt.
#pragma once

#include <memory>

#include "troupe/kernels/cuda/context.hpp"
#include "troupe/kernels/cuda/quantized/fp8_rows.hpp"

namespace troupe::kernels::cuda {

/// What sets a product apart from a plain `out = in * weight^T`.
struct product_options {
  /// If set, `weight` is [inputs, outputs], and `out = in * weight`.
  bool inputs_are_rows = false;
  /// The product is repeated this often, with each matrix moved on by its step, in elements.
  std::int32_t batches = 1;
  std::int64_t out_step = 0;
  std::int64_t in_step = 0;
  std::int64_t weight_step = 0;
};

/// Queues products on the context's stream. Sums are float throughout and in a fixed order. It has
/// a workspace of its own, so operands may lie in the context's scratch memory.
class blas {
public:
  explicit blas(const context& on);
  blas(const blas&) = delete;
  blas& operator=(const blas&) = delete;
  ~blas();

  void multiply(matrix<bf16> out, matrix<const bf16> in, matrix<const bf16> weight,
                const product_options& options = {});
  void multiply(matrix<float> out, matrix<const bf16> in, matrix<const bf16> weight,
                const product_options& options = {});

  /// Whether the product below works for `weight`, on Hopper. It needs cuBLAS 12.9.
  static bool takes_fp8(const weight_matrix& weight);
  /// `in` has a scale for each row if `weight` has, and otherwise for each 128 columns. Its rows
  /// are a multiple of 4, and those of `out` are whole chunks of 16 bytes.
  void multiply(matrix<bf16> out, const fp8_rows& in, const weight_matrix& weight);

private:
  class library;
  std::unique_ptr<library> library_;
};

}  // namespace troupe::kernels::cuda
