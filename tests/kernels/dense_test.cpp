#include "troupe/tests/kernels/reference/dense.hpp"

#include <algorithm>
#include <cmath>

#include "troupe/kernels/random.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr step_limits limits{.tokens = 512, .sequences = 16};

void check_rounded(const std::vector<bf16>& actual, const std::vector<double>& expected) {
  BOOST_TEST(relative_error(widen(actual), expected) <=
             allowed_error_ratio * reference::rounding_error(expected));
}

/// A float sum gathers a rounding of 2^-24 at each of its terms, and tensor cores truncate.
void check_summed(const std::vector<float>& actual, const std::vector<double>& expected,
                  std::int32_t terms) {
  BOOST_TEST(relative_error(widen(actual), expected) <= 0x1p-22 * std::sqrt(terms));
}

void check_products(backend& device, std::int32_t outputs, std::int32_t inputs,
                    std::initializer_list<std::int32_t> row_counts) {
  const auto weights = random_bf16(1, std::int64_t{outputs} * inputs);
  const padded_matrix<bf16> weight(device, weights, inputs);
  for (const auto rows : row_counts) {
    BOOST_TEST_INFO_SCOPE(rows << " rows by [" << outputs << ", " << inputs << "]");
    const auto values = random_bf16(2 + rows, std::int64_t{rows} * inputs);
    const padded_matrix<bf16> in(device, values, inputs);
    const padded_matrix<bf16> narrow(device, rows, outputs);
    const padded_matrix<float> wide(device, rows, outputs);
    device.linear({narrow.view(), in.view(), weight.view()});
    device.logits({wide.view(), in.view(), weight.view()});
    const auto expected = reference::linear(values, weights, inputs);
    check_rounded(narrow.download(), expected);
    check_summed(wide.download(), expected, inputs);
  }
}

void check_add_norm(backend& device, std::int32_t rows, std::int32_t hidden, bool has_update) {
  BOOST_TEST_INFO_SCOPE(rows << " rows of " << hidden << ", update " << has_update);
  constexpr float epsilon = 0.25F;
  auto sums = random_floats(1, std::int64_t{rows} * hidden, 3);
  const auto updates = random_bf16(2, std::ssize(sums));
  const auto weights = random_floats(3, hidden, 0.3F, 1);
  const padded_matrix<float> residual(device, sums, hidden);
  const padded_matrix<bf16> update(device, updates, hidden);
  const padded_matrix<bf16> out(device, rows, hidden);
  const device_array<float> weight(device, weights);
  device.add_norm({out.view(), residual.view(), has_update ? update.view() : matrix<bf16>{},
                   weight.data(), epsilon});
  for (std::size_t at = 0; has_update && at < sums.size(); ++at) {
    sums[at] += to_float(updates[at]);
  }
  BOOST_TEST((residual.download() == sums));
  check_rounded(out.download(), reference::rms_norm(sums, weights, epsilon));
}

std::vector<double> pick_rows(const std::vector<bf16>& table, std::int64_t columns,
                              std::initializer_list<std::int32_t> rows) {
  std::vector<bf16> picked;
  for (const auto row : rows) {
    picked.insert(picked.end(), table.begin() + row * columns, table.begin() + (row + 1) * columns);
  }
  return widen(picked);
}

}  // namespace

TROUPE_DEVICE_CASE(products_of_ragged_shapes) {
  const auto device = make_backend(limits);
  check_products(*device, 131, 8, {1, 9, 40});
  check_products(*device, 203, 136, {1, 2, 3, 7, 8, 9, 12, 13, 16, 17, 193, 400});
  check_products(*device, 64, 328, {1, 5, 64});
  check_products(*device, 37, 9224, {1, 8, 16, 20});
}

TROUPE_GPU_CASE(large_products) {
  const auto device = make_backend(limits);
  check_products(*device, 12576, 2304, {1, 4, 17});
  check_products(*device, 2304, 4096, {1, 8, 16, 64});
  check_products(*device, 2304, 9216, {1, 3, 256});
  // On an H200, a streaming block takes one strip of the first, and three of the second.
  check_products(*device, 3001, 1672, {1, 4, 7});
  check_products(*device, 5121, 1672, {2, 3, 8});
}

