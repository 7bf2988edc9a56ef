// Brings a tile of quantised weights (16 x 128) into shared memory, and from there into registers
// as bf16, ready to be the left operand of `mma` or `wgmma`. One warp does each.
//
// A format has `most_bytes` and `scale_bytes`, the room that a tile and its separate scales take in
// shared memory; `copy_values` and `copy_scales`; and two ways to read a tile, whose `get` is
// called for its four quarters in order:
//
// - A `widener` gives the weights, times 2^`widened_exponent`.
// - A `tiny_widener` only moves their bits to their places in a bf16, which takes about half the
//   instructions. Its values are the unscaled ones times 2^`tiny_exponent`, and often subnormal,
//   which tensor cores take as they are. `sum_scales` then mend a quarter's sums.
#pragma once

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/packed_weights.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::kernels::cuda {

/// 16 rows by 32 columns, as two operands.
using quarter_tile = std::uint32_t[2][4];
inline constexpr int tile_quarters = 4;

__device__ inline int lane_index() {
  return static_cast<int>(threadIdx.x % warp_size);
}

__device__ inline __nv_bfloat162 as_pair(std::uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ inline std::uint32_t bits_of(__nv_bfloat162 pair) {
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((127 + exponent) << 23);
}

/// Starts a copy of one float into shared memory.
__device__ inline void copy_float_async(void* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

__device__ inline std::uint32_t word_of(const uint4& chunk, int index) {
  return index < 2 ? (index == 0 ? chunk.x : chunk.y) : (index == 2 ? chunk.z : chunk.w);
}

/// In shared memory the values are 16 rows of a panel (hopper/panel.cuh), and each row has a scale.
struct fp8_format {
  static constexpr auto name = weight_format::fp8;
  static constexpr int most_bytes = weight_tile_rows * weight_tile_columns;
  static constexpr int scale_bytes = weight_tile_rows * sizeof(float);
  static constexpr int widened_exponent = 0;

  static constexpr int bytes(const weight_matrix& /*weight*/) { return most_bytes; }

  __device__ static void copy_values(std::byte* to, const weight_matrix& weight, int first_row,
                                     int tile) {
    const int chunk = lane_index() % 8;
    const std::byte* from = weight.data + (first_row + lane_index() / 8) * weight.row_bytes +
                            (tile * weight_tile_columns + 16 * chunk);
#pragma unroll
    for (int pass = 0; pass < 4; ++pass, from += 4 * weight.row_bytes) {
      copy_weights_async(to + offset_of(4 * pass + lane_index() / 8, chunk), from);
    }
  }

  /// Each half of a warp may do this for a tile of its own.
  __device__ static void copy_scales(std::byte* to, const weight_matrix& weight, int first_row,
                                     int tile) {
    const int row = lane_index() % weight_tile_rows;
    copy_float_async(to + row * sizeof(float),
                     fp8_scale(weight, first_row + row, tile * weight_tile_columns));
  }

  /// The scales of this lane's two rows.
  __device__ static float2 row_scales(const std::byte* scales) {
    const auto* of_row = reinterpret_cast<const float*>(scales) + lane_index() / 4;
    return {of_row[0], of_row[8]};
  }

  static constexpr int tiny_exponent = -120;

  struct tiny_widener {
    static constexpr bool needs_input_sums = false;

    __device__ void get(const std::byte* tile, int quarter, quarter_tile& out) const {
      get_tiny(tile, quarter, out);
    }
  };

  /// The scales follow the tile's values.
  class sum_scales {
  public:
    __device__ sum_scales(const std::byte* tile, const weight_layout& /*layout*/, int /*quarter*/)
        : scales_(row_scales(tile + most_bytes)) {}

    /// `row` is 0 or 1, for this lane's upper or lower one.
    __device__ float apply(int row, float sum, float /*input_sum*/) const {
      return (row == 0 ? scales_.x : scales_.y) * sum;
    }

  private:
    float2 scales_;
  };

  /// A scale is split into two bf16, so that its product is rounded only once.
  class widener {
  public:
    __device__ widener(const std::byte* values, float2 scales) : values_(values) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale = (row == 0 ? scales.x : scales.y) * power_of_two(-tiny_exponent);
        leading_[row] = __float2bfloat162_rn(scale);
        rest_[row] = __float2bfloat162_rn(scale - __low2float(leading_[row]));
      }
    }

    __device__ widener(const std::byte* values, const std::byte* scales,
                       const weight_layout& /*layout*/)
        : widener(values, row_scales(scales)) {}

    __device__ void get(int quarter, quarter_tile& out) const {
      get_tiny(values_, quarter, out);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const auto pair = as_pair(out[at / 4][at % 4]);
        out[at / 4][at % 4] =
            bits_of(__hfma2(pair, leading_[at % 2], __hmul2(pair, rest_[at % 2])));
      }
    }

  private:
    const std::byte* values_;
    __nv_bfloat162 leading_[2];
    __nv_bfloat162 rest_[2];
  };

private:
  __device__ static int offset_of(int row, int chunk) {
    return row * weight_tile_columns + 16 * (chunk ^ (row & 7));
  }

  __device__ static void get_tiny(const std::byte* values, int quarter, quarter_tile& out) {
    std::uint32_t words[4];
    load_tiles(words, values + offset_of(lane_index() % 16, 2 * quarter + lane_index() / 16));
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      std::uint32_t spread;  // Two bytes, each below eight copies of its sign.
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(spread)
          : "r"(words[at / 4 * 2 + at % 2]), "r"(at / 2 % 2 == 0 ? 0x9180 : 0xb3a2));
      out[at / 4][at % 4] = spread << 4U & 0x87f087f0U;
    }
  }
};

