#include "troupe/tests/kernels/reference/quantized.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"
#include "troupe/tests/kernels/reference/dense.hpp"
#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr step_limits limits{.tokens = 2051, .sequences = 16};
constexpr weight_layout layouts[] = {fp8_by_row,         fp8_by_group,      fp8_by_block,
                                     int4_by(32, false), int4_by(32, true), int4_by(64, true),
                                     int4_by(128, false)};

std::vector<double> widened(backend& device, const weight_matrix& weight) {
  const padded_matrix<bf16> out(device, weight.rows, weight.columns);
  device.widen({out.view(), weight});
  return widen(out.download());
}

/// Of a matrix that is `stride` wide.
std::vector<double> window(const std::vector<bf16>& values, std::int32_t stride, std::int32_t row,
                           std::int32_t rows, std::int32_t column, std::int32_t columns) {
  std::vector<bf16> part;
  for (std::int64_t at = row; at < row + rows; ++at) {
    part.insert(part.end(), values.begin() + at * stride + column,
                values.begin() + at * stride + column + columns);
  }
  return widen(part);
}

std::vector<double> row_of(const std::vector<double>& values, std::int64_t row, std::int64_t size) {
  return {values.begin() + row * size, values.begin() + (row + 1) * size};
}

bool may_use_fp8(const backend& device, const weight_layout& layout, std::int32_t rows) {
  return device.is_gpu() && layout.fp8_inputs && rows > most_tokens_without_fp8;
}

/// The error that the reference makes when it rounds as the product may.
double rounding_error(const std::vector<bf16>& in, const std::vector<bf16>& weights,
                      const weight_matrix& weight, const std::vector<double>& expected,
                      bool in_fp8) {
  if (!in_fp8) {
    return reference::rounding_error(expected);
  }
  constexpr std::int32_t sampled_rows = 16;
  std::vector<bf16> rounded;
  for (std::int32_t row = 0; row < sampled_rows; ++row) {
    for (const double value : through_fp8(window(in, weight.columns, row, 1, 0, weight.columns))) {
      rounded.push_back(to_bf16(static_cast<float>(value)));
    }
  }
  return relative_error(reference::linear(rounded, weights, weight.columns),
                        row_of(expected, 0, std::int64_t{sampled_rows} * weight.rows));
}

/// `in * weight^T`, with weights that are not rounded.
std::vector<double> unrounded_product(const std::vector<bf16>& in, std::int32_t rows,
                                      const quantized_tensor& tensor, const weight_matrix& shape) {
  std::vector<double> out(std::int64_t{rows} * shape.rows);
  for_each_in_parallel(static_cast<std::int32_t>(out.size()), [&](std::int32_t at) {
    const bf16* const row = &in[std::int64_t{at / shape.rows} * shape.columns];
    double sum = 0;
    for (std::int32_t column = 0; column < shape.columns; ++column) {
      sum += tensor.weight(at % shape.rows, column) * to_float(row[column]);
    }
    out[at] = sum;
  });
  return out;
}

void check_products(backend& device, const weight_layout& layout, std::int32_t outputs,
                    std::int32_t inputs, std::initializer_list<std::int32_t> row_counts,
                    float deviation = 1) {
  const quantized_tensor tensor(layout, outputs, inputs);
  const auto weights = tensor.dequantize();
  const auto weight = tensor.pack(device);
  device.reserve_linear(weight.view);
  auto values = random_bf16(2, std::int64_t{std::max(row_counts)} * inputs, deviation);
  for (std::size_t at = 0; at < values.size(); ++at) {  // So that the inputs' scales differ too.
    values[at].bits += (at / inputs + at % inputs / 128) % 3 * 0x80;
  }
  const auto all_expected = reference::linear(values, weights, inputs);
  const padded_matrix<bf16> in(device, values, inputs);
  for (const auto rows : row_counts) {
    BOOST_TEST_INFO_SCOPE(rows << " rows by [" << outputs << ", " << inputs << "], "
                               << name_of(layout));
    // For a few tokens a GPU scales sums instead of weights. Its INT4 terms are then subnormal,
    // and keep their zeros until the end, which together costs up to five bits.
    const bool scales_sums = device.is_gpu() && rows <= 8;
    const double term_error =
        scales_sums && layout.format == weight_format::int4 ? 0x1p-17 : 0x1p-22;
    const auto expected = scales_sums ? unrounded_product(values, rows, tensor, weight.view)
                                      : row_of(all_expected, 0, std::int64_t{rows} * outputs);
    const padded_matrix<bf16> narrow(device, rows, outputs);
    const padded_matrix<float> wide(device, rows, outputs);
    device.linear({narrow.view(), in.view().row_range(0, rows), weight.view});
    device.logits({wide.view(), in.view().row_range(0, rows), weight.view});
    BOOST_TEST(relative_error(widen(wide.download()), expected) <= term_error * std::sqrt(inputs));

    const bool in_fp8 = may_use_fp8(device, layout, rows);
    const double allowed =
        allowed_error_ratio * rounding_error(values, weights, weight.view, expected, in_fp8);
    const auto actual = widen(narrow.download());
    BOOST_TEST(relative_error(actual, expected) <= allowed);
    double worst_row = 0;
    for (std::int32_t row = 0; row < rows; ++row) {
      worst_row = std::max(
          worst_row, relative_error(row_of(actual, row, outputs), row_of(expected, row, outputs)));
    }
    BOOST_TEST(worst_row <= 2 * allowed);
  }
}

