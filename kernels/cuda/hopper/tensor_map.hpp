// Describes a tensor in device memory to the tensor memory accelerator (TMA).
#pragma once

#include <initializer_list>

#include <cuda.h>

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels::cuda::hopper {

struct tensor_axis {
  std::int64_t size = 0;
  std::int64_t stride = 0;  ///< In elements; a multiple of `row_alignment`.
  std::int32_t box = 1;     ///< How much of the axis one copy moves, at most 256.
};

/// What a miss brings into the L2 cache. Rows that leave it first should not ask for more than they
/// need at once.
enum class fetch_size : std::uint8_t { line, two_lines };

/// A map of rows of `columns` elements, along up to four more axes, innermost first. A copy moves
/// 64 columns of a box of rows to or from a panel (panel.cuh). Outside the tensor, loads give zeros
/// and stores do nothing. Pass the map to a kernel as a `const __grid_constant__` parameter.
CUtensorMap make_tensor_map(const bf16* data, std::int64_t columns,
                            std::initializer_list<tensor_axis> axes,
                            fetch_size fetched = fetch_size::two_lines);

/// The same, but a copy moves `box_columns` of each row, and leaves them side by side as they are.
/// Its first coordinate counts in units of `plain_element_bytes`, at most 256 of which fit a box.
CUtensorMap make_plain_map(const bf16* data, std::int64_t columns, std::int32_t box_columns,
                           std::initializer_list<tensor_axis> axes);
inline constexpr std::int32_t plain_element_bytes = 8;

inline CUtensorMap make_tensor_map(matrix<const bf16> source, std::int32_t box_rows) {
  return make_tensor_map(source.data, source.columns, {{source.rows, source.stride, box_rows}});
}

}  // namespace troupe::kernels::cuda::hopper
