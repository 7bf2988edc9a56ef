// Matrix products: our own kernels for decoding, and cuBLASLt for more tokens.
//
// With a few tokens the time goes into reading the weights, so memory should never be idle. A block
// takes only a few rows, and requests them all before its inputs exist. As blocks end, new ones
// (of this kernel or the next) start their own reads.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/blas.hpp"
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/quantized/products.hpp"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int max_tokens = 8;
/// On Hopper, clusters are quicker than this file's kernel but for a lone token with short rows.
constexpr int most_lone_inputs = 2560;
/// Few threads with few registers each, so that waiting blocks leave room for the running kernels.
constexpr int warps = 4;
constexpr int threads = warps * warp_size;
constexpr int resident_tiles = 12;
/// Three such blocks fit a Hopper multiprocessor, and one fits any other.
constexpr int max_shared_bytes = 74 * 1024;

/// The rows of weights in one `mma`, as its right operand. The tokens are the left one.
constexpr int tile_rows = 8;
/// The inputs that a warp takes at once: 16 bytes for each lane of a quad. Terms may be summed in
/// any order, so a lane feeds `mma` its values as they lie.
constexpr int chunk_inputs = 4 * row_alignment;

/// An odd number of chunks, so that two rows read together use different banks.
constexpr int pitch_for(int inputs) {
  return (ceil_div(inputs, chunk_inputs) | 1) * chunk_inputs;
}

__device__ uint4 load_or_zeros(const bf16* from, bool exists) {
  return exists ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

/// One block's outputs. Shared memory holds a range of columns of its weights, and below them the
/// same range of the tokens; the warps split that range.
template <int Tiles>
class block_product {
public:
  static constexpr int rows = Tiles * tile_rows;
  using warp_sums = float[warps][max_tokens][rows];

  /// With a fused activation, the first half of the rows are gates, and the second their ups.
  __device__ block_product(void* shared, int pitch, const fused_activation& then)
      : staged_(static_cast<bf16*>(shared)), pitch_(pitch), then_(then) {}

  /// Beyond the last row, that row again: its sums are not written.
  __device__ void request_weights(matrix<const bf16> weight) const {
    for (int row = warp(); row < rows; row += warps) {
      const bf16* const from = weight.row(min(
          first_output() + row % outputs() + row / outputs() * (weight.rows / 2), weight.rows - 1));
      for (int at = lane() * row_alignment; at < weight.columns; at += warp_size * row_alignment) {
        copy_weights_async(staged_ + row * pitch_ + at, from + at);
      }
    }
  }

  __device__ void add_products(matrix<const bf16> in) {
    for (int token = 0; token < in.rows; ++token) {
      for (int at = threadIdx.x * row_alignment; at < in.columns; at += threads * row_alignment) {
        copy_async(staged_ + (rows + token) * pitch_ + at, in.row(token) + at);
      }
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
#pragma unroll 4
    for (int chunk = warp() * chunk_inputs; chunk < in.columns; chunk += warps * chunk_inputs) {
      const int at = chunk + lane() % 4 * row_alignment;
      const bool exists = at < in.columns;
      const bf16* const own = staged_ + quad() * pitch_ + at;
      const uint4 input = load_or_zeros(own + rows * pitch_, exists && quad() < in.rows);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const uint4 weight = load_or_zeros(own + tile * tile_rows * pitch_, exists);
        mma(sums_[tile][0], {input.x, 0, input.y, 0}, weight.x, weight.y);
        mma(sums_[tile][1], {input.z, 0, input.w, 0}, weight.z, weight.w);
      }
    }
    __syncthreads();
  }

  template <class Out>
  __device__ void write(matrix<Out> out) const {
    static_assert(max_tokens * rows <= threads);
    auto& of_warp = *reinterpret_cast<warp_sums*>(staged_);
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      float* const pair = &of_warp[warp()][quad()][tile * tile_rows + lane() % 4 * 2];
      pair[0] = sums_[tile][0][0] + sums_[tile][1][0];
      pair[1] = sums_[tile][0][1] + sums_[tile][1][1];
    }
    __syncthreads();
    const int token = threadIdx.x / rows;
    const int row = threadIdx.x % rows;
    const auto total = [&](int of_row) {
      float sum = 0;
#pragma unroll
      for (const auto& sums : of_warp) {
        sum += sums[token][of_row];
      }
      return sum;
    };
    if (token < out.rows && row < outputs() && first_output() + row < out.columns) {
      store_as(out.row(token)[first_output() + row],
               then_ ? activated(*then_, total(row), total(row + rows / 2)) : total(row));
    }
  }

private:
  __device__ static int warp() {
    return threadIdx.x / warp_size;
  }
  __device__ static int lane() {
    return threadIdx.x % warp_size;
  }
  __device__ static int quad() {
    return lane() / 4;
  }
  __device__ int outputs() const {
    return then_ ? rows / 2 : rows;
  }
  __device__ int first_output() const {
    return blockIdx.x * outputs();
  }

  bf16* staged_;
  int pitch_;
  const fused_activation& then_;
  float sums_[Tiles][2][4] = {};  ///< Two for each tile, so that no `mma` waits for the last.
};