/// `in * weight^T` of one token.
std::vector<double> product(const std::vector<double>& in, const std::vector<bf16>& weight) {
  std::vector<double> out(weight.size() / in.size());
  for (std::size_t row = 0; row < out.size(); ++row) {
    for (std::size_t at = 0; at < in.size(); ++at) {
      out[row] += in[at] * to_float(weight[row * in.size() + at]);
    }
  }
  return out;
}

/// One token's MLP, with each result rounded by `round`.
std::vector<double> mlp_of(const std::vector<double>& in, const std::vector<bf16>& gate_up,
                           const std::vector<bf16>& down, rounding round, bool in_fp8) {
  const auto projected = product(in_fp8 ? through_fp8(in) : in, gate_up);
  std::vector<double> activations(projected.size() / 2);
  for (std::size_t at = 0; at < activations.size(); ++at) {
    const double gate = round(projected[at]);
    activations[at] =
        round(gate / (1 + std::exp(-gate)) * round(projected[activations.size() + at]));
  }
  auto out = product(in_fp8 ? through_fp8(activations) : activations, down);
  std::transform(out.begin(), out.end(), out.begin(), round);
  return out;
}

void check_mlps(backend& device, const weight_layout& layout, std::int32_t hidden,
                std::int32_t inner, std::initializer_list<std::int32_t> row_counts) {
  const quantized_tensor gate_up(layout, 2 * inner, hidden,
                                 1 / std::sqrt(static_cast<float>(hidden)));
  const quantized_tensor down(layout, hidden, inner, 1, scale_type::bf16, 2);
  const std::array weights{gate_up.pack(device), down.pack(device)};
  const std::array wide{gate_up.dequantize(), down.dequantize()};
  device.reserve_linear(weights[0].view);
  device.reserve_linear(weights[1].view);
  for (const auto rows : row_counts) {
    BOOST_TEST_INFO_SCOPE(rows << " rows, " << hidden << " to " << inner << ", "
                               << name_of(layout));
    const auto values = random_bf16(rows, std::int64_t{rows} * hidden);
    const padded_matrix<bf16> in(device, values, hidden);
    const padded_matrix<bf16> projected(device, rows, 2 * inner);
    const padded_matrix<bf16> activations(device, rows, inner);
    const padded_matrix<bf16> out(device, rows, hidden);
    device.mlp({out.view(),
                in.view(),
                {&weights[0].view, 1},
                {&weights[1].view, 1},
                projected.view(),
                activations.view()});
    const auto expected = [&](rounding round, bool in_fp8) {
      std::vector<double> all(values.size());
      for_each_in_parallel(rows, [&](std::int32_t row) {
        const auto own =
            mlp_of(window(values, hidden, row, 1, 0, hidden), wide[0], wide[1], round, in_fp8);
        std::copy(own.begin(), own.end(), all.begin() + std::int64_t{row} * hidden);
      });
      return all;
    };
    const auto exactly = expected(exact, false);
    const auto rounded = expected(through_bf16, may_use_fp8(device, layout, rows));
    BOOST_TEST(relative_error(widen(out.download()), exactly) <=
               allowed_error_ratio * relative_error(rounded, exactly));
  }
}

}  // namespace

