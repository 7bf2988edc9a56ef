// Views of device memory. None owns what it points to.
#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#ifdef __CUDACC__
#define TROUPE_HOST_DEVICE __host__ __device__
#else
#define TROUPE_HOST_DEVICE
#endif
#define TROUPE_INLINE inline __attribute__((always_inline))

namespace troupe::kernels {

/// The upper half of a float. Device code reads it as `__nv_bfloat16`.
struct bf16 {
  std::uint16_t bits;
};

constexpr float to_float(bf16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16U);
}

/// Rounds to the nearest, ties to even. NaN stays NaN.
constexpr bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const auto rounded = is_nan ? 0x7fc00000U : bits + 0x7fffU + ((bits >> 16U) & 1U);
  return {static_cast<std::uint16_t>(rounded >> 16U)};
}

template <class Integer>
constexpr Integer ceil_div(Integer value, std::type_identity_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Rows of a bf16 matrix start at multiples of this many elements (16 bytes).
inline constexpr std::int32_t row_alignment = 8;

/// Row-major, with `stride` elements from one row to the next.
template <class T>
struct matrix {
  T* data = nullptr;
  std::int32_t rows = 0;
  std::int32_t columns = 0;
  std::int64_t stride = 0;

  constexpr T* row(std::int64_t index) const { return data + index * stride; }
  constexpr bool empty() const { return rows == 0; }

  constexpr matrix row_range(std::int32_t first, std::int32_t count) const {
    return {row(first), count, columns, stride};
  }
  constexpr matrix column_range(std::int32_t first, std::int32_t count) const {
    return {data + first, rows, count, stride};
  }

  /// Adds const.
  template <std::same_as<const T> Const>
  constexpr operator matrix<Const>() const {  // NOLINT(google-explicit-constructor)
    return {data, rows, columns, stride};
  }
};

/// A table that the host made for this step, with its copy on the device. The host's side sizes
/// launches; kernels read the device's.
template <class T>
struct mirrored {
  std::span<const T> host;
  const T* device = nullptr;

  std::int32_t size() const { return static_cast<std::int32_t>(host.size()); }
  bool empty() const { return host.empty(); }
  /// For the CPU, where an operation may have changed the table.
  std::span<const T> on_device() const { return {device, host.size()}; }
};

}  // namespace troupe::kernels
