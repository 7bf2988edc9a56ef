// A block's part of an expert's first product, with a `weight_stream` of two strips.
#pragma once

#include "troupe/kernels/cuda/linear/weight_stream.cuh"
#include "troupe/kernels/cuda/moe/epilogue.cuh"

namespace troupe::kernels::cuda {

/// The blocks along x that an expert takes.
constexpr int first_product_parts(const moe_weights& weights) {
  return ceil_div(weights.activation.halves() * weights.shape.inner, 2 * weight_tile_rows);
}

/// Writes the activations of `row_of(token)` to `out`. With a gated activation,
/// the strips are gate and up.
template <class Stream, class Row>
__device__ __forceinline__ void stream_activations(matrix<bf16> out, const moe_weights& weights,
                                                   int expert, Row row_of) {
  const int inner = weights.shape.inner;
  const bool gated = weights.activation.gated;
  const int outputs = gated ? weight_tile_rows : Stream::rows;
  const int first = static_cast<int>(blockIdx.x) * outputs;
  Stream stream(weights.gate_up, along_rows(weights.gate_up),
                {.first = expert * weights.activation.halves() * inner + first,
                 .strip_step = gated ? inner : weight_tile_rows});
  stream.set_inputs(out.rows, row_of);
  stream.multiply();
  Stream::for_each_output(out.rows, min(outputs, inner - first), [&](int token, int row) {
    const float sum = Stream::total(token, row);
    const float up = gated ? Stream::total(token, row + weight_tile_rows) : sum;
    out.row(token)[first + row] = narrow(activation_of(weights, expert, first + row, sum, up));
  });
}

}  // namespace troupe::kernels::cuda
