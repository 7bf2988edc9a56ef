// Products of few rows, which are bound by memory: dot products straight from the bf16 weights.
// Each weight leaves memory once, however many rows there are.
#pragma once

#include "troupe/kernels/cpu/matmul_lanes.hpp"

namespace troupe::kernels::cpu {

/// A tile has up to `TileRows` by `Columns` sums, each in a register.
template <class Arithmetic, std::int32_t TileRows, std::int32_t Columns>
class streamed_product : Arithmetic {
public:
  static TROUPE_INLINE void run(const product& job) {
    const auto height = ceil_div(job.in.rows, ceil_div(job.in.rows, TileRows));
    const pairs* const inputs = prepare_inputs(job.in, height);
    const auto operands = ceil_div(job.in.columns, step) * parts;
    for (std::int32_t column = 0; column < column_spacing(job); ++column) {
      for (std::int32_t row = 0; row < job.in.rows; row += height) {
        multiply_tile<TileRows>(job, inputs + std::int64_t{row} * operands, row,
                                std::min(height, job.in.rows - row), column);
      }
    }
  }

private:
  using Arithmetic::parts;
  using Arithmetic::step;
  using Arithmetic::width;
  using typename Arithmetic::pairs;
  using typename Arithmetic::vector;
  using quad = registers<4>::vector;

  static constexpr std::int32_t prefetch_distance = 1024 / Columns;  ///< In weights.

  /// A tile's columns lie this far apart, so that each walks through memory in one long run. The
  /// processor's prefetcher follows those at twice the speed of short rows side by side.
  static TROUPE_INLINE std::int32_t column_spacing(const product& job) {
    return ceil_div(job.weight.rows, Columns);
  }

  /// As [tile, step, part, row of the tile], the order of use.
  static TROUPE_INLINE const pairs* prepare_inputs(matrix<const bf16> in, std::int32_t height) {
    auto* const inputs = reinterpret_cast<pairs*>(
        input_words(std::int64_t{in.rows} * ceil_div(in.columns, step) * parts * width));
    pairs* to = inputs;
    for (std::int32_t first = 0; first < in.rows; first += height) {
      const auto rows = std::min(height, in.rows - first);
      for (std::int32_t at = 0; at < in.columns; at += step, to += parts * rows) {
        for (std::int32_t row = 0; row < rows; ++row) {
          const pairs values = Arithmetic::load_up_to(in.row(first + row) + at, in.columns - at);
          for (std::int32_t part = 0; part < parts; ++part) {
            to[part * rows + row] = Arithmetic::operand(values, part);
          }
        }
      }
    }
    return inputs;
  }

  /// `rows` is at most `Rows`.
  template <std::int32_t Rows>
  static TROUPE_INLINE void multiply_tile(const product& job, const pairs* inputs, std::int32_t row,
                                          std::int32_t rows, std::int32_t column) {
    if constexpr (Rows > 1) {
      if (rows < Rows) {
        multiply_tile<Rows - 1>(job, inputs, row, rows, column);
        return;
      }
    }
    const bf16* weights[Columns];
    for (std::int32_t c = 0; c < Columns; ++c) {
      weights[c] = job.weight_row(column + c * column_spacing(job));
    }
    vector sums[Rows][Columns] = {};
    const std::int64_t depth = job.in.columns;
    std::int64_t at = 0;
    for (; at + step <= depth; at += step, inputs += parts * Rows) {
      for (const bf16* weight : weights) {
        __builtin_prefetch(weight + at + prefetch_distance);
      }
      add_dot_products(sums, inputs, weights, at);
    }
    if (at < depth) {  // What follows a row may be NaN, so its end is copied among zeros.
      bf16 ends[Columns][step] = {};
      for (std::int32_t c = 0; c < Columns; ++c) {
        for (std::int32_t k = 0; k < step && at + k < depth; k += row_alignment) {
          std::memcpy(ends[c] + k, weights[c] + at + k, row_alignment * sizeof(bf16));
        }
        weights[c] = ends[c];
      }
      add_dot_products(sums, inputs, weights, 0);
    }
#pragma GCC unroll 8
    for (std::int32_t r = 0; r < Rows; ++r) {
      const quad all = totals(sums[r]);
#pragma GCC unroll 4
      for (std::int32_t c = 0; c < Columns; ++c) {
        if (const auto own = column + c * column_spacing(job); own < job.weight.rows) {
          const float sum = all[c];
          job.write(row + r, own, &sum, 1);
        }
      }
    }
  }

  template <std::int32_t Rows>
  static TROUPE_INLINE void add_dot_products(vector (&sums)[Rows][Columns], const pairs* inputs,
                                             const bf16* const* weights, std::int64_t at) {
#pragma GCC unroll 2
    for (std::int32_t part = 0; part < parts; ++part) {
      pairs operands[Columns];
#pragma GCC unroll 4
      for (std::int32_t c = 0; c < Columns; ++c) {
        operands[c] = Arithmetic::operand(Arithmetic::load_pairs(weights[c] + at, step), part);
      }
#pragma GCC unroll 8
      for (std::int32_t r = 0; r < Rows; ++r) {
        const pairs input = in_register(inputs[part * Rows + r]);
#pragma GCC unroll 4
        for (std::int32_t c = 0; c < Columns; ++c) {
          Arithmetic::add_product(sums[r][c], operands[c], input);
        }
      }
    }
  }

  /// GCC would load the values again for each product, which in a narrow tile sets the pace. Wider
  /// ones have no register to spare.
  static TROUPE_INLINE pairs in_register(pairs values) {
#if defined(__x86_64__) && !defined(__clang__)
    if constexpr (Columns == 2) {
      asm("" : "+v"(values));
    }
#endif
    return values;
  }

  static TROUPE_INLINE quad fold(quad values) {
    return values;
  }
  static TROUPE_INLINE quad fold(registers<8>::vector values) {
    return __builtin_shufflevector(values, values, 0, 1, 2, 3) +
           __builtin_shufflevector(values, values, 4, 5, 6, 7);
  }
  static TROUPE_INLINE quad fold(registers<16>::vector values) {
    return fold(__builtin_shufflevector(values, values, 0, 1, 2, 3, 4, 5, 6, 7) +
                __builtin_shufflevector(values, values, 8, 9, 10, 11, 12, 13, 14, 15));
  }

  /// Lane c has the sum of the lanes of `sums[c]`.
  static TROUPE_INLINE quad totals(const vector (&sums)[Columns]) {
    static_assert(Columns <= 4);
    quad folded[4] = {};
#pragma GCC unroll 4
    for (std::int32_t c = 0; c < Columns; ++c) {
      folded[c] = fold(sums[c]);
    }
    return add_neighbours(add_neighbours(folded[0], folded[1]),
                          add_neighbours(folded[2], folded[3]));
  }

  static TROUPE_INLINE quad add_neighbours(quad left, quad right) {
    return __builtin_shufflevector(left, right, 0, 2, 4, 6) +
           __builtin_shufflevector(left, right, 1, 3, 5, 7);
  }
};

}  // namespace troupe::kernels::cpu
