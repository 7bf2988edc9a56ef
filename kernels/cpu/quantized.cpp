// Quantised weights stay narrow in memory. A product widens a few rows at a time into the cache,
// and multiplies them as bf16.
#include "troupe/kernels/cpu/quantized.hpp"

#include <vector>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/simd.hpp"
#include "troupe/kernels/packer.hpp"

namespace troupe::kernels::cpu {
namespace {

using integers = std::int32_t __attribute__((vector_size(sizeof(words))));

TROUPE_INLINE floats to_floats(words values) {
  return __builtin_convertvector(reinterpret_cast<integers>(values), floats);
}

/// Stores 16 columns, given the even and the odd ones. A NaN must have zeros in its lower half.
TROUPE_INLINE void store_pairs(bf16* to, floats evens, floats odds) {
  const auto round = [](words bits) { return bits + 0x7fffU + ((bits >> 16U) & 1U); };
  const words pairs = round(reinterpret_cast<words>(evens)) >> 16U |
                      (round(reinterpret_cast<words>(odds)) & 0xffff0000U);
  std::memcpy(to, &pairs, sizeof pairs);
}

/// Of the lowest byte of each word.
TROUPE_INLINE floats from_fp8(words codes) {
  const words size = codes & 0x7fU;
  const auto normal = reinterpret_cast<floats>((size << 20U) + (120U << 23U));
  const floats value = reinterpret_cast<integers>(size) < 8 ? to_floats(size) * 0x1p-9F : normal;
  return reinterpret_cast<floats>(reinterpret_cast<words>(value) | (codes & 0x80U) << 24U);
}

TROUPE_VECTORIZED void widen_fp8_row(bf16* to, const weight_matrix& weight, std::int32_t row) {
  const std::byte* const from = weight.data + row * weight.row_bytes;
  for (std::int32_t first = 0; first < weight.row_bytes; first += weight_tile_columns) {
    const float stored_scale = *fp8_scale(weight, row, first);
    const float scale = std::isnan(stored_scale) ? NAN : stored_scale;
    for (std::int32_t at = first; at < first + weight_tile_columns; at += 16) {
      half_words stored;
      std::memcpy(&stored, from + at, sizeof stored);
      const auto pairs = __builtin_convertvector(
          __builtin_shufflevector(stored, stored, 0, 2, 4, 6, 1, 3, 5, 7), words);
      store_pairs(to + at, from_fp8(pairs) * scale, from_fp8(pairs >> 8U) * scale);
    }
  }
}

/// The words of a tile's four lanes that hold 16 columns of a row, twice.
TROUPE_INLINE words lane_words(const std::byte* tile, std::int64_t row, std::int64_t column) {
  const auto* word = reinterpret_cast<const std::uint32_t*>(tile) + column / 64 * 128 +
                     row % 8 * 16 + column / 16 % 4;
  return words{word[0], word[4], word[8], word[12], word[0], word[4], word[8], word[12]};
}

TROUPE_VECTORIZED void widen_int4_row(bf16* to, const weight_matrix& weight, std::int32_t row) {
  const int4_tile tile(weight);
  const words shifts = words{0, 0, 0, 0, 8, 8, 8, 8} + static_cast<std::uint32_t>(row / 8 % 2 * 4);
  const auto group_shift = std::countr_zero(static_cast<std::uint32_t>(weight.scale_columns));
  const auto first_group = int4_tile::group_index(weight, row, 0);
  const std::byte* start = tile.find(weight, row, 0);
  for (std::int32_t index = 0; index < weight.tiles_across(); ++index, start += tile.bytes) {
    const auto* scales = reinterpret_cast<const bf16*>(start + int4_tile::scales_offset);
    const auto* zeros = reinterpret_cast<const std::uint8_t*>(start + tile.zeros_offset);
#pragma GCC unroll 8
    for (std::int32_t at = 0; at < weight_tile_columns; at += 16, to += 16) {
      const auto group = first_group + (at >> group_shift) * weight_tile_rows;
      const float scale = to_float(scales[group]);
      const float zero = weight.has_zeros ? static_cast<float>(zeros[group]) : 8;
      const words pairs = lane_words(start, row, at) >> shifts;
      store_pairs(to, (to_floats(pairs & 15U) - zero) * scale,
                  (to_floats(pairs >> 16U & 15U) - zero) * scale);
    }
  }
}

/// Of the tiny bf16 in the lower half of each word. Arithmetic on it would be slow: it may be
/// subnormal.
TROUPE_INLINE floats from_mxfp4(words tiny) {
  const words size = tiny >> 6U & 7U;
  const auto normal = reinterpret_cast<floats>((size << 22U) + (126U << 23U));
  const floats value = reinterpret_cast<integers>(size) < 2 ? to_floats(size) * 0.5F : normal;
  return reinterpret_cast<floats>(reinterpret_cast<words>(value) | (tiny & 0x8000U) << 16U);
}

TROUPE_VECTORIZED void widen_mxfp4_row(bf16* to, const weight_matrix& weight, std::int32_t row) {
  const int4_tile tile(weight);
  const auto first_pair = row / 8 % 2;
  const std::byte* start = tile.find(weight, row, 0);
  for (std::int32_t index = 0; index < weight.tiles_across(); ++index, start += tile.bytes) {
    const auto* scales = reinterpret_cast<const std::uint8_t*>(start + int4_tile::scales_offset) +
                         int4_tile::group_index(weight, row, 0);
#pragma GCC unroll 8
    for (std::int32_t at = 0; at < weight_tile_columns; at += 16, to += 16) {
      const std::int32_t stored = scales[std::int64_t{at / mxfp4::group} * weight_tile_rows];
      const float scale =
          stored == 255 ? NAN : std::bit_cast<float>((stored - mxfp4::scale_bias + 127) << 23);
      const words both = lane_words(start, row, at);
      const words pairs = __builtin_shufflevector(mxfp4::tiny_pair(both, first_pair),
                                                  mxfp4::tiny_pair(both, first_pair + 2), 0, 1, 2,
                                                  3, 12, 13, 14, 15);
      store_pairs(to, from_mxfp4(pairs) * scale, from_mxfp4(pairs >> 16U) * scale);
    }
  }
}

/// The result is valid until this thread's next call.
matrix<const bf16> widen_rows(const weight_matrix& weight, std::int32_t first, std::int32_t rows) {
  thread_local std::vector<bf16> storage;
  const std::int64_t stride = std::int64_t{weight.tiles_across()} * weight_tile_columns;
  storage.resize(std::max<std::size_t>(storage.size(), rows * stride));
  const auto widen_row = weight.format == weight_format::fp8    ? widen_fp8_row
                         : weight.format == weight_format::int4 ? widen_int4_row
                                                                : widen_mxfp4_row;
  for (std::int32_t row = 0; row < rows; ++row) {
    widen_row(&storage[row * stride], weight, first + row);
  }
  return {storage.data(), rows, weight.columns, stride};
}

template <class Out>
void multiply(matrix<Out> out, matrix<const bf16> in, const weight_matrix& weight,
              std::int32_t first_row) {
  if (!weight.is_quantized()) {
    matmul(out, in, weight.as_bf16().row_range(first_row, out.columns));
    return;
  }
  // `matmul` prepares many tokens anew in each call, which takes more rows to repay.
  const auto piece =
      in.rows < weight_tile_rows ? matmul_column_unit(in.rows) : 4 * matmul_block_columns;
  for (std::int32_t first = 0; first < out.columns; first += piece) {
    const auto rows = std::min(piece, out.columns - first);
    matmul(out.column_range(first, rows), in, widen_rows(weight, first_row + first, rows));
  }
}

struct lone_thread {
  static std::int32_t size() { return 1; }
  static std::int32_t member() { return 0; }
  static float max(float value) { return value; }
};

template <class Source>
void run_packer(thread_pool& threads, const packer<Source>& work) {
  const auto for_each = [&](std::int64_t count, std::int64_t share, const auto& body) {
    threads.for_each(static_cast<std::int32_t>(ceil_div(count, share)), [&](std::int32_t index) {
      for (auto at = index * share; at < std::min(count, (index + 1) * share); ++at) {
        body(at);
      }
    });
  };
  for_each(work.blocks(), 64, [&](std::int64_t at) { work.write_scale(at, lone_thread{}); });
  for_each(work.words(), 4096, [&](std::int64_t at) { work.write_word(at); });
}

}  // namespace

void matmul_rows(matrix<float> out, matrix<const bf16> in, const weight_matrix& weight,
                 std::int32_t first_row) {
  multiply(out, in, weight, first_row);
}

void matmul_rows(matrix<bf16> out, matrix<const bf16> in, const weight_matrix& weight,
                 std::int32_t first_row) {
  multiply(out, in, weight, first_row);
}

void cpu_backend::pack(const pack_op& op) {
  validate(op);
  run_packer(threads_, packer(op.to, op.first_row, op.rows, stored_source(op)));
}

void cpu_backend::quantize(const quantize_op& op) {
  validate(op);
  run_packer(threads_, packer(op.to, op.first_row, op.from.rows, rounding_source(op)));
}

void cpu_backend::widen(const widen_op& op) {
  threads_.for_each(op.out.rows, [&](std::int32_t row) {
    std::copy_n(widen_rows(op.from, row, 1).data, op.out.columns, op.out.row(row));
  });
}

}  // namespace troupe::kernels::cpu