/// In shared memory a tile is as it is in global memory, with its scales and zeros.
struct int4_format {
  static constexpr auto name = weight_format::int4;
  static constexpr int most_bytes = int4_tile({name, 1, 32, true}).bytes;
  static constexpr int scale_bytes = 0;
  static constexpr int widened_exponent = 0;

  static constexpr int bytes(const weight_matrix& weight) { return weight.tile_bytes; }

  __device__ static void copy_values(std::byte* to, const weight_matrix& weight, int first_row,
                                     int tile) {
    const std::byte* const from =
        weight.data + first_row * weight.row_bytes + tile * weight.tile_bytes;
#pragma unroll
    for (int pass = 0; pass < 3; ++pass) {
      if (const int own = 16 * (pass * warp_size + lane_index());
          pass < 2 || own < weight.tile_bytes) {
        copy_weights_async(to + own, from + own);
      }
    }
  }

  __device__ static void copy_scales(std::byte*, const weight_matrix&, int, int) {}

  static constexpr int tiny_exponent = -133;

  /// The lowest eight bits of a bf16 count in even steps, so a nibble needs no shift to either half
  /// of them. The lower row's values stay in the upper half, and are 16 times as large.
  class tiny_widener {
  public:
    static constexpr bool needs_input_sums = true;
    /// The tiny value 1, as the left operand that gives those sums.
    static constexpr std::uint32_t one = 0x00010001;

    __device__ void get(const std::byte* tile, int quarter, quarter_tile& out) {
      read_words(words_, tile, quarter);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        out[at / 4][at % 4] = tiny_pair(words_, quarter, at);
      }
    }

