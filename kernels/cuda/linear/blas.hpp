// Matrix products through cuBLASLt.
#pragma once

#include <memory>

#include "troupe/kernels/cuda/context.hpp"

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

private:
  class library;
  std::unique_ptr<library> library_;
};

}  // namespace troupe::kernels::cuda
