// The weights of a matrix product. Only the kernels and the loader look at their format.
#pragma once

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels {

enum class weight_format : std::uint8_t { bf16, fp8, int4, mxfp4 };

/// Quantised weights are handled in tiles of this size, and padded to whole ones.
inline constexpr std::int32_t weight_tile_rows = 16;
inline constexpr std::int32_t weight_tile_columns = 128;

/// Up to this many tokens, a product keeps its inputs in bf16 whatever the weights allow.
inline constexpr std::int32_t most_tokens_without_fp8 = 64;

/// A quantised weight stands for `value * scale` (FP8, MXFP4) or `(value - zero) * scale` (INT4),
/// rounded to bf16. packed_weights.hpp says where the bits lie. Only experts can be in MXFP4.
struct weight_layout {
  weight_format format = weight_format::bf16;
  /// The block that shares a scale. FP8: 128 x 128, 1 x 128, or 1 x 0 for whole rows. INT4: 1 x 32,
  /// 64 or 128. MXFP4: 1 x 32.
  std::int32_t scale_rows = 1;
  std::int32_t scale_columns = 0;
  bool has_zeros = false;   ///< Otherwise every zero of INT4 is 8.
  bool fp8_inputs = false;  ///< Large products may round their inputs to FP8, and run faster.

  friend bool operator==(const weight_layout&, const weight_layout&) = default;

  /// The scales along one row of a tile.
  constexpr std::int32_t tile_groups() const { return weight_tile_columns / scale_columns; }
};

/// A view of [outputs, inputs] on the device.
struct weight_matrix : weight_layout {
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  const std::byte* data = nullptr;
  std::int64_t row_bytes = 0;
  std::int32_t tile_bytes = 0;  ///< Of the formats with four bits.
  matrix<const float> scales;   ///< Of FP8. The others have theirs among the values.

  weight_matrix() = default;

  template <std::convertible_to<bf16> T>
  weight_matrix(matrix<T> values)  // NOLINT(google-explicit-constructor)
      : rows(values.rows),
        columns(values.columns),
        data(reinterpret_cast<const std::byte*>(values.data)),
        row_bytes(values.stride * std::int64_t{sizeof(bf16)}) {}

  /// Over `bytes(layout, outputs, inputs)` of memory, aligned as the back end allocates it. Throws
  /// for a layout that the kernels do not have.
  weight_matrix(const weight_layout& layout, std::int32_t outputs, std::int32_t inputs,
                const std::byte* memory);
  static std::int64_t bytes(const weight_layout& layout, std::int32_t outputs, std::int32_t inputs);

  constexpr bool empty() const { return rows == 0; }
  constexpr bool is_quantized() const { return format != weight_format::bf16; }
  constexpr std::int32_t tiles_across() const { return ceil_div(columns, weight_tile_columns); }

  /// If quantised, `first` is a multiple of `weight_tile_rows` and of `scale_rows`.
  constexpr weight_matrix row_range(std::int32_t first, std::int32_t count) const {
    weight_matrix part = *this;
    part.rows = count;
    part.data += first * row_bytes;
    part.scales = scales.row_range(first / scale_rows, ceil_div(count, scale_rows));
    return part;
  }

  /// Only for the format bf16.
  TROUPE_HOST_DEVICE matrix<const bf16> as_bf16() const {
    return {reinterpret_cast<const bf16*>(data), rows, columns,
            row_bytes / std::int64_t{sizeof(bf16)}};
  }
};

}  // namespace troupe::kernels
