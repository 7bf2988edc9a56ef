// Where the bits of quantised weights lie, on every device.
//
// The order is that of the tensor cores' left operand, so that a GPU widens weights in registers
// without moving them between lanes. Of 16 x 16 weights, lane `4 * g + t` holds four pairs:
//
//              columns 2t, 2t + 1    columns 2t + 8, 2t + 9
//   row g            pair 0                 pair 2
//   row g + 8        pair 1                 pair 3
//
// FP8 is row-major, so that cuBLASLt can read it, but within each 16 columns a lane's four are
// adjacent. A product does not notice if its FP8 inputs are in the same order.
//
// INT4 is a row-major sequence of tiles. Columns beyond the matrix's stand for zero in both.
#pragma once

#include "troupe/kernels/weight_matrix.hpp"

namespace troupe::kernels {

inline constexpr float fp8_max = 448;

/// The column whose FP8 value is byte `place` of a row.
constexpr std::int32_t fp8_column_at(std::int32_t place) {
  return (place & ~15) + place % 16 / 4 * 2 + place % 4 / 2 * 8 + place % 2;
}

/// The bytes of a tile of INT4:
///
///   values   word [2][32 lanes][4]   Word [h][l][j] is lane l's share of columns 64h + 16j onward.
///                                    Nibbles p and p + 4 are pair p.
///   scales   bf16 [groups][8][2]     Entry [group][g] has rows g and g + 8.
///   zeros    byte [groups][8][2]     Likewise, if there are any.
struct int4_tile {
  static constexpr std::int32_t words = weight_tile_rows * weight_tile_columns / 8;
  static constexpr std::int32_t scales_offset = 4 * words;

  std::int32_t zeros_offset;
  std::int32_t bytes;

  constexpr explicit int4_tile(const weight_layout& layout)
      : zeros_offset(scales_offset + layout.tile_groups() * weight_tile_rows * 2),
        bytes(zeros_offset + (layout.has_zeros ? layout.tile_groups() * weight_tile_rows : 0)) {}

  /// The tile that holds a weight.
  constexpr const std::byte* find(const weight_matrix& weight, std::int32_t row,
                                  std::int32_t column) const {
    return weight.data + (row - row % weight_tile_rows) * weight.row_bytes +
           std::int64_t{column / weight_tile_columns} * bytes;
  }

  /// Among the scales or zeros of that tile.
  static constexpr std::int32_t group_index(const weight_layout& layout, std::int32_t row,
                                            std::int32_t column) {
    const auto group = column % weight_tile_columns / layout.scale_columns;
    return group * weight_tile_rows + row % 8 * 2 + row / 8 % 2;
  }

  static constexpr std::int32_t row_of(std::int32_t word, std::int32_t nibble) {
    return word / 16 % 8 + nibble % 2 * 8;
  }
  static constexpr std::int32_t column_of(std::int32_t word, std::int32_t nibble) {
    return word / 128 * 64 + word % 4 * 16 + word / 4 % 4 * 2 + nibble / 2 % 2 * 8 + nibble / 4;
  }
};

constexpr const float* fp8_scale(const weight_matrix& weight, std::int32_t row,
                                 std::int32_t column) {
  return weight.scales.row(weight.scale_rows == 1 ? row : row / 128) +
         (weight.scale_columns == 0 ? 0 : column / 128);
}

}  // namespace troupe::kernels
