// A block computes a few strips of outputs with a `weight_stream`.
#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/linear/streamed.hpp"
#include "troupe/kernels/cuda/linear/weight_stream.cuh"

namespace troupe::kernels::cuda {
namespace {

/// With an activation, the block's two strips are the gate and up of the same outputs.
template <class Stream, class Out>
__device__ __forceinline__ void multiply_part(const linear_op<Out>& op,
                                              const fused_activation& then, int part) {
  const bool gated = Stream::rows == 2 * weight_tile_rows && then;
  const int outputs = gated ? weight_tile_rows : Stream::rows;
  const int first = part * outputs;
  Stream stream(op.weight, along_rows(op.weight),
                {.first = first, .strip_step = gated ? op.out.columns : weight_tile_rows});
  stream.set_inputs(op.in.rows, [&](int token) { return op.in.row(token); });
  await_inputs();
  stream.multiply();
  const auto store = [&](int token, int row) {
    const float sum = Stream::total(token, row);
    store_as(op.out.row(token)[first + row],
             gated ? activated(*then, sum, Stream::total(token, row + weight_tile_rows)) : sum);
  };
  Stream::for_each_output(op.in.rows, min(outputs, op.out.columns - first), store);
}

template <class Stream, class Out>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    stream_linear(const __grid_constant__ linear_op<Out> op, const fused_activation then) {
  multiply_part<Stream>(op, then, static_cast<int>(blockIdx.x));
}

/// The first blocks take the thin product. Their rings are short, so they prefetch their rows.
template <class Stream, class ThinStream>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    stream_with_thin(const __grid_constant__ linear_op<bf16> op,
                     const __grid_constant__ linear_op<bf16> thin) {
  static_assert(ThinStream::needs.warp_bytes <= Stream::needs.warp_bytes);
  const int block = static_cast<int>(blockIdx.x);
  if (const int part = block - ceil_div(thin.weight.rows, ThinStream::rows); part >= 0) {
    multiply_part<Stream>(op, {}, part);
    return;
  }
  if (const int row = block * ThinStream::rows + static_cast<int>(threadIdx.x);
      threadIdx.x < ThinStream::rows && row < thin.weight.rows) {
    prefetch_to_l2(thin.weight.as_bf16().row(row), thin.weight.columns * sizeof(bf16));
  }
  multiply_part<ThinStream>(thin, {}, block);
}

/// A block's strips share its loads of the inputs, which counts most with quantised weights. Up to
/// three for each multiprocessor go to one block.
int strips_for(const context& on, const weight_matrix& weight) {
  const int strips = ceil_div(weight.rows, weight_tile_rows);
  const int each = ceil_div(strips, on.multiprocessors());
  const bool are_few = weight.is_quantized() ? 4 * strips < 5 * on.multiprocessors() : each <= 2;
  return are_few ? 1 : each == 3 ? 3 : 2;
}

/// Calls `use.operator()<Stream>()` with the `weight_stream` for that many tokens and strips, or
/// for `MostStrips`.
template <class Format, int MostStrips, class Use>
void with_stream(int tokens, int strips, Use use) {
  if constexpr (MostStrips > 1) {
    if (strips < MostStrips) {
      with_stream<Format, MostStrips - 1>(tokens, strips, use);
      return;
    }
  }
  if (tokens <= 2) {
    use.template operator()<weight_stream<Format, 2, MostStrips>>();
  } else if (tokens <= 4) {
    use.template operator()<weight_stream<Format, 4, MostStrips>>();
  } else {
    use.template operator()<weight_stream<Format, most_streamed_tokens, MostStrips>>();
  }
}

template <int MostStrips, class Out>
void launch_linear(const context& on, const linear_op<Out>& op, const fused_activation& then) {
  const auto& weight = op.weight;
  const auto run = [&]<class Stream>() {
    const int outputs = then ? weight_tile_rows : Stream::rows;
    const dim3 blocks(ceil_div(op.out.columns, outputs));
    launch(on, stream_linear<Stream, Out>,
           fullest_shape(on, Stream::needs, blocks, weight.tiles_across()), op, then);
  };
  const auto in_format = [&]<class Format>(Format) {
    with_stream<Format, MostStrips>(op.in.rows, then ? 2 : strips_for(on, weight), run);
  };
  weight.is_quantized() ? with_format(weight, in_format) : in_format(bf16_tiles{});
}

}  // namespace

void stream_product(const context& on, const linear_op<bf16>& op, const fused_activation& then) {
  launch_linear<3>(on, op, then);
}

void stream_product(const context& on, const linear_op<float>& op) {
  launch_linear<2>(on, op, {});
}

void stream_products(const context& on, const linear_op<bf16>& op, const linear_op<bf16>& thin) {
  const auto run = [&]<class Stream>() {
    using thin_stream = weight_stream<bf16_tiles, Stream::tokens, 1, along_rows, /*MostDepth=*/1>;
    const dim3 blocks(ceil_div(thin.weight.rows, thin_stream::rows) +
                      ceil_div(op.weight.rows, Stream::rows));
    launch(on, stream_with_thin<Stream, thin_stream>,
           fullest_shape(on, Stream::needs, blocks, op.weight.tiles_across()), op, thin);
  };
  with_format(op.weight, [&]<class Format>(Format) {
    with_stream<Format, 2>(op.in.rows, strips_for(on, op.weight), run);
  });
}

}  // namespace troupe::kernels::cuda
