// Sums the products of a few tokens with a few strips of 16 rows of weights, as fast as memory
// gives them.
//
// A block's warps take turns at the tiles along the strips, and meet only to add their sums. Each
// has a ring of tiles in shared memory, which it can fill before the inputs exist.
//
// Weights enter the tensor cores without scales and zeros, which are applied to the sums instead.
// The right operand has eight columns. Fewer tokens repeat in it, in groups that each hold another
// quarter of the tile's inputs. A lane keeps only the sums of its own group's quarter, and so needs
// only that quarter's scales.
#pragma once

#include <algorithm>

#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/bf16_tiles.cuh"
#include "troupe/kernels/cuda/linear/stream_shape.cuh"

namespace troupe::kernels::cuda {

/// A block's rows of weights.
struct stream_rows {
  int first;
  int strip_step = weight_tile_rows;  ///< From the first row of one strip to that of the next.
  int height = weight_tile_rows;      ///< Of a strip. Only one of bf16 can be lower.
};

/// One step of a warp: a tile of each strip. The shifts apply to the stream's rows and inputs.
struct stream_step {
  int tile;
  int row_shift = 0;
  int input_shift = 0;
  float factor = 1;  ///< Of its products.
};

/// The steps of a plain product.
struct along_rows {
  int steps;

  __device__ explicit along_rows(const weight_matrix& weight) : steps(weight.tiles_across()) {}
  __device__ stream_step operator[](int index) const { return {index}; }
};

template <class Format, int Tokens, int Strips, class Path = along_rows, int MostDepth = 4>
class weight_stream {
  static_assert(Tokens == 2 || Tokens == 4 || Tokens == 8);
  static constexpr int groups = 8 / Tokens;
  /// Inputs are multiplied by this power of two, which keeps tiny weights' products normal.
  static constexpr int input_exponent = Format::name == weight_format::bf16 ? 0 : 64;

  /// Copies to less aligned addresses are up to a fifth slower.
  struct alignas(128) tile_copy {
    std::byte values[Format::most_bytes + Format::scale_bytes];  ///< And then the scales.
  };

  union slot {
    struct {
      tile_copy of_strip[Strips];
      bf16 inputs[Tokens][weight_tile_columns + row_alignment];  ///< Padded against bank conflicts.
    };
    float sums[Tokens][Strips * weight_tile_rows];  ///< In a ring's first slot, at the end.
  };

  /// A ring has about 10 KB.
  static constexpr int depth = std::min(MostDepth, sizeof(slot) < 2560   ? 4
                                                   : sizeof(slot) < 4096 ? 3
                                                   : sizeof(slot) < 8704 ? 2
                                                                         : 1);

public:
  static constexpr int tokens = Tokens;
  static constexpr int rows = Strips * weight_tile_rows;
  static constexpr stream_needs needs{.warp_bytes = depth * sizeof(slot),
                                      .most_warps = Strips == 2 ? 12 : 16,
                                      .least_blocks = Strips == 3 ? 1 : 2};

  /// Starts the first loads of weights.
  __device__ weight_stream(const weight_matrix& weight, const Path& path, const stream_rows& own)
      : weight_(weight), path_(path), height_(own.height) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      // Beyond the matrix it is the first strip again, whose sums are then not read.
      const int row = own.first + strip * own.strip_step;
      first_rows_[strip] = row < weight.rows ? row : own.first;
    }
#pragma unroll 1
    for (int at = 0, index = warp_; at < depth && index < path.steps; ++at, index += warps()) {
      request_weights(own_ring()[at], path[index]);
    }
  }

  /// `row_of(token)` gives a row of inputs, which need not exist yet.
  template <class Row>
  __device__ void set_inputs(int count, Row row_of) {
#pragma unroll
    for (int pair = 0; pair < Tokens / 2; ++pair) {
      const int token = 2 * pair + lane_index() / 16;
      inputs_[pair] = token < count ? row_of(token) : nullptr;
    }
  }

  /// All threads call it. It allows the next kernel once the last weights have been requested, so
  /// that the next one's loads follow these and do not delay them.
  __device__ __forceinline__ void multiply() const {
#pragma unroll
    for (int at = 0; at < depth; ++at) {
      if (const int index = warp_ + at * warps(); index < path_.steps) {
        request_inputs(own_ring()[at], path_[index]);
      }
      commit_copies();
    }
    float sums[Strips][4] = {};
    slot* now = own_ring();
#pragma unroll 1
    for (int index = warp_; index < path_.steps; index += warps()) {
      const int next = index + depth * warps();
      if (next >= path_.steps) {
        allow_next_kernel();
      }
      await_copies<depth - 1>();
      __syncwarp();
      add_products(sums, *now, path_[index].factor);
      __syncwarp();
      if (next < path_.steps) {
        const stream_step step = path_[next];
        request_weights(*now, step);
        request_inputs(*now, step);
      }
      commit_copies();
      now = now == own_ring() + depth - 1 ? own_ring() : now + 1;
    }
    share(sums);
  }

  /// After `multiply`. The strips' rows follow each other.
  __device__ static float total(int token, int row) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < warps(); first += 4) {
#pragma unroll
      for (int from = first; from < first + 4; ++from) {
        sum += from < warps() ? ring(from)->sums[token][row] : 0;
      }
    }
    return sum * power_of_two(-Format::tiny_exponent - input_exponent);
  }

  /// Shares out the calls `store(token, row)` for that many tokens and rows among the threads.
  template <class Store>
  __device__ static void for_each_output(int token_count, int row_count, Store store) {
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < token_count * rows; at += blockDim.x) {
      if (const auto row = static_cast<int>(at % rows); row < row_count) {
        store(static_cast<int>(at / rows), row);
      }
    }
  }