/// Rows too long for shared memory are taken `piece` inputs at a time.
///
/// A product `Beside` the last kernel, a gate (launch.cuh), needs nothing from it and waits for it
/// only at the end.
template <class Out, int Tiles, bool Beside>
__global__ void __launch_bounds__(threads, resident_tiles / Tiles)
    stream_weights(matrix<Out> out, matrix<const bf16> in, matrix<const bf16> weight, int piece,
                   const __grid_constant__ fused_activation then) {
  extern __shared__ uint4 shared[];
  allow_next_kernel();
  block_product<Tiles> product(shared, pitch_for(piece), then);
  for (int first = 0; first < in.columns; first += piece) {
    const int count = min(piece, in.columns - first);
    product.request_weights(weight.column_range(first, count));
    if (first == 0 && !Beside) {
      await_inputs();
    }
    product.add_products(in.column_range(first, count));
  }
  product.write(out);
  if constexpr (Beside) {
    await_inputs();
  }
}

template <int Tiles, bool Beside = false, class Out>
void launch_streaming(const context& on, const linear_op<Out>& op,
                      const fused_activation& then = {}) {
  using product = block_product<Tiles>;
  const int column_bytes = (product::rows + op.in.rows) * static_cast<int>(sizeof(bf16));
  // One is spare, for the pitch.
  const int most_chunks = max_shared_bytes / column_bytes / chunk_inputs - 1;
  const int chunks = ceil_div(op.in.columns, chunk_inputs);
  const int piece = ceil_div(chunks, ceil_div(chunks, most_chunks)) * chunk_inputs;
  const auto shared_bytes =
      std::max<std::size_t>(column_bytes * pitch_for(piece), sizeof(typename product::warp_sums));
  const dim3 blocks(ceil_div(op.weight.rows, product::rows));
  launch(on, stream_weights<Out, Tiles, Beside>, {blocks, threads, shared_bytes}, op.out, op.in,
         op.weight.as_bf16(), piece, then);
}

/// Runs a product of bf16 weights in one launch of our own, if it has few enough tokens.
template <class Out>
bool try_decode(const context& on, const linear_op<Out>& op, const fused_activation& then) {
  if constexpr (std::is_same_v<Out, bf16>) {
    if (on.hopper() && is_in_chunks(op.out) && op.in.rows <= hopper::most_clustered_tokens &&
        (op.in.rows > 1 || op.in.columns > most_lone_inputs)) {
      hopper::multiply_in_clusters(on, op, then);
      return true;
    }
  }
  if (op.in.rows <= 2) {
    launch_streaming<1>(on, op, then);
  } else if (op.in.rows <= max_tokens) {
    // Every block reads all the tokens, so more tokens call for fewer and taller blocks.
    launch_streaming<2>(on, op, then);
  }
  return op.in.rows <= max_tokens;
}

template <class Out>
void multiply(const context& on, blas& library, const linear_op<Out>& op) {
  if (op.out.empty()) {
    return;
  }
  TROUPE_ENSURE(op.in.columns > 0 && op.in.columns % row_alignment == 0);
  if (op.weight.is_quantized()) {
    multiply_quantized(on, library, op);
    return;
  }
  if (try_decode(on, op, {})) {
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
  if (!up.weight.is_quantized()) {
    return try_decode(on, up, op.activation);
  }
  const bool fits = up.out.columns % weight_tile_rows == 0 && is_streamed(on, up);
  if (fits) {
    stream(on, up, op.activation);
  }
  return fits;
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
    linear(large);
    launch_streaming<1, true>(context_, thin);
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