  private:
    uint4 words_;
  };

  class sum_scales {
  public:
    __device__ sum_scales(const std::byte* tile, const weight_layout& layout, int quarter)
        : scales_(unpack(bits_of(scale_pair(tile, layout, quarter)))),
          zeros_(unpack(bits_of(biased_zero_pair(tile, layout, quarter)))) {}

    __device__ float apply(int row, float sum, float input_sum) const {
      return row == 0 ? scales_.x * (sum - (zeros_.x - bias) * input_sum)
                      : scales_.y * (sum / 16 - (zeros_.y - bias) * input_sum);
    }

  private:
    float2 scales_;
    float2 zeros_;
  };

  /// Zeros get the same bias as the values, so the difference is exact.
  class widener {
  public:
    __device__ widener(const std::byte* tile, const std::byte* /*scales*/,
                       const weight_layout& layout)
        : tile_(tile), layout_(layout) {}

    __device__ void get(int quarter, quarter_tile& out) {
      read_words(words_, tile_, quarter);
      const auto scale = scale_pair(tile_, layout_, quarter);
      const auto zero = biased_zero_pair(tile_, layout_, quarter);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const auto pair = biased_pair(word_of(words_, quarter % 2 * 2 + at / 4), at % 4);
        out[at / 4][at % 4] =
            bits_of(__hmul2(__hsub2(pair, of_row(zero, at % 2)), of_row(scale, at % 2)));
      }
    }

  private:
    const std::byte* tile_;
    const weight_layout& layout_;
    uint4 words_;
  };

protected:
  /// A nibble fits the lowest bits of this number's bf16, 0x4300.
  static constexpr float bias = 128;

  /// From a quarter to its group.
  __device__ static int group_shift(const weight_layout& layout) {
    return layout.scale_columns >> 6;
  }

  /// Among the tile's pairs of scales or zeros, that of this lane's two rows in `quarter`.
  __device__ static int scale_entry(const weight_layout& layout, int quarter) {
    return (quarter >> group_shift(layout)) * 8 + lane_index() / 4;
  }

  /// One of the two values in `both`, twice.
  __device__ static __nv_bfloat162 of_row(__nv_bfloat162 both, int row) {
    return row == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
  }

  /// Pair `at` of the eight in a quarter.
  __device__ static std::uint32_t tiny_pair(const uint4& words, int quarter, int at) {
    const auto word = word_of(words, quarter % 2 * 2 + at / 4) >> (at / 2 % 2 * 8);
    return word & (at % 2 == 0 ? 0x000f000fU : 0x00f000f0U);
  }

  /// One read serves two quarters.
  __device__ static void read_words(uint4& words, const std::byte* tile, int quarter) {
    if (quarter % 2 == 0) {
      words = reinterpret_cast<const uint4*>(tile)[quarter / 2 * warp_size + lane_index()];
    }
  }

  __device__ static __nv_bfloat162 scale_pair(const std::byte* tile, const weight_layout& layout,
                                              int quarter) {
    const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(tile + int4_tile::scales_offset);
    return pairs[scale_entry(layout, quarter)];
  }

  /// Without zeros, other bytes of the tile are read and dropped. That costs less than a branch.
  __device__ static __nv_bfloat162 biased_zero_pair(const std::byte* tile,
                                                    const weight_layout& layout, int quarter) {
    constexpr int most_scale_bytes = tile_quarters * weight_tile_rows * sizeof(bf16);
    const int offset = int4_tile::scales_offset + (most_scale_bytes >> group_shift(layout));
    const auto* pairs =
        reinterpret_cast<const std::uint16_t*>(tile + (layout.has_zeros ? offset : 0));
    return as_pair(__byte_perm(pairs[scale_entry(layout, quarter)], 0x4308,
                               layout.has_zeros ? 0x5150 : 0x5454));
  }

  __device__ static __nv_bfloat162 biased_pair(std::uint32_t word, int index) {
    std::uint32_t biased;  // (a & b) | c, for which the compiler would take two instructions.
    asm("lop3.b32 %0, %1, 0x000f000f, 0x43004300, 0xea;" : "=r"(biased) : "r"(word >> (4 * index)));
    return as_pair(biased);
  }
};

/// Where every zero is 8, one multiply-add turns two tiny values into weights: the term for the
/// zero is the scale times a power of two, and so exact. That saves two instructions in five.
struct symmetric_int4_format : int4_format {
  /// The weights come times this power of two, or the tiny values' factor would overflow.
  static constexpr int widened_exponent = -32;

  static constexpr bool fits(const weight_layout& layout) {
    return layout.format == name && !layout.has_zeros;
  }

