// Attention's products: floats by a small bf16 matrix that is used as it lies, added to the output.
#pragma once

#include "troupe/kernels/cpu/matmul_lanes.hpp"

namespace troupe::kernels::cpu {

struct addition {
  matrix<float> out;
  matrix<const float> left;
  matrix<const bf16> right;
};

/// The highest tile is `TileSteps` loads of the right operand wide.
template <std::int32_t Width, std::int32_t TileSteps>
class added_product {
public:
  static TROUPE_INLINE void run(const addition& job) {
    std::int32_t row = 0;
    add_rows<6, TileSteps>(job, row);
    add_rows<3, 2>(job, row);
    add_rows<2, 2>(job, row);
    add_rows<1, 2>(job, row);
  }

private:
  using base = lanes<Width>;
  using vector = typename base::vector;
  using pairs = typename base::pairs;

  static constexpr std::int32_t step = base::step;

  /// Takes tiles of `Rows` by `Steps` loads of the right operand, while they fit.
  template <std::int32_t Rows, std::int32_t Steps>
  static TROUPE_INLINE void add_rows(const addition& job, std::int32_t& row) {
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
        const pairs values = base::load_pairs(right.row(inner) + s * step, step);
#pragma GCC unroll 6
        for (std::int32_t r = 0; r < Rows; ++r) {
          even_sums[r][s] += base::evens(values) * left.row(r)[inner];
          odd_sums[r][s] += base::odds(values) * left.row(r)[inner];
        }
      }
    }
#pragma GCC unroll 12
    for (std::int64_t at = 0; at < std::int64_t{Rows} * Steps; ++at) {
      const auto even = reinterpret_cast<pairs>(even_sums[at / Steps][at % Steps]);
      const auto odd = reinterpret_cast<pairs>(odd_sums[at / Steps][at % Steps]);
      float* const to = out.row(at / Steps) + at % Steps * step;
      add_to(to, reinterpret_cast<vector>(base::template zip<0>(even, odd)));
      add_to(to + Width, reinterpret_cast<vector>(base::template zip<Width / 2>(even, odd)));
    }
  }

  static TROUPE_INLINE void add_to(float* to, vector values) {
    vector old;
    std::memcpy(&old, to, sizeof old);
    values += old;
    std::memcpy(to, &values, sizeof values);
  }
};

}  // namespace troupe::kernels::cpu