TROUPE_DEVICE_CASE(packed_weights_widen_to_the_dequantised_ones) {
  const auto device = make_backend(limits);
  for (const auto& layout : layouts) {
    const quantized_tensor tensor(layout, 147, 328);
    BOOST_TEST((widened(*device, tensor.pack(*device).view) == widen(tensor.dequantize())),
               name_of(layout));
  }
}

TROUPE_DEVICE_CASE(fp8_scales_keep_their_precision) {
  const auto device = make_backend(limits);
  for (const auto type : {scale_type::f16, scale_type::f32}) {
    const quantized_tensor tensor(fp8_by_group, 64, 512, 1, type);
    const auto expected = widen(tensor.dequantize());
    // A scale is applied with 16 bits, which tips one rounding in hundreds. With 8 it would tip
    // most.
    BOOST_TEST(relative_error(widened(*device, tensor.pack(*device).view), expected) < 0x1p-11);
  }
}

TROUPE_DEVICE_CASE(shards_of_every_int4_packing_can_be_stacked) {
  const auto device = make_backend(limits);
  using enum int4_packing;
  for (const auto packing : {compressed_tensors, gptq, gptq_v2, awq}) {
    for (const auto& [stored_group, group] : {std::pair{32, 32}, {256, 128}}) {
      const quantized_tensor tensor(int4_by(stored_group, true), 48, 512, 1, scale_type::f16);
      const device_weights stack(*device, int4_by(group, true), 35, 256);
      tensor.pack(*device, {.to = stack.view, .first_row = 13, .rows = 22, .from_row = 3}, packing);
      tensor.pack(*device, {.to = stack.view, .rows = 13, .from_row = 30, .from_column = 128},
                  packing);
      auto expected = window(tensor.dequantize(), 512, 30, 13, 128, 256);
      const auto rest = window(tensor.dequantize(), 512, 3, 22, 0, 256);
      expected.insert(expected.end(), rest.begin(), rest.end());
      BOOST_TEST((widened(*device, stack.view) == expected),
                 "packing " << static_cast<int>(packing));
    }
  }
}

TROUPE_DEVICE_CASE(fp8_scales_can_be_spread_over_smaller_blocks) {
  const auto device = make_backend(limits);
  constexpr weight_layout by_tensor{weight_format::fp8, 0, 0};
  for (const auto& [stored, layout] :
       {std::pair{by_tensor, fp8_by_row}, {fp8_by_block, fp8_by_group}}) {
    const quantized_tensor tensor(stored, 200, 384);
    const device_weights shard(*device, layout, 100, 256);
    tensor.pack(*device, {.to = shard.view, .rows = 100, .from_row = 100, .from_column = 128});
    BOOST_TEST(
        (widened(*device, shard.view) == window(tensor.dequantize(), 384, 100, 100, 128, 256)));
  }
}

TROUPE_DEVICE_CASE(a_scale_is_never_guessed) {
  const auto device = make_backend(limits);
  const quantized_tensor tensor(fp8_by_block, 256, 256);
  const auto refuses = [&](const char* why, const weight_layout& layout, std::int32_t columns,
                           pack_op op) {
    const device_weights shard(*device, layout, 256, columns);
    op.to = shard.view;
    return fails_with(why, [&] { tensor.pack(*device, op); });
  };
  BOOST_TEST(refuses("falls within a block", fp8_by_block, 256, {.rows = 128, .from_row = 64}));
  BOOST_TEST(refuses("falls within a block", fp8_by_group, 128, {.rows = 8, .from_column = 64}));
  BOOST_TEST(refuses("falls within a block", fp8_by_row, 256, {.rows = 8}));
  BOOST_TEST(refuses("starts within a block", fp8_by_block, 256, {.first_row = 64, .rows = 64}));
  BOOST_TEST(
      fails_with("blocks of 1 x 16", [] { weight_matrix::bytes(int4_by(16, false), 16, 128); }));
}

