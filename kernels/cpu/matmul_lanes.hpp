// What the kernels behind matmul.hpp share. Their tiles follow the registers of the instruction
// set, so they have vector types of their own instead of simd.hpp's fixed width.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels::cpu {

/// A product with either type of output: exactly one of the two has data.
struct product {
  matrix<float> wide_out;
  matrix<bf16> narrow_out;
  matrix<const bf16> in;
  matrix<const bf16> weight;

  TROUPE_INLINE void write(std::int32_t row, std::int32_t column, const float* sums,
                           std::int32_t count) const {
    if (wide_out.data != nullptr) {
      std::copy_n(sums, count, wide_out.row(row) + column);
      return;
    }
    bf16* const out = narrow_out.row(row) + column;
    for (std::int32_t at = 0; at < count; ++at) {
      out[at] = to_bf16(sums[at]);
    }
  }

  /// Beyond the end, the last row again: its sums are not written.
  TROUPE_INLINE const bf16* weight_row(std::int32_t index) const {
    return weight.row(std::min(index, weight.rows - 1));
  }
};

inline constexpr std::int32_t cache_line_bytes = 64;

/// This thread's memory for a product's prepared inputs. It starts a cache line, and is valid until
/// the next call.
inline std::uint32_t* input_words(std::int64_t count) {
  struct alignas(cache_line_bytes) line {
    std::uint32_t words[cache_line_bytes / sizeof(std::uint32_t)];
  };
  thread_local std::vector<line> lines;
  lines.resize(std::max(lines.size(), count * sizeof(std::uint32_t) / sizeof(line) + 1));
  return reinterpret_cast<std::uint32_t*>(lines.data());
}

template <std::int32_t Width>
struct registers;

template <>
struct registers<4> {
  using vector = float __attribute__((vector_size(16)));
  using pairs = std::uint32_t __attribute__((vector_size(16)));
};

template <>
struct registers<8> {
  using vector = float __attribute__((vector_size(32)));
  using pairs = std::uint32_t __attribute__((vector_size(32)));
};

template <>
struct registers<16> {
  using vector = float __attribute__((vector_size(64)));
  using pairs = std::uint32_t __attribute__((vector_size(64)));
};

/// A register of `Width` floats, or of as many pairs of bf16.
template <std::int32_t Width>
struct lanes {
  using vector = typename registers<Width>::vector;
  using pairs = typename registers<Width>::pairs;

  static constexpr std::int32_t width = Width;
  static constexpr std::int32_t step = 2 * Width;  ///< The bf16 values in `pairs`.

  /// Reads `count` values, and makes the rest zero.
  static TROUPE_INLINE pairs load_pairs(const bf16* from, std::int32_t count) {
    pairs values{};
    std::memcpy(&values, from, count * sizeof(bf16));
    return values;
  }

  /// Reads no more than a register's worth of the `left` values.
  static TROUPE_INLINE pairs load_up_to(const bf16* from, std::int32_t left) {
    return left >= step ? load_pairs(from, step) : load_pairs(from, left);
  }

  static TROUPE_INLINE vector evens(pairs values) {
    return reinterpret_cast<vector>(values << 16U);
  }

  static TROUPE_INLINE vector odds(pairs values) {
    return reinterpret_cast<vector>(values & 0xffff0000U);
  }

  /// Interleaves the lanes from `First` on of two vectors.
  template <std::size_t First>
  static TROUPE_INLINE pairs zip(pairs left, pairs right) {
    return zip<First>(left, right, std::make_index_sequence<Width>());
  }

  /// log2(Width) perfect shuffles of the rows make a transposition.
  static TROUPE_INLINE void transpose(pairs (&square)[Width]) {
    constexpr auto rounds = std::countr_zero(unsigned{Width});
#pragma GCC unroll 4
    for (std::int32_t round = 0; round < rounds; ++round) {
      pairs old[Width];
#pragma GCC unroll 16
      for (std::int32_t row = 0; row < Width; ++row) {
        old[row] = square[row];
      }
#pragma GCC unroll 8
      for (std::size_t row = 0; row < Width / 2; ++row) {
        square[2 * row] = zip<0>(old[row], old[row + Width / 2]);
        square[2 * row + 1] = zip<Width / 2>(old[row], old[row + Width / 2]);
      }
    }
  }

private:
  template <std::size_t First, std::size_t... Lane>
  static TROUPE_INLINE pairs zip(pairs left, pairs right, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(left, right, (First + Lane / 2 + Lane % 2 * Width)...);
  }
};

/// Arithmetic for a processor that multiplies floats: a register of pairs makes two operands.
template <std::int32_t Width>
struct widening : lanes<Width> {
  using typename lanes<Width>::vector;
  using typename lanes<Width>::pairs;

  static constexpr std::int32_t parts = 2;

  static TROUPE_INLINE pairs operand(pairs values, std::int32_t part) {
    return reinterpret_cast<pairs>(part == 0 ? widening::evens(values) : widening::odds(values));
  }

  static TROUPE_INLINE void add_product(vector& sums, const pairs& left, const pairs& right) {
    sums += reinterpret_cast<vector>(left) * reinterpret_cast<vector>(right);
  }

  /// With the same word in every lane.
  static TROUPE_INLINE void add_product(vector& sums, const pairs& left, std::uint32_t right) {
    sums += reinterpret_cast<vector>(left) * std::bit_cast<float>(right);
  }
};

#ifdef __x86_64__
/// Arithmetic for a processor that multiplies pairs of bf16 and adds both products to a float. It
/// takes subnormal numbers for zero.
struct paired : lanes<16> {
  static constexpr std::int32_t parts = 1;

  static TROUPE_INLINE pairs operand(pairs values, std::int32_t /*part*/) { return values; }

  /// The callers are compiled for every processor, so only a `flatten` above them inlines these.
  __attribute__((target("avx512f,avx512bf16"))) static void add_product(vector& sums,
                                                                        const pairs& left,
                                                                        const pairs& right) {
    sums =
        _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(left), reinterpret_cast<__m512bh>(right));
  }

  __attribute__((target("avx512f,avx512bf16"))) static void add_product(vector& sums,
                                                                        const pairs& left,
                                                                        std::uint32_t right) {
    add_product(sums, left, reinterpret_cast<pairs>(_mm512_set1_epi32(static_cast<int>(right))));
  }
};
#endif

}  // namespace troupe::kernels::cpu
