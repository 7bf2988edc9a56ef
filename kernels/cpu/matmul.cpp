// Few rows are bound by memory, and take dot products straight from the bf16 weights. Many rows are
// bound by arithmetic, and pay for widening and transposing each piece of the weights once.
//
// Tile sizes follow the registers of the instruction set, so this file has vector types of its own
// instead of simd.hpp's fixed width.
#include "troupe/kernels/cpu/matmul.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

constexpr std::int32_t max_streamed_rows = 12;
constexpr std::int32_t streamed_columns = 4;
constexpr std::int32_t tile_rows = 6;
/// Inputs in one panel of weights, which then fits the first-level cache.
constexpr std::int32_t panel_depth = 96;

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

struct added_product {
  matrix<float> out;
  matrix<const float> left;
  matrix<const bf16> right;
};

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

/// `Width` floats in a register; a tile is `TileVectors` of them wide, or `StreamedRows` high.
template <std::int32_t Width, std::int32_t TileVectors, std::int32_t StreamedRows>
class multiplier {
public:
  static TROUPE_INLINE void run(const product& job) {
    if (job.in.rows <= max_streamed_rows) {
      stream(job);
      return;
    }
    const auto height = ceil_div(job.in.rows, ceil_div(job.in.rows, matmul_block_rows));
    for (std::int32_t row = 0; row < job.in.rows; row += height) {
      multiply_block(job, row, std::min(height, job.in.rows - row));
    }
  }

  static TROUPE_INLINE void run(const added_product& job) {
    std::int32_t row = 0;
    add_rows<tile_rows, TileVectors / 2>(job, row);
    add_rows<3, 2>(job, row);
    add_rows<2, 2>(job, row);
    add_rows<1, 2>(job, row);
  }

private:
  using vector = typename registers<Width>::vector;
  using pairs = typename registers<Width>::pairs;

  static constexpr std::int32_t step = 2 * Width;  ///< The bf16 values in `pairs`.
  static constexpr std::int32_t panel_columns = TileVectors * Width;

  /// Reads `count` values, and makes the rest zero.
  static TROUPE_INLINE pairs load_pairs(const bf16* from, std::int32_t count) {
    pairs values{};
    std::memcpy(&values, from, count * sizeof(bf16));
    return values;
  }
  static TROUPE_INLINE vector evens(pairs values) {
    return reinterpret_cast<vector>(values << 16U);
  }
  static TROUPE_INLINE vector odds(pairs values) {
    return reinterpret_cast<vector>(values & 0xffff0000U);
  }