private:
  using widener = typename Format::tiny_widener;

  __device__ static int warps() {
    return static_cast<int>(blockDim.x / warp_size);
  }
  __device__ static slot* ring(int warp) {
    return &dynamic_shared<slot>() + warp * depth;
  }

  /// Not from `warp_`: with a uniform term in its target, CUDA 13.0 compiles `copy_weights_async`
  /// to an illegal instruction.
  __device__ static slot* own_ring() {
    return ring(static_cast<int>(threadIdx.x / warp_size));
  }

  /// Each half of the warp takes a strip's scales.
  __device__ void request_weights(slot& to, const stream_step& step) const {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      const int row = first_rows_[strip] + step.row_shift;
      if constexpr (Format::name == weight_format::bf16) {
        Format::copy_values(to.of_strip[strip].values, weight_, row, step.tile, height_);
      } else {
        Format::copy_values(to.of_strip[strip].values, weight_, row, step.tile);
      }
    }
#pragma unroll
    for (int first = 0; first < Strips; first += 2) {
      const int strip = first + lane_index() / weight_tile_rows;
      const int row = strip == first ? first_rows_[first] : first_rows_[min(first + 1, Strips - 1)];
      if (strip < Strips) {
        Format::copy_scales(to.of_strip[strip].values + Format::most_bytes, weight_,
                            row + step.row_shift, step.tile);
      }
    }
  }

  /// Each half of the warp takes a token. Missing columns are zeros. Missing tokens keep stale
  /// bytes, which reach only sums that are not read.
  __device__ void request_inputs(slot& to, const stream_step& step) const {
    const int own = lane_index() % 16 * row_alignment;
    const int column = step.tile * weight_tile_columns + own;
    const bool exists = column < weight_.columns;
#pragma unroll
    for (int pair = 0; pair < Tokens / 2; ++pair) {
      if (inputs_[pair] != nullptr) {
        copy_common_async(&to.inputs[2 * pair + lane_index() / 16][own],
                          inputs_[pair] + (exists ? step.input_shift + column : 0), exists);
      }
    }
  }

  /// The right operand, whose groups hold the quarters from `first` on.
  __device__ static void load_inputs(std::uint32_t (&pairs)[4], const slot& from, int first) {
    const int lane = lane_index();
    load_tiles(pairs, &from.inputs[lane % Tokens][(first + lane % 8 / Tokens) * 32 + lane / 8 * 8]);
    if constexpr (input_exponent != 0) {
#pragma unroll
      for (auto& pair : pairs) {
        pair = bits_of(__hmul2(as_pair(pair), __float2bfloat162_rn(power_of_two(input_exponent))));
      }
    }
  }

  __device__ __forceinline__ void add_products(float (&sums)[Strips][4], const slot& from,
                                               float factor) const {
    const int own_group = lane_index() % 4 * 2 / Tokens;
    widener weights[Strips];
#pragma unroll
    for (int first = 0; first < tile_quarters; first += groups) {
      std::uint32_t inputs[4];
      load_inputs(inputs, from, first);
      const auto multiply = [&](float(&out)[4], const quarter_tile& left) {
        mma(out, left[0], inputs[0], inputs[1]);
        mma(out, left[1], inputs[2], inputs[3]);
      };
      float input_sums[4] = {};
      if constexpr (widener::needs_input_sums) {
        constexpr auto one = widener::one;
        multiply(input_sums, {{one, one, one, one}, {one, one, one, one}});
      }
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        const std::byte* const tile = from.of_strip[strip].values;
        float own[4];
#pragma unroll
        for (int group = 0; group < groups; ++group) {
          quarter_tile left;
          weights[strip].get(tile, first + group, left);
          float part[4] = {};
          multiply(part, left);
#pragma unroll
          for (int at = 0; at < 4; ++at) {
            own[at] = group == 0 || group == own_group ? part[at] : own[at];
          }
        }
        const typename Format::sum_scales scales(tile, weight_, first + own_group);
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          sums[strip][at] += factor * scales.apply(at / 2, own[at], input_sums[at]);
        }
      }
    }
  }

  /// Adds the groups' sums, and shows them to the block.
  __device__ void share(const float (&sums)[Strips][4]) const {
    const int lane = lane_index();
#pragma unroll
    for (int at = 0; at < 4 * Strips; ++at) {
      float sum = sums[at / 4][at % 4];
#pragma unroll
      for (int distance = Tokens / 2; distance < 4; distance *= 2) {
        sum += __shfl_xor_sync(all_lanes, sum, distance);
      }
      if (const int token = lane % 4 * 2 + at % 2; token < Tokens) {
        own_ring()->sums[token][at / 2 * 8 + lane / 4] = sum;
      }
    }
    __syncthreads();
  }

  const weight_matrix& weight_;
  Path path_;
  int height_;
  /// In a form that the compiler knows to be the same in all lanes.
  int warp_ = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
  int first_rows_[Strips];
  const bf16* inputs_[Tokens / 2];  ///< This half of the warp's rows, or null.
};

}  // namespace troupe::kernels::cuda
