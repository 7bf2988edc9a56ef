// The weights of a matrix product. Only the kernels and the loader look at their format.
#pragma once

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels {

enum class weight_format : std::uint8_t { bf16 };

/// A view of [outputs, inputs] on the device.
struct weight_matrix {
  weight_format format = weight_format::bf16;
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  const std::byte* data = nullptr;
  std::int64_t row_bytes = 0;

  weight_matrix() = default;

  template <std::convertible_to<bf16> T>
  weight_matrix(matrix<T> values)  // NOLINT(google-explicit-constructor)
      : rows(values.rows),
        columns(values.columns),
        data(reinterpret_cast<const std::byte*>(values.data)),
        row_bytes(values.stride * std::int64_t{sizeof(bf16)}) {}

  constexpr bool empty() const { return rows == 0; }

  constexpr weight_matrix row_range(std::int32_t first, std::int32_t count) const {
    weight_matrix part = *this;
    part.rows = count;
    part.data += first * row_bytes;
    return part;
  }

  /// Only for the format bf16.
  TROUPE_HOST_DEVICE matrix<const bf16> as_bf16() const {
    return {reinterpret_cast<const bf16*>(data), rows, columns,
            row_bytes / std::int64_t{sizeof(bf16)}};
  }
};

}  // namespace troupe::kernels