TROUPE_DEVICE_CASE(a_weight_of_nan_stays_nan) {
  const auto device = make_backend(limits);
  quantized_tensor tensor(fp8_by_row, 2, 16);
  tensor.codes[21] = 0xff;
  const auto packed = widened(*device, tensor.pack(*device).view);
  BOOST_TEST((!std::isnan(packed[5]) && std::isnan(packed[21])));

  auto values = random_bf16(1, 32);
  values[21] = to_bf16(NAN);
  const padded_matrix<bf16> from(*device, values, 16);
  for (const auto& layout : {fp8_by_row, int4_by(32, true)}) {
    const device_weights weight(*device, layout, 2, 16);
    device->quantize({.to = weight.view, .from = from.view()});
    const auto rounded = widened(*device, weight.view);
    BOOST_TEST((std::isfinite(rounded[5]) && !std::isfinite(rounded[21])), name_of(layout));
  }
}

TROUPE_DEVICE_CASE(quantising_gives_the_nearest_values) {
  constexpr std::int32_t rows = 140;
  constexpr std::int32_t columns = 200;
  const auto device = make_backend(limits);
  auto values = random_bf16(1, std::int64_t{rows} * columns, 0.02F);
  std::fill_n(values.begin(), columns, bf16{0});
  const padded_matrix<bf16> from(*device, values, columns);
  for (const auto& layout : layouts) {
    const device_weights weight(*device, layout, rows, columns);
    device->quantize({weight.view, 128, from.view().row_range(128, rows - 128)});
    device->quantize({weight.view, 0, from.view().row_range(0, 128)});
    const auto actual = widened(*device, weight.view);
    const auto width = layout.scale_columns == 0 ? columns : layout.scale_columns;
    double worst = 0;  // In half steps of the format.
    for (std::int32_t row = 0; row < rows; row += layout.scale_rows) {
      for (std::int32_t column = 0; column < columns; column += width) {
        const auto across = std::min(width, columns - column);
        const auto block =
            window(values, columns, row, std::min(layout.scale_rows, rows - row), column, across);
        const auto [least, most] = std::minmax_element(block.begin(), block.end());
        const double largest = std::max({-*least, *most, 1e-20});
        const double range =
            layout.has_zeros ? std::max(*most, 1e-20) - std::min(*least, 0.0) : 2 * largest;
        for (std::size_t at = 0; at < block.size(); ++at) {
          const double half_step = layout.format == weight_format::int4
                                       ? range / 30
                                       : std::max(std::abs(block[at]) / 16, largest / 448 / 1024);
          const double error =
              std::abs(actual[(row + at / across) * columns + column + at % across] - block[at]);
          worst = error <= worst * half_step ? worst : error / half_step;
        }
      }
    }
    // The scale and the weight are each rounded to bf16, by up to 2^-8 of 30 half steps.
    BOOST_TEST(worst <= 1 + 60.0 / 256, name_of(layout) << ": " << worst);
  }
}

TROUPE_DEVICE_CASE(products_of_ragged_shapes) {
  const auto device = make_backend(limits);
  for (const auto& layout : layouts) {
    check_products(*device, layout, 131, 8, {1, 9});
    check_products(*device, layout, 275, 328, {1, 2, 3, 4, 5, 8, 17, 33, 70, 203});
    check_products(*device, layout, 72, 4616, {1, 3, 20});
  }
}

TROUPE_DEVICE_CASE(inputs_may_be_of_any_size) {
  const auto device = make_backend(limits);
  for (const auto& layout : {with_fp8_inputs(fp8_by_block), int4_by(32, true)}) {
    for (const float deviation : {1e-12F, 1e12F}) {
      check_products(*device, layout, 48, 264, {1, 9, 132, 260}, deviation);
    }
  }
}

TROUPE_DEVICE_CASE(mlps_match_the_reference) {
  const auto device = make_backend(limits);
  for (const auto& layout : {with_fp8_inputs(fp8_by_block), with_fp8_inputs(fp8_by_row),
                             with_fp8_inputs(fp8_by_group), int4_by(32, true)}) {
    check_mlps(*device, layout, 336, 400, {1, 2, 3, 7, 31, 64, 65, 131, 132});
    check_mlps(*device, layout, 72, 136, {1, 20, 140});
  }
}

TROUPE_GPU_CASE(wide_mlps_match_the_reference) {
  const auto device = make_backend(limits);
  for (const auto& layout : {with_fp8_inputs(fp8_by_row), int4_by(32, true)}) {
    check_mlps(*device, layout, 80, 17408, {1, 20, 132});
  }
  check_mlps(*device, with_fp8_inputs(fp8_by_block), 144, 144, {2050});
}