TROUPE_DEVICE_CASE(a_norm_takes_chosen_rows_of_the_residual) {
  constexpr std::int32_t hidden = 72;
  const auto device = make_backend(limits);
  const std::vector chosen{1, 4};
  auto sums = random_floats(1, std::int64_t{5} * hidden, 3);
  const auto updates = random_bf16(2, std::int64_t{2} * hidden);
  const auto weights = random_floats(3, hidden, 0.3F, 1);
  const padded_matrix<float> residual(*device, sums, hidden);
  const padded_matrix<bf16> update(*device, updates, hidden);
  const padded_matrix<bf16> out(*device, 2, hidden);
  const device_array<float> weight(*device, weights);
  const device_array<std::int32_t> rows(*device, chosen);
  device->add_norm(
      {out.view(), residual.view(), update.view(), weight.data(), 0.25F, nullptr, rows.data()});
  std::vector<float> normed;
  for (std::size_t at = 0; at < updates.size(); ++at) {
    normed.push_back(sums[std::size_t{hidden} * chosen[at / hidden] + at % hidden] +=
                     to_float(updates[at]));
  }
  BOOST_TEST((residual.download() == sums));
  check_rounded(out.download(), reference::rms_norm(normed, weights, 0.25F));
}

TROUPE_DEVICE_CASE(a_row_of_nan_spoils_no_other) {
  constexpr std::int32_t size = 72;
  const auto device = make_backend(limits);
  const padded_matrix<bf16> weight(*device, random_bf16(1, std::int64_t{size} * size), size);
  for (const std::int32_t rows : {3, 30}) {
    const padded_matrix<bf16> in(*device, random_bf16(2, std::int64_t{rows} * size), size);
    const padded_matrix<float> out(*device, rows, size);
    device->fill(in.view().row(1), 0xff, size * sizeof(bf16));
    device->logits({out.view(), in.view(), weight.view()});
    const auto values = out.download();
    for (std::size_t at = 0; at < values.size(); ++at) {
      BOOST_TEST_REQUIRE(std::isnan(values[at]) == (at / size == 1));
    }
  }
}

TROUPE_DEVICE_CASE(add_norm_updates_the_residual_and_normalises_it) {
  const auto device = make_backend(limits);
  for (const std::int32_t hidden : {8, 136, 2304, 8200}) {
    check_add_norm(*device, 1, hidden, true);
    check_add_norm(*device, 19, hidden, true);
    check_add_norm(*device, 3, hidden, false);
  }
}

TROUPE_DEVICE_CASE(add_norm_takes_two_updates_and_a_bias) {
  const auto device = make_backend(limits);
  for (const std::int32_t hidden : {136, 8200}) {
    const auto updates = random_bf16(1, std::int64_t{2} * hidden);
    const auto floats = random_floats(2, hidden);
    const padded_matrix residual(*device, floats, hidden);
    const padded_matrix update(*device, updates, 2 * hidden);
    const padded_matrix<bf16> out(*device, 1, hidden);
    const device_array weight_and_bias(*device, floats);
    device->add_norm({out.view(), residual.view(), update.view(), weight_and_bias.data(), 0,
                      weight_and_bias.data()});
    std::vector<float> sums(hidden);
    for (std::int32_t at = 0; at < hidden; ++at) {
      sums[at] = 2 * floats[at] + to_float(updates[at]) + to_float(updates[hidden + at]);
    }
    check_summed(residual.download(), widen(sums), 4);
    check_rounded(out.download(), reference::rms_norm(sums, floats, 0));
  }
}

TROUPE_DEVICE_CASE(activations_cope_with_large_values_and_keep_nan) {
  constexpr std::int32_t rows = 21;
  const auto device = make_backend(limits);
  for (const auto& form : {activation{}, {.gated = false}, {true, 1.7F, 0.3F, 1, 1.5F}}) {
    for (const auto& [width, deviation] : {std::pair{24, 1.0F}, {1032, 1.0F}, {1032, 100.0F}}) {
      const auto columns = form.halves() * width;
      const auto values = random_bf16(1, std::int64_t{rows} * columns, deviation);
      const padded_matrix<bf16> out(*device, rows, width);
      const padded_matrix given(*device, values, columns);
      device->activate({out.view(), given.view(), form});
      check_rounded(out.download(), reference::activate(form, widen(values), width));
      const padded_matrix<bf16> poison(*device, rows, columns);
      device->activate({out.view(), poison.view(), form});
      BOOST_TEST(std::isnan(to_float(out.download().back())));
    }
  }
}

