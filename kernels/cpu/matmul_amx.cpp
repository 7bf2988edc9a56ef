// The unit takes its left operand row by row, and its right one transposed in pairs. The weights go
// on the left, as they lie in memory, so it is the inputs and the sums that are transposed. Any
// number of rows up to 16 costs the same.
//
//   tiles 0, 1   sums of the first 16 weight rows, for the first and the second 16 input rows
//   tiles 2, 3   the same of the second 16 weight rows
//   tiles 4, 5   weights
//   tiles 6, 7   inputs
#include "troupe/kernels/cpu/matmul_amx.hpp"

#ifdef __x86_64__

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "troupe/kernels/cpu/matmul.hpp"

#define TROUPE_AMX __attribute__((target("avx512f,avx512bw,avx512vl,amx-tile,amx-bf16")))

namespace troupe::kernels::cpu {
namespace {

using wide = lanes<16>;
constexpr std::int32_t side = wide::width;
constexpr std::int32_t step = wide::step;
constexpr std::int32_t row_bytes = sizeof(wide::pairs);
constexpr std::int32_t block_columns = 2 * side;

struct alignas(row_bytes) tile {
  wide::pairs rows[side];
};

/// The operand of `ldtilecfg`: eight tiles of the full size.
struct alignas(64) tile_shapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr tile_shapes full_tiles;

/// GCC's tile instructions do not declare the memory that they use.
TROUPE_INLINE void keep_in_order(const void* memory) {
  asm volatile("" : : "r"(memory) : "memory");
}

/// As [16 rows, step] tiles, with zeros beyond the last row and column.
TROUPE_INLINE const tile* transpose_inputs(matrix<const bf16> in) {
  const std::int64_t count = std::int64_t{ceil_div(in.rows, side)} * ceil_div(in.columns, step);
  auto* const tiles = reinterpret_cast<tile*>(input_words(count * side * side));
  tile* to = tiles;
  for (std::int32_t first = 0; first < in.rows; first += side) {
    for (std::int32_t at = 0; at < in.columns; at += step, ++to) {
      wide::pairs square[side];
#pragma GCC unroll 16
      for (std::int32_t row = 0; row < side; ++row) {
        square[row] = first + row < in.rows
                          ? wide::load_up_to(in.row(first + row) + at, in.columns - at)
                          : wide::pairs{};
      }
      wide::transpose(square);
      std::copy_n(square, side, to->rows);
    }
  }
  return tiles;
}

/// Brings rows of weights into the second-level cache, in the order of their addresses.
class prefetcher {
public:
  explicit prefetcher(matrix<const bf16> rows) : rows_(rows) {}

  TROUPE_INLINE void advance(std::int32_t lines) {
    for (; lines > 0 && row_ < rows_.rows; --lines) {
      __builtin_prefetch(rows_.row(row_) + at_, 0, 2);
      at_ += step;
      if (at_ >= rows_.columns) {
        at_ = 0;
        ++row_;
      }
    }
  }

private:
  matrix<const bf16> rows_;
  std::int32_t row_ = 0;
  std::int32_t at_ = 0;
};

/// The weights' rows from `first` on, up to a block of them.
matrix<const bf16> block_from(matrix<const bf16> weight, std::int32_t first) {
  first = std::min(first, weight.rows);
  return weight.row_range(first, std::min(block_columns, weight.rows - first));
}

/// Loads one step of a block. Where that would read beyond the weights, it loads a padded copy.
TROUPE_AMX TROUPE_INLINE void load_weights(matrix<const bf16> block, std::int32_t at) {
  alignas(row_bytes) bf16 padded[block_columns][step];
  block = block.column_range(at, std::min(step, block.columns - at));
  if (block.rows < block_columns || block.columns < step) {
    std::memset(padded, 0, sizeof padded);
    for (std::int32_t row = 0; row < block.rows; ++row) {
      std::copy_n(block.row(row), block.columns, padded[row]);
    }
    block = {padded[0], block_columns, step, step};
  }
  keep_in_order(block.data);
  _tile_loadd(4, block.row(0), block.stride * sizeof(bf16));
  _tile_loadd(5, block.row(side), block.stride * sizeof(bf16));
  keep_in_order(block.data);
}

/// Writes up to 16 rows of the output, given the sums of both halves of a block.
TROUPE_INLINE void write_sums(const product& job, std::int32_t row, std::int32_t rows,
                              std::int32_t column, tile (&halves)[2]) {
  keep_in_order(halves);
  wide::transpose(halves[0].rows);
  wide::transpose(halves[1].rows);
  for (std::int32_t r = 0; r < std::min(side, rows); ++r) {
    float sums[block_columns];
    std::memcpy(sums, &halves[0].rows[r], row_bytes);
    std::memcpy(sums + side, &halves[1].rows[r], row_bytes);
    job.write(row + r, column, sums, std::min(block_columns, job.weight.rows - column));
  }
  keep_in_order(halves);
}

/// For at most `matmul_block_rows` rows, whose tiles then stay in the second-level cache.
TROUPE_AMX TROUPE_INLINE void multiply_rows(const product& job, std::int32_t first_row,
                                            std::int32_t rows) {
  const tile* const inputs = transpose_inputs(job.in.row_range(first_row, rows));
  const auto steps = ceil_div(job.in.columns, step);
  const auto lines_a_step = ceil_div(block_columns, ceil_div(rows, 2 * side));
  for (std::int32_t column = 0; column < job.weight.rows; column += block_columns) {
    const auto block = block_from(job.weight, column);
    prefetcher next(block_from(job.weight, column + block_columns));
    for (std::int32_t row = 0; row < rows; row += 2 * side) {
      const bool has_second = row + side < rows;
      const tile* input = inputs + std::int64_t{row / side} * steps;
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (std::int32_t at = 0; at < block.columns; at += step, ++input) {
        next.advance(lines_a_step);
        load_weights(block, at);
        _tile_loadd(6, input, row_bytes);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(2, 5, 6);
        if (has_second) {
          _tile_loadd(7, input + steps, row_bytes);
          _tile_dpbf16ps(1, 4, 7);
          _tile_dpbf16ps(3, 5, 7);
        }
      }
      tile halves[2];
      _tile_stored(0, &halves[0], row_bytes);
      _tile_stored(2, &halves[1], row_bytes);
      write_sums(job, first_row + row, rows - row, column, halves);
      if (has_second) {
        _tile_stored(1, &halves[0], row_bytes);
        _tile_stored(3, &halves[1], row_bytes);
        write_sums(job, first_row + row + side, rows - row - side, column, halves);
      }
    }
  }
}

TROUPE_AMX void multiply(const product& job) {
  _tile_loadconfig(&full_tiles);
  for (std::int32_t row = 0; row < job.in.rows; row += matmul_block_rows) {
    multiply_rows(job, row, std::min(matmul_block_rows, job.in.rows - row));
  }
  _tile_release();  // Tiles in use would be saved at every switch of threads.
}

}  // namespace

bool request_amx() {
  constexpr std::uint32_t bf16_and_tiles = 1U << 22U | 1U << 24U;
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int tile_data = 18;
  std::uint32_t unused = 0;
  std::uint32_t features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & bf16_and_tiles) == bf16_and_tiles &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

void multiply_amx(const product& job) {
  multiply(job);
}

}  // namespace troupe::kernels::cpu

#endif
