// The CPU's products, in each instruction set. Those that this processor lacks are skipped.
#include "troupe/kernels/cpu/matmul.hpp"

#include <algorithm>
#include <cmath>

#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/numerics.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"
#include "troupe/tests/kernels/reference/dense.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;
using kernels::cpu::instruction_set;

constexpr step_limits limits{.tokens = 512, .sequences = 16};

/// A float sum gathers a rounding of 2^-24 at each of its terms.
void check_summed(const std::vector<float>& actual, const std::vector<double>& expected,
                  std::int32_t terms) {
  BOOST_TEST(relative_error(widen(actual), expected) <= 0x1p-22 * std::sqrt(terms));
}

/// The rows are those of every tile's height, and those around each change of kernel.
void check_products(backend& host, instruction_set set, std::int32_t outputs, std::int32_t inputs) {
  const auto weights = random_bf16(1, std::int64_t{outputs} * inputs);
  const padded_matrix weight(host, weights, inputs);
  for (const std::int32_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 17, 24, 25, 33, 49, 200}) {
    BOOST_TEST_INFO_SCOPE(rows << " rows by [" << outputs << ", " << inputs << "]");
    const auto values = random_bf16(2, std::int64_t{rows} * inputs);
    const padded_matrix in(host, values, inputs);
    const padded_matrix<float> wide(host, rows, outputs);
    const padded_matrix<bf16> narrow(host, rows, outputs);
    kernels::cpu::matmul(wide.view(), in.view(), weight.view(), set);
    kernels::cpu::matmul(narrow.view(), in.view(), weight.view(), set);
    const auto sums = wide.download();
    check_summed(sums, reference::linear(values, weights, inputs), inputs);
    std::vector<bf16> rounded(sums.size());
    std::ranges::transform(sums, rounded.begin(), to_bf16);
    BOOST_TEST((widen(narrow.download()) == widen(rounded)));
  }
}

/// Nor does it linger in the thread's buffers, since each product follows one with more rows.
void check_nan_stays_in_its_row_and_column(backend& host, instruction_set set) {
  constexpr std::int32_t size = 72;
  const padded_matrix weight(host, random_bf16(1, std::int64_t{size} * size), size);
  host.fill(weight.view().row(size - 1), 0xff, size * sizeof(bf16));
  for (const std::int32_t rows : {40, 7, 2}) {
    const padded_matrix in(host, random_bf16(2, std::int64_t{rows} * size), size);
    const padded_matrix<float> out(host, rows, size);
    host.fill(in.view().row(rows - 1), 0xff, size * sizeof(bf16));
    kernels::cpu::matmul(out.view(), in.view(), weight.view(), set);
    const auto values = out.download();
    for (std::int32_t at = 0; at < rows * size; ++at) {
      BOOST_TEST_REQUIRE(std::isnan(values[at]) ==
                         (at / size == rows - 1 || at % size == size - 1));
    }
  }
}

/// Adds the product with two halves of the inputs, one after the other.
void check_added_products(backend& host, instruction_set set) {
  constexpr std::int32_t outputs = 128;
  constexpr std::int32_t inputs = 37;
  const auto weights = random_bf16(1, std::int64_t{outputs} * inputs);
  std::vector<bf16> transposed(weights.size());
  for (std::size_t at = 0; at < weights.size(); ++at) {
    transposed[at % inputs * outputs + at / inputs] = weights[at];
  }
  const padded_matrix right(host, transposed, outputs);
  for (const std::int32_t rows : {4, 17}) {
    const auto values = random_bf16(2, std::int64_t{rows} * inputs);
    const auto wide = widen(values);
    const padded_matrix left(host, std::vector<float>(wide.begin(), wide.end()), inputs);
    const padded_matrix out(host, std::vector<float>(std::int64_t{rows} * outputs), outputs);
    for (const auto& [first, count] : {std::pair{0, 20}, {20, inputs - 20}}) {
      kernels::cpu::add_product(out.view(), left.view().column_range(first, count),
                                right.view().row_range(first, count), set);
    }
    check_summed(out.download(), reference::linear(values, weights, inputs), inputs);
  }
}

void check_all(instruction_set set) {
  const auto host = make_cpu(limits);
  check_products(*host, set, 2, 8);
  check_products(*host, set, 77, 216);
  check_products(*host, set, 128, 576);
  check_products(*host, set, 49, 1000);
  check_nan_stays_in_its_row_and_column(*host, set);
  check_added_products(*host, set);
}

auto needs(instruction_set set) {
  return boost::unit_test::precondition([set](boost::unit_test::test_unit_id /*test*/) {
    boost::test_tools::assertion_result result(set <= kernels::cpu::best_instruction_set());
    result.message() << "this processor lacks the instructions";
    return result;
  });
}

}  // namespace

BOOST_AUTO_TEST_CASE(baseline) {
  check_all(instruction_set::baseline);
}

BOOST_AUTO_TEST_CASE(avx2, *needs(instruction_set::avx2)) {
  check_all(instruction_set::avx2);
}

BOOST_AUTO_TEST_CASE(avx512, *needs(instruction_set::avx512)) {
  check_all(instruction_set::avx512);
}

BOOST_AUTO_TEST_CASE(avx512_bf16, *needs(instruction_set::avx512_bf16)) {
  check_all(instruction_set::avx512_bf16);
}

BOOST_AUTO_TEST_CASE(amx, *needs(instruction_set::amx)) {
  check_all(instruction_set::amx);
}

BOOST_AUTO_TEST_CASE(any_number_of_threads_covers_the_output) {
  constexpr std::int32_t inputs = 520;
  for (const std::int32_t threads : {1, 3, 16}) {
    const auto host = make_cpu_backend(limits, threads);
    for (const auto& [rows, outputs] : {std::pair{1, 1000}, {5, 333}, {97, 70}, {401, 200}}) {
      BOOST_TEST_INFO_SCOPE(threads << " threads, " << rows << " rows, " << outputs << " outputs");
      const auto weights = random_bf16(1, std::int64_t{outputs} * inputs);
      const auto values = random_bf16(2, std::int64_t{rows} * inputs);
      const padded_matrix weight(*host, weights, inputs);
      const padded_matrix in(*host, values, inputs);
      const padded_matrix<float> out(*host, rows, outputs);
      host->logits({out.view(), in.view(), weight.view()});
      check_summed(out.download(), reference::linear(values, weights, inputs), inputs);
    }
  }
}

}  // namespace troupe::testing
