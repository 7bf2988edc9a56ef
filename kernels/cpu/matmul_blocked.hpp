// Products of many rows, which are bound by arithmetic. They pay for transposing each piece of the
// weights once, and then add outer products.
#pragma once

#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/matmul_lanes.hpp"

namespace troupe::kernels::cpu {

/// A tile of sums is `TileVectors` registers wide.
template <class Arithmetic, std::int32_t TileVectors>
class blocked_product : Arithmetic {
public:
  static TROUPE_INLINE void run(const product& job) {
    const auto height = ceil_div(job.in.rows, ceil_div(job.in.rows, matmul_block_rows));
    for (std::int32_t row = 0; row < job.in.rows; row += height) {
      multiply_block(job, row, std::min(height, job.in.rows - row));
    }
  }

private:
  using Arithmetic::parts;
  using Arithmetic::step;
  using Arithmetic::width;
  using typename Arithmetic::pairs;
  using typename Arithmetic::vector;

  static constexpr std::int32_t tile_rows = 6;
  static constexpr std::int32_t panel_columns = TileVectors * width;
  /// The words of a weight's row in one panel, which then fits the first-level cache.
  static constexpr std::int32_t panel_words = 96;
  static constexpr std::int32_t panel_depth = panel_words * 2 / parts;
  static_assert(panel_depth % step == 0);

  static TROUPE_INLINE void multiply_block(const product& job, std::int32_t first_row,
                                           std::int32_t rows) {
    const auto padded_rows = round_up(rows, tile_rows);
    const std::uint32_t* const inputs =
        prepare_inputs(job.in.row_range(first_row, rows), padded_rows);
    // Without the attribute, these get the alignment of the baseline's registers.
    alignas(sizeof(vector)) pairs panel[panel_words][TileVectors];
    alignas(sizeof(vector)) vector sums[matmul_block_rows][TileVectors];
    for (std::int32_t column = 0; column < job.weight.rows; column += panel_columns) {
      std::memset(sums, 0, padded_rows * sizeof sums[0]);
      const std::uint32_t* piece = inputs;
      for (std::int32_t first = 0; first < job.in.columns; first += panel_depth) {
        const auto depth = std::min(panel_depth, job.in.columns - first);
        pack_panel(panel, job, column, first, depth);
        for (std::int32_t row = 0; row < rows; row += tile_rows, piece += tile_rows * panel_words) {
          add_outer_products(sums + row, piece, panel, depth * parts / 2);
        }
      }
      for (std::int32_t row = 0; row < rows; ++row) {
        job.write(first_row + row, column, reinterpret_cast<const float*>(sums[row]),
                  std::min(panel_columns, job.weight.rows - column));
      }
    }
  }

  /// As [piece, padded_rows, panel_words], the order of use. Rows of padding are zero.
  static TROUPE_INLINE const std::uint32_t* prepare_inputs(matrix<const bf16> in,
                                                           std::int32_t padded_rows) {
    std::uint32_t* const inputs =
        input_words(std::int64_t{ceil_div(in.columns, panel_depth)} * padded_rows * panel_words);
    std::uint32_t* to = inputs;
    for (std::int32_t first = 0; first < in.columns; first += panel_depth) {
      const auto depth = std::min(panel_depth, in.columns - first);
      for (std::int32_t row = 0; row < in.rows; ++row, to += panel_words) {
        const bf16* const from = in.row(row) + first;
        if constexpr (parts == 1) {
          std::memcpy(to, from, depth * sizeof(bf16));
        } else {
          for (std::int32_t at = 0; at < depth; ++at) {
            to[at] = std::bit_cast<std::uint32_t>(to_float(from[at]));
          }
        }
      }
      to = std::fill_n(to, (padded_rows - in.rows) * panel_words, 0U);
    }
    return inputs;
  }

  /// `panel[k]` gets word k, from input `first` on, of the weights' rows from `column` on.
  static TROUPE_INLINE void pack_panel(pairs (*panel)[TileVectors], const product& job,
                                       std::int32_t column, std::int32_t first,
                                       std::int32_t depth) {
    const bool is_last = first + depth == job.in.columns;
    for (std::int32_t v = 0; v < TileVectors; ++v, column += width) {
      for (std::int32_t at = 0; at < depth; at += step) {
        pairs square[width];
#pragma GCC unroll 16
        for (std::int32_t c = 0; c < width; ++c) {
          const bf16* const from = job.weight_row(column + c) + first + at;
          square[c] = Arithmetic::load_up_to(from, depth - at);
          __builtin_prefetch(
              is_last ? job.weight_row(column + c + panel_columns) + at : from + panel_depth, 0, 2);
        }
        Arithmetic::transpose(square);
#pragma GCC unroll 32
        for (std::int32_t word = 0; word < width * parts; ++word) {
          panel[at * parts / 2 + word][v] = Arithmetic::operand(square[word / parts], word % parts);
        }
      }
    }
  }

  static TROUPE_INLINE void add_outer_products(vector (*sums)[TileVectors],
                                               const std::uint32_t* inputs,
                                               const pairs (*panel)[TileVectors],
                                               std::int32_t words) {
    vector tile[tile_rows][TileVectors] = {};
#pragma GCC unroll 2
    for (std::int32_t at = 0; at < words; ++at) {
#pragma GCC unroll 6
      for (std::int32_t r = 0; r < tile_rows; ++r) {
#pragma GCC unroll 4
        for (std::int32_t v = 0; v < TileVectors; ++v) {
          Arithmetic::add_product(tile[r][v], panel[at][v], inputs[r * panel_words + at]);
        }
      }
    }
#pragma GCC unroll 6
    for (std::int32_t r = 0; r < tile_rows; ++r) {
#pragma GCC unroll 4
      for (std::int32_t v = 0; v < TileVectors; ++v) {
        sums[r][v] += tile[r][v];
      }
    }
  }
};

}  // namespace troupe::kernels::cpu
