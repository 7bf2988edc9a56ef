// Weights in bf16, with the interface of the quantised formats (quantized/formats.cuh).
#pragma once

#include "troupe/kernels/cuda/quantized/formats.cuh"

namespace troupe::kernels::cuda {

/// These weights are not padded to whole tiles, so what a tile lacks is filled with zeros.
struct bf16_tiles {
  static constexpr auto name = weight_format::bf16;
  static constexpr int most_bytes = weight_tile_rows * weight_tile_columns * sizeof(bf16);
  static constexpr int scale_bytes = 0;
  static constexpr int tiny_exponent = 0;

  /// Only the first `height` rows are read.
  __device__ static void copy_values(std::byte* to, const weight_matrix& weight, int first_row,
                                     int tile, int height) {
    const int chunk = lane_index() % 16;
    const int row = lane_index() / 16;
    const int column = tile * weight_tile_columns + chunk * row_alignment;
    const int rows_left = column < weight.columns ? min(height, weight.rows - first_row) - row : 0;
    const std::byte* from = weight.data + (first_row + row) * weight.row_bytes + column * 2;
#pragma unroll
    for (int at = 0; at < weight_tile_rows; at += 2, from += 2 * weight.row_bytes) {
      copy_weights_async(to + offset_of(at + row, chunk), from, at < rows_left);
    }
  }

  __device__ static void copy_scales(std::byte*, const weight_matrix&, int, int) {}

  struct tiny_widener {
    static constexpr bool needs_input_sums = false;

    __device__ void get(const std::byte* tile, int quarter, quarter_tile& out) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_tiles(out[half],
                   tile + offset_of(lane_index() % 16, 4 * quarter + 2 * half + lane_index() / 16));
      }
    }
  };

  struct sum_scales {
    __device__ sum_scales(const std::byte* /*tile*/, const weight_layout& /*layout*/,
                          int /*quarter*/) {}

    __device__ float apply(int /*row*/, float sum, float /*input_sum*/) const { return sum; }
  };

private:
  __device__ static int offset_of(int row, int chunk) {
    return row * (most_bytes / weight_tile_rows) + 16 * (chunk ^ (row & 7));
  }
};

/// As `with_expert_format`, but for bf16 too.
template <class Use>
void with_any_expert_format(const weight_matrix& weight, Use use) {
  weight.is_quantized() ? with_expert_format(weight, use) : use(bf16_tiles{});
}

}  // namespace troupe::kernels::cuda