  class widener {
  public:
    __device__ widener(const std::byte* tile, const std::byte* /*scales*/,
                       const weight_layout& layout)
        : tile_(tile), layout_(layout) {}

    __device__ void get(int quarter, quarter_tile& out) {
      read_words(words_, tile_, quarter);
      const auto scales = scale_pair(tile_, layout_, quarter);
      const float unit = power_of_two(widened_exponent - tiny_exponent);
      const auto factors = __hmul2(scales, __floats2bfloat162_rn(unit, unit / 16));
      const auto offsets =
          __hmul2(scales, __float2bfloat162_rn(-8 * power_of_two(widened_exponent)));
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        out[at / 4][at % 4] = bits_of(__hfma2(as_pair(tiny_pair(words_, quarter, at)),
                                              of_row(factors, at % 2), of_row(offsets, at % 2)));
      }
    }

  private:
    const std::byte* tile_;
    const weight_layout& layout_;
    uint4 words_;
  };
};

/// Tiles are copied as INT4's are. Widening is exact, since a scale is a power of two.
struct mxfp4_format : int4_format {
  static constexpr auto name = weight_format::mxfp4;
  static constexpr int most_bytes = int4_tile({name, 1, mxfp4::group}).bytes;
  static constexpr int widened_exponent = mxfp4::widened_exponent;
  /// Of tiny values once `sum_scales` have been applied.
  static constexpr int tiny_exponent = widened_exponent;

  class tiny_widener {
  public:
    static constexpr bool needs_input_sums = false;

    __device__ void get(const std::byte* tile, int quarter, quarter_tile& out) {
      get_tiny(words_, tile, quarter, out);
    }

  private:
    uint4 words_;
  };

  class sum_scales {
  public:
    __device__ sum_scales(const std::byte* tile, const weight_layout& /*layout*/, int quarter)
        : factors_(unpack(factor_pair(tile, quarter))) {}

    __device__ float apply(int row, float sum, float /*input_sum*/) const {
      return (row == 0 ? factors_.x : factors_.y) * sum;
    }

  private:
    float2 factors_;
  };

  class widener {
  public:
    __device__ widener(const std::byte* tile, const std::byte* /*scales*/,
                       const weight_layout& /*layout*/)
        : tile_(tile) {}

    __device__ void get(int quarter, quarter_tile& out) {
      get_tiny(words_, tile_, quarter, out);
      const auto factors = as_pair(factor_pair(tile_, quarter));
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        auto& pair = out[at / 4][at % 4];
        pair = bits_of(__hmul2(as_pair(pair), of_row(factors, at % 2)));
      }
    }

  private:
    const std::byte* tile_;
    uint4 words_;
  };

private:
  __device__ static void get_tiny(uint4& words, const std::byte* tile, int quarter,
                                  quarter_tile& out) {
    read_words(words, tile, quarter);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      out[at / 4][at % 4] = mxfp4::tiny_pair(word_of(words, quarter % 2 * 2 + at / 4), at % 4);
    }
  }

  /// The scales of this lane's two rows, as the exponents of two bf16.
  __device__ static std::uint32_t factor_pair(const std::byte* tile, int quarter) {
    const auto* pairs = reinterpret_cast<const std::uint16_t*>(tile + int4_tile::scales_offset);
    return __byte_perm(pairs[8 * quarter + lane_index() / 4], 0, 0x4140) << 7U;
  }
};

/// Calls `use` with an object of the format's type.
template <class Use>
void with_format(const weight_layout& layout, Use use) {
  TROUPE_ENSURE(layout.format != weight_format::mxfp4);
  layout.format == weight_format::fp8 ? use(fp8_format{}) : use(int4_format{});
}

/// The same, for the kernels that experts use.
template <class Use>
void with_expert_format(const weight_layout& layout, Use use) {
  layout.format == weight_format::mxfp4 ? use(mxfp4_format{}) : with_format(layout, use);
}

}  // namespace troupe::kernels::cuda
