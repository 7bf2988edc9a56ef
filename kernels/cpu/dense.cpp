#include <algorithm>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/quantized.hpp"
#include "troupe/kernels/cpu/simd.hpp"
#include "troupe/kernels/random.hpp"

namespace troupe::kernels::cpu {
namespace {

/// Calls `body(row)` for each row, in shares that are worth handing to another thread.
template <class T, class Body>
void for_each_row(thread_pool& threads, matrix<T> values, const Body& body) {
  constexpr std::int32_t elements_per_share = 1 << 14;
  const auto share = std::max(1, elements_per_share / std::max(1, values.columns));
  threads.for_each(ceil_div(values.rows, share), [&](std::int32_t index) {
    const auto first = index * share;
    for (auto row = first; row < first + std::min(share, values.rows - first); ++row) {
      body(row);
    }
  });
}

TROUPE_VECTORIZED void fill_random_row(bf16* out, std::int32_t size, std::uint64_t seed,
                                       std::int64_t first_index, float deviation) {
  for (std::int32_t at = 0; at < size; ++at) {
    out[at] = to_bf16(random_weight(seed, first_index + at) * deviation);
  }
}

TROUPE_VECTORIZED void add_norm_row(const add_norm_op& op, std::int32_t row) {
  const auto size = op.out.columns;
  float* const residual = op.residual_of(row);
  for (std::int32_t first = 0; !op.update.empty() && first < op.update.columns; first += size) {
    const bf16* const update = op.update.row(row) + first;
    for (std::int32_t at = 0; at < size; ++at) {
      residual[at] += to_float(update[at]);
    }
  }
  for (std::int32_t at = 0; op.bias != nullptr && at < size; ++at) {
    residual[at] += op.bias[at];
  }
  floats squares{};
  std::int32_t summed = 0;
  for (; summed + vector_width <= size; summed += vector_width) {
    squares += load(residual + summed) * load(residual + summed);
  }
  float total = sum(squares);
  for (; summed < size; ++summed) {
    total += residual[summed] * residual[summed];
  }
  const float scale = 1 / std::sqrt(total / static_cast<float>(size) + op.epsilon);
  bf16* const out = op.out.row(row);
  for (std::int32_t at = 0; at < size; ++at) {
    out[at] = to_bf16(residual[at] * scale * op.weight[at]);
  }
}

TROUPE_VECTORIZED void activate_row(const activate_op& op, std::int32_t row) {
  static_assert(row_alignment % vector_width == 0);
  const bf16* const gates = op.projected.row(row);
  const bf16* const ups = gates + (op.activation.gated ? op.out.columns : 0);
  for (std::int32_t at = 0; at < op.out.columns; at += vector_width) {
    store(op.out.row(row) + at, activated(op.activation, load(gates + at), load(ups + at)));
  }
}

/// Cuts the output into tiles, several for each thread so that a slow one holds up little.
template <class Out>
void multiply_in_tiles(thread_pool& threads, const linear_op<Out>& op) {
  constexpr std::int32_t tiles_per_thread = 4;
  constexpr std::int64_t least_products_per_tile = 1 << 15;
  constexpr std::int32_t least_band_rows = 32;
  if (op.out.empty()) {
    return;
  }
  const auto products = std::int64_t{op.out.rows} * op.out.columns * op.in.columns;
  const auto tiles = static_cast<std::int32_t>(std::clamp<std::int64_t>(
      products / least_products_per_tile, 1, std::int64_t{tiles_per_thread} * threads.size()));
  const auto unit = matmul_column_unit(op.out.rows);
  const auto units = ceil_div(op.out.columns, unit);
  // Each band reads the weights again, so there are more only if threads would be idle.
  const auto bands = std::max(
      ceil_div(op.out.rows, matmul_block_rows),
      std::min(ceil_div(std::min(tiles, threads.size()), units), op.out.rows / least_band_rows));
  const auto height = ceil_div(op.out.rows, bands);
  const auto strips = std::min(units, ceil_div(tiles, bands));
  const auto start_of = [&](std::int32_t strip) {  // The wider strips come first.
    return std::min(op.out.columns,
                    unit * (strip * (units / strips) + std::min(strip, units % strips)));
  };
  threads.for_each(bands * strips, [&](std::int32_t tile) {
    const auto row = std::min(tile % bands * height, op.out.rows);
    const auto column = start_of(tile / bands);
    const auto rows = std::min(height, op.out.rows - row);
    const auto columns = start_of(tile / bands + 1) - column;
    matmul_rows(op.out.row_range(row, rows).column_range(column, columns),
                op.in.row_range(row, rows), op.weight, column);
  });
}

}  // namespace

void cpu_backend::fill_random(const fill_random_op& op) {
  for_each_row(threads_, op.out, [&](std::int32_t row) {
    fill_random_row(op.out.row(row), op.out.columns, op.seed,
                    op.first_index + row * op.index_stride, op.deviation);
  });
}

void cpu_backend::embed(const embed_op& op) {
  for_each_row(threads_, op.out, [&](std::int32_t row) {
    const auto token = op.sources[row].resolve(op.seats);
    if (const auto index = token - op.first_token; index >= 0 && index < op.table.rows) {
      const bf16* const values = op.table.row(index);
      std::transform(values, values + op.out.columns, op.out.row(row),
                     [&](bf16 value) { return op.scale * to_float(value); });
    } else {
      std::fill_n(op.out.row(row), op.out.columns, 0.0F);
    }
  });
}

void cpu_backend::add_norm(const add_norm_op& op) {
  for_each_row(threads_, op.out, [&](std::int32_t row) { add_norm_row(op, row); });
}

void cpu_backend::linear(const linear_op<bf16>& op) {
  multiply_in_tiles(threads_, op);
}

void cpu_backend::logits(const linear_op<float>& op) {
  multiply_in_tiles(threads_, op);
}

void cpu_backend::activate(const activate_op& op) {
  TROUPE_ENSURE(op.out.columns % row_alignment == 0);
  for_each_row(threads_, op.out, [&](std::int32_t row) { activate_row(op, row); });
}

void cpu_backend::select_rows(const select_rows_op& op) {
  for_each_row(threads_, op.out, [&](std::int32_t row) {
    std::copy_n(op.in.row(op.rows == nullptr ? row : op.rows[row]), op.out.columns,
                op.out.row(row));
  });
}

}  // namespace troupe::kernels::cpu