TROUPE_DEVICE_CASE(an_mlp_is_right_whichever_kernels_it_gets) {
  constexpr std::int32_t hidden = 328;
  constexpr std::int32_t inner = 4360;
  const auto device = make_backend(limits);
  for (const auto& form : {activation{true, 1.7F, 0.3F, 1, 1.5F}, {.gated = false}}) {
    const auto first = random_bf16(1, std::int64_t{form.halves()} * inner * hidden, 0.06F);
    const auto second = random_bf16(2, std::int64_t{hidden} * inner, 0.02F);
    const padded_matrix gate_up(*device, first, hidden);
    const padded_matrix down(*device, second, inner);
    const std::array<weight_matrix, 2> weights{gate_up.view(), down.view()};
    for (const std::int32_t rows : {1, 5, 9, 30, 64, 65}) {
      BOOST_TEST_INFO_SCOPE(rows << " rows, gated " << form.gated);
      const auto values = random_bf16(3, std::int64_t{rows} * hidden);
      const padded_matrix in(*device, values, hidden);
      const padded_matrix<bf16> projected(*device, rows, form.halves() * inner);
      const padded_matrix<bf16> activations(*device, rows, inner);
      const padded_matrix<bf16> out(*device, rows, hidden);
      device->mlp({out.view(), in.view(), std::span(weights).first(1), std::span(weights).last(1),
                   projected.view(), activations.view(), form});
      auto sums = reference::linear(values, first, hidden);
      const auto precise = reference::activate(form, sums, inner);
      std::ranges::transform(sums, sums.begin(), through_bf16);
      auto rounded = reference::activate(form, sums, inner);
      std::ranges::transform(rounded, rounded.begin(), through_bf16);
      BOOST_TEST(relative_error(widen(activations.download()), precise) <=
                 allowed_error_ratio * relative_error(rounded, precise));
      check_rounded(out.download(), reference::linear(activations.download(), second, inner));
    }
  }
}

TROUPE_DEVICE_CASE(rows_are_embedded_and_selected) {
  const auto device = make_backend(limits);
  for (const std::int32_t hidden : {136, 8200}) {
    const auto values = random_bf16(1, std::int64_t{10} * hidden);
    const auto expected = pick_rows(values, hidden, {9, 4, 0});
    const padded_matrix<bf16> table(*device, values, hidden);

    const device_array<token_source> sources(
        *device, {{.token = 9},
                  {.from_seat = true, .token = 1, .seat = seat_id(2), .ahead = 1},
                  {.token = 0}});
    const device_array<seat_state> seats(*device, {{{7, 7}}, {{7, 7}}, {{7, 4}}});
    const padded_matrix<float> embedded(*device, 3, hidden);
    device->embed({embedded.view(), table.view(), sources.data(), seats.data()});
    BOOST_TEST((widen(embedded.download()) == expected));

    device->embed({embedded.view(), table.view().row_range(1, 8), sources.data(), seats.data(), 1});
    std::vector<double> of_shard(expected.size());
    std::copy_n(expected.begin() + hidden, hidden, of_shard.begin() + hidden);
    BOOST_TEST((widen(embedded.download()) == of_shard));

    const device_array<std::int32_t> rows(*device, {9, 4, 0});
    const padded_matrix<bf16> selected(*device, 3, hidden);
    device->select_rows({selected.view(), table.view(), rows.data()});
    BOOST_TEST((widen(selected.download()) == expected));
  }
}

TROUPE_DEVICE_CASE(a_random_shard_holds_the_values_of_the_whole) {
  constexpr std::int32_t columns = 4099;
  constexpr std::int64_t first = std::int64_t{5} << 32U;
  constexpr std::int64_t stride = 10000;
  const auto device = make_backend(limits);
  const padded_matrix<bf16> out(*device, 5, columns);
  device->fill_random({out.view(), 7, first, stride, 0.02F});
  std::vector<bf16> expected(std::int64_t{5} * columns);
  for (std::int64_t at = 0; at < std::ssize(expected); ++at) {
    expected[at] = to_bf16(random_weight(7, first + at / columns * stride + at % columns) * 0.02F);
  }
  BOOST_TEST((widen(out.download()) == widen(expected)));
}

TROUPE_DEVICE_CASE(operations_without_rows_do_nothing) {
  const auto device = make_backend(limits);
  device->fill_random({});
  device->embed({});
  device->add_norm({});
  device->linear({});
  device->logits({});
  device->activate({});
  device->select_rows({});
  device->sample({});
  device->score({});
  BOOST_CHECK_NO_THROW(device->synchronize());
}

}  // namespace troupe::testing