TROUPE_DEVICE_CASE(pieces_give_what_they_give_alone) {
  constexpr std::int32_t inputs = 1160;
  const auto device = make_backend(limits);
  const padded_matrix<bf16> small(*device, random_bf16(3, 24 * inputs), inputs);
  for (const auto& layout : {fp8_by_block, int4_by(32, true)}) {
    const auto large = quantized_tensor(layout, 256, inputs).pack(*device);
    const std::array<weight_matrix, 2> pieces{large.view, small.view()};
    device->reserve_linear(large.view);
    for (const std::int32_t rows : {1, 2, 3, 8, 13, 64, 70, 260}) {
      BOOST_TEST_INFO_SCOPE(rows << " rows, " << name_of(layout));
      const auto values = random_bf16(rows, std::int64_t{rows} * inputs);
      const padded_matrix<bf16> in(*device, values, inputs);
      const padded_matrix<bf16> together(*device, rows, 280);
      const padded_matrix<bf16> alone(*device, rows, 280);
      device->stacked_linear({together.view(), in.view(), pieces});
      device->linear({alone.view().column_range(0, 256), in.view(), large.view});
      const auto actual = together.download();
      BOOST_TEST(
          (window(actual, 280, 0, rows, 0, 256) == window(alone.download(), 280, 0, rows, 0, 256)));
      const auto expected = reference::linear(values, small.download(), inputs);
      BOOST_TEST(relative_error(window(actual, 280, 0, rows, 256, 24), expected) <=
                 allowed_error_ratio * reference::rounding_error(expected));
    }
  }
}

TROUPE_GPU_CASE(a_padded_product_gives_the_rows_of_a_whole_one) {
  constexpr std::int32_t outputs = 272, inputs = 648, whole = 260;
  const auto device = make_backend(limits);
  const padded_matrix<bf16> in(*device, random_bf16(1, whole * inputs), inputs);
  for (const auto& layout : {with_fp8_inputs(fp8_by_block), with_fp8_inputs(fp8_by_row)}) {
    const auto weight = quantized_tensor(layout, outputs, inputs).pack(*device);
    device->reserve_linear(weight.view);
    const auto multiply = [&](std::int32_t rows) {
      const padded_matrix<bf16> out(*device, whole, outputs);
      device->linear({out.view().row_range(0, rows), in.view().row_range(0, rows), weight.view,
                      /*padded=*/true});
      return out.download();
    };
    for (std::int32_t rows = whole - padded_token_step + 1; rows < whole; ++rows) {
      const auto actual = window(multiply(rows), outputs, 0, rows, 0, outputs);
      BOOST_TEST((actual == window(multiply(whole), outputs, 0, rows, 0, outputs)));
    }
  }
}

TROUPE_GPU_CASE(tiles_of_every_height) {
  const auto device = make_backend(limits);
  for (const auto& layout : {with_fp8_inputs(fp8_by_group), int4_by(32, true)}) {
    // With fewer outputs, FP8 would take the kernel for narrow products.
    check_products(*device, layout, 4360, 264,
                   {8,   15,  24,  31,  40,  47,  56,  63,  72,  79,  88,  95, 104,
                    111, 120, 127, 136, 143, 152, 160, 161, 190, 220, 256, 321});
  }
}

TROUPE_GPU_CASE(narrow_products_of_several_tiles) {
  const auto device = make_backend(limits);
  for (const auto& layout : {with_fp8_inputs(fp8_by_block), with_fp8_inputs(fp8_by_row)}) {
    check_products(*device, layout, 272, 1160, {65, 128, 129, 203, 256});
  }
}

TROUPE_GPU_CASE(large_products) {
  const auto device = make_backend(limits);
  for (const auto& layout : {fp8_by_block, with_fp8_inputs(fp8_by_block),
                             with_fp8_inputs(fp8_by_row), int4_by(32, true)}) {
    check_products(*device, layout, 12576, 648, {1, 4, 7, 17, 64, 130});
    check_products(*device, layout, 40000, 136, {2, 30, 70});
    check_products(*device, layout, 1040, 4616, {2, 9, 50});
    check_products(*device, layout, 5128, 3208, {1, 3, 8});
    check_products(*device, layout, 3000, 1160, {2, 4, 5});
    check_products(*device, layout, 272, 648, {513, 1024, 2051});
  }
}

}  // namespace troupe::testing