  static TROUPE_INLINE float total(vector values) {
    using quad = registers<4>::vector;
    quad parts[Width / 4];
    std::memcpy(parts, &values, sizeof values);
    quad sums = parts[0];
    for (std::int32_t part = 1; part < Width / 4; ++part) {
      sums += parts[part];
    }
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  /// A tile's columns lie this far apart, so that each walks through memory in one long run. The
  /// processor's prefetcher follows those at twice the speed of short rows side by side.
  static TROUPE_INLINE std::int32_t column_spacing(const product& job) {
    return ceil_div(job.weight.rows, streamed_columns);
  }

  static TROUPE_INLINE void stream(const product& job) {
    for (std::int32_t column = 0; column < column_spacing(job); ++column) {
      stream_rows<StreamedRows>(job, 0, column);
    }
  }

  /// Takes tiles of `Rows` while they fit, and then lower ones.
  template <std::int32_t Rows>
  static TROUPE_INLINE void stream_rows(const product& job, std::int32_t row, std::int32_t column) {
    for (; row + Rows <= job.in.rows; row += Rows) {
      stream_tile<Rows>(job, row, column);
    }
    if constexpr (Rows > 1) {
      stream_rows<Rows / 2>(job, row, column);
    }
  }

  template <std::int32_t Rows>
  static TROUPE_INLINE void stream_tile(const product& job, std::int32_t row, std::int32_t column) {
    const bf16* weights[streamed_columns];
    const bf16* next_weights[streamed_columns];
    for (std::int32_t c = 0; c < streamed_columns; ++c) {
      weights[c] = job.weight_row(column + c * column_spacing(job));
      next_weights[c] = job.weight_row(column + c * column_spacing(job) + 1);
    }
    const auto in = job.in.row_range(row, Rows);
    vector sums[Rows][streamed_columns] = {};
    std::int32_t at = 0;
    for (; at + step <= in.columns; at += step) {
      if constexpr (Rows > 1) {  // The next weights load during the longer arithmetic.
        for (const bf16* next : next_weights) {
          __builtin_prefetch(next + at, 0, 2);
        }
      }
      add_dot_products(sums, in, weights, at, step);
    }
    for (; at < in.columns; at += row_alignment) {
      add_dot_products(sums, in, weights, at, row_alignment);
    }
#pragma GCC unroll 4
    for (std::int32_t r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (std::int32_t c = 0; c < streamed_columns; ++c) {
        if (const auto own = column + c * column_spacing(job); own < job.weight.rows) {
          const float sum = total(sums[r][c]);
          job.write(row + r, own, &sum, 1);
        }
      }
    }
  }

  template <std::int32_t Rows>
  static TROUPE_INLINE void add_dot_products(vector (&sums)[Rows][streamed_columns],
                                             matrix<const bf16> in, const bf16* const* weights,
                                             std::int32_t at, std::int32_t count) {
#pragma GCC unroll 4
    for (std::int32_t c = 0; c < streamed_columns; ++c) {
      const pairs weight = load_pairs(weights[c] + at, count);
#pragma GCC unroll 4
      for (std::int32_t r = 0; r < Rows; ++r) {
        const pairs input = load_pairs(in.row(r) + at, count);
        sums[r][c] += evens(input) * evens(weight);
        sums[r][c] += odds(input) * odds(weight);
      }
    }
  }

  static TROUPE_INLINE void multiply_block(const product& job, std::int32_t first_row,
                                           std::int32_t rows) {
    const auto padded_rows = round_up(rows, tile_rows);
    const float* const inputs = widen_inputs(job.in.row_range(first_row, rows), padded_rows);
    // Without the attribute, these get the alignment of the baseline's registers.
    alignas(sizeof(vector)) vector panel[panel_depth][TileVectors];
    alignas(sizeof(vector)) vector sums[matmul_block_rows][TileVectors];
    for (std::int32_t column = 0; column < job.weight.rows; column += panel_columns) {
      std::memset(sums, 0, padded_rows * sizeof sums[0]);
      for (std::int32_t first = 0; first < job.in.columns; first += panel_depth) {
        const auto depth = std::min(panel_depth, job.in.columns - first);
        pack_panel(panel, job, column, first, depth);
        const float* const piece = inputs + std::int64_t{first} * padded_rows;
        for (std::int32_t row = 0; row < rows; row += tile_rows) {
          add_outer_products(sums + row, piece + std::int64_t{row} * panel_depth, panel, depth);
        }
      }
      for (std::int32_t row = 0; row < rows; ++row) {
        job.write(first_row + row, column, reinterpret_cast<const float*>(sums[row]),
                  std::min(panel_columns, job.weight.rows - column));
      }
    }
  }

  /// As [piece, padded_rows, panel_depth], the order of use. Rows of padding are zero.
  static TROUPE_INLINE const float* widen_inputs(matrix<const bf16> in, std::int32_t padded_rows) {
    thread_local std::vector<float> inputs;
    const auto size = static_cast<std::size_t>(round_up(in.columns, panel_depth)) * padded_rows;
    inputs.resize(std::max(inputs.size(), size));
    float* to = inputs.data();
    for (std::int32_t first = 0; first < in.columns; first += panel_depth) {
      const auto depth = std::min(panel_depth, in.columns - first);
      for (std::int32_t row = 0; row < in.rows; ++row, to += panel_depth) {
        const bf16* const from = in.row(row) + first;
        for (std::int32_t at = 0; at < depth; ++at) {
          to[at] = to_float(from[at]);
        }
      }
      to = std::fill_n(to, (padded_rows - in.rows) * panel_depth, 0.0F);
    }
    return inputs.data();
  }

  /// `panel[k]` gets input `first + k` of the weights' rows from `column` on.
  static TROUPE_INLINE void pack_panel(vector (*panel)[TileVectors], const product& job,
                                       std::int32_t column, std::int32_t first,
                                       std::int32_t depth) {
    static_assert(panel_depth % step == 0);
    const bool is_last = first + depth == job.in.columns;
    for (std::int32_t v = 0; v < TileVectors; ++v, column += Width) {
      for (std::int32_t at = 0; at < depth; at += step) {
        pairs square[Width];
#pragma GCC unroll 16
        for (std::int32_t c = 0; c < Width; ++c) {
          const bf16* const from = job.weight_row(column + c) + first + at;
          square[c] = at + step <= depth ? load_pairs(from, step) : load_pairs(from, depth - at);
          __builtin_prefetch(
              is_last ? job.weight_row(column + c + panel_columns) + at : from + panel_depth, 0, 2);
        }
        transpose(square);
#pragma GCC unroll 16
        for (std::int32_t pair = 0; pair < Width; ++pair) {
          panel[at + 2 * pair][v] = evens(square[pair]);
          panel[at + 2 * pair + 1][v] = odds(square[pair]);
        }
      }
    }
  }

  /// Interleaves the lanes from `First` on of two vectors.
  template <std::size_t First, std::size_t... Lane>
  static TROUPE_INLINE pairs zip(pairs left, pairs right,
                                 std::index_sequence<Lane...> /*vector_width*/) {
    return __builtin_shufflevector(left, right, (First + Lane / 2 + Lane % 2 * Width)...);
  }

  /// log2(Width) perfect shuffles of the rows make a transposition.
  static TROUPE_INLINE void transpose(pairs (&square)[Width]) {
    constexpr auto all = std::make_index_sequence<Width>();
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
        square[2 * row] = zip<0>(old[row], old[row + Width / 2], all);
        square[2 * row + 1] = zip<Width / 2>(old[row], old[row + Width / 2], all);
      }
    }
  }

  static TROUPE_INLINE void add_outer_products(vector (*sums)[TileVectors], const float* inputs,
                                               const vector (*panel)[TileVectors],
                                               std::int32_t depth) {
    vector tile[tile_rows][TileVectors] = {};
#pragma GCC unroll 2
    for (std::int32_t at = 0; at < depth; ++at) {
#pragma GCC unroll 6
      for (std::int32_t r = 0; r < tile_rows; ++r) {
#pragma GCC unroll 4
        for (std::int32_t v = 0; v < TileVectors; ++v) {
          tile[r][v] += panel[at][v] * inputs[r * panel_depth + at];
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

  /// Takes tiles of `Rows` by `Steps` loads of the right operand, while they fit.
  template <std::int32_t Rows, std::int32_t Steps>
  static TROUPE_INLINE void add_rows(const added_product& job, std::int32_t& row) {
    for (; row + Rows <= job.out.rows; row += Rows) {
      for (std::int32_t column = 0; column < job.right.columns; column += Steps * step) {
        add_tile<Rows, Steps>(job.out.row_range(row, Rows).column_range(column, Steps * step),
                              job.left.row_range(row, Rows),
                              job.right.column_range(column, Steps * step));
      }
    }
  }

  /// Even and odd columns are summed apart, which spares each load its shuffles.
  template <std::int32_t Rows, std::int32_t Steps>
  static TROUPE_INLINE void add_tile(matrix<float> out, matrix<const float> left,
                                     matrix<const bf16> right) {
    vector even_sums[Rows][Steps] = {};
    vector odd_sums[Rows][Steps] = {};
    for (std::int32_t inner = 0; inner < right.rows; ++inner) {
#pragma GCC unroll 2
      for (std::int64_t s = 0; s < Steps; ++s) {
        const pairs values = load_pairs(right.row(inner) + s * step, step);
#pragma GCC unroll 6
        for (std::int32_t r = 0; r < Rows; ++r) {
          even_sums[r][s] += evens(values) * left.row(r)[inner];
          odd_sums[r][s] += odds(values) * left.row(r)[inner];
        }
      }
    }
    constexpr auto all = std::make_index_sequence<Width>();
#pragma GCC unroll 12
    for (std::int64_t at = 0; at < std::int64_t{Rows} * Steps; ++at) {
      const auto even = reinterpret_cast<pairs>(even_sums[at / Steps][at % Steps]);
      const auto odd = reinterpret_cast<pairs>(odd_sums[at / Steps][at % Steps]);
      float* const to = out.row(at / Steps) + at % Steps * step;
      add_to(to, reinterpret_cast<vector>(zip<0>(even, odd, all)));
      add_to(to + Width, reinterpret_cast<vector>(zip<Width / 2>(even, odd, all)));
    }
  }

  static TROUPE_INLINE void add_to(float* to, vector values) {
    vector old;
    std::memcpy(&old, to, sizeof old);
    values += old;
    std::memcpy(to, &values, sizeof values);
  }
};

#ifdef __x86_64__
template <class Job>
__attribute__((target("avx512f,avx512bw,avx512vl,fma"))) void multiply_avx512(const Job& job) {
  multiplier<16, 4, 4>::run(job);
}

template <class Job>
__attribute__((target("avx2,fma"))) void multiply_avx2(const Job& job) {
  multiplier<8, 2, 2>::run(job);
}
#endif

template <class Job>
void multiply(const Job& job, [[maybe_unused]] instruction_set instructions) {
#ifdef __x86_64__
  if (instructions != instruction_set::baseline) {
    (instructions == instruction_set::avx512 ? multiply_avx512<Job> : multiply_avx2<Job>)(job);
    return;
  }
#endif
  multiplier<4, 2, 2>::run(job);
}

}  // namespace

instruction_set best_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return instruction_set::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return instruction_set::avx2;
  }
#endif
  return instruction_set::baseline;
}

void matmul(matrix<float> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions) {
  multiply(product{out, {}, in, weight}, instructions);
}

void matmul(matrix<bf16> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions) {
  multiply(product{{}, out, in, weight}, instructions);
}

void add_product(matrix<float> out, matrix<const float> left, matrix<const bf16> right,
                 instruction_set instructions) {
  multiply(added_product{out, left, right}, instructions);
}

}  // namespace troupe::kernels::cpu
