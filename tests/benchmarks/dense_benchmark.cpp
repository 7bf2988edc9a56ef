// Times the dense and sampling operations at Kimi-Linear-48B's shapes, and a plain copy.
#include <deque>

#include <fmt/format.h>

#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/numerics.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr std::int32_t hidden = 2304;
constexpr std::int32_t vocabulary = 163840;
constexpr std::int32_t max_rows = 8192;
constexpr std::int32_t max_sequences = 256;
constexpr std::int32_t widest = 18432;

class dense_benchmark {
public:
  explicit dense_benchmark(backend& device) : device_(device) {
    device.fill_random({weights_.as_matrix(hidden), 1, 0, hidden, 0.02F});
    device.fill_random({in_.as_matrix(widest), 2, 0, widest, 1});
    device.fill(residual_.data(), 0, residual_.bytes());
    device.reserve_sampling(vocabulary);
  }

  void copy() {
    const auto half = weights_.size() / 2;
    const device_array<bf16> target(device_, half);
    const double us = median_us(device_, 4, [&](std::int32_t call) {
      device_.copy(target.data(), weights_.data() + call % 2 * half, target.bytes());
    });
    report("copy", fmt::format("{} MB", target.bytes() / 1000000), us, 2 * target.bytes(), 0);
  }

  void linear(std::int32_t rows, std::int32_t outputs, std::int32_t inputs) {
    const double us = median_us(device_, rows > max_sequences ? 2 : 16, [&](std::int32_t /*call*/) {
      device_.linear(
          {rows_of(out_, rows, outputs), rows_of(in_, rows, inputs), next_weight(outputs, inputs)});
    });
    report_product("linear", rows, outputs, inputs, us);
  }

  void logits(std::int32_t rows) {
    const double us = median_us(device_, 2, [&](std::int32_t /*call*/) { compute_logits(rows); });
    report_product("logits", rows, vocabulary, hidden, us);
  }

  void add_norm(std::int32_t rows) {
    const double us = median_us(device_, 16, [&](std::int32_t /*call*/) { normalize(rows); });
    report("add_norm", fmt::format("{} rows", rows), us, std::int64_t{12} * rows * hidden, 0);
  }

  /// Norm, projection, a small kernel and a second projection: half a layer of a decode step.
  void chain(std::int32_t rows, std::int32_t outputs, std::int32_t inner) {
    const double us = median_us(device_, 16, [&](std::int32_t /*call*/) {
      const auto projected = rows_of(in_, 2 * rows, outputs).row_range(rows, rows);
      normalize(rows);
      device_.linear({projected, rows_of(out_, rows, hidden), next_weight(outputs, hidden)});
      device_.activate({rows_of(out_, rows, inner), projected});
      device_.linear(
          {rows_of(in_, rows, hidden), rows_of(out_, rows, inner), next_weight(hidden, inner)});
    });
    report_product("dense_chain", rows, outputs + inner, hidden, us);
  }

  void sample(std::int32_t rows, const char* name, float temperature, std::int32_t top_k,
              float top_p) {
    constexpr std::int32_t calls = 8;
    compute_logits(rows);
    std::deque<device_table<sampler_row>> tables;
    for (std::int32_t call = 0; call < calls; ++call) {
      std::vector<sampler_row> samplers(rows);
      for (std::int32_t row = 0; row < rows; ++row) {
        samplers[row] = {seat_id(row), call * rows + row, 1, temperature, top_k, top_p};
      }
      tables.emplace_back(device_, samplers);
    }
    const double us = median_us(device_, calls, [&](std::int32_t call) {
      device_.sample({tokens_.data(), rows_of(logits_, rows, vocabulary), tables[call].view(),
                      nullptr, seats_.data()});
    });
    report("sample", fmt::format("{} rows, {}", rows, name), us,
           std::int64_t{4} * rows * vocabulary, 0);
  }

  /// Scores the tokens that `sample` last drew.
  void score(std::int32_t rows, std::int32_t alternatives) {
    const device_array<float> logprobs(device_, rows);
    const device_array<token_logprob> top(device_, std::int64_t{rows} * alternatives);
    const double us = median_us(device_, 4, [&](std::int32_t /*call*/) {
      device_.score({logprobs.data(), rows_of(top, rows, alternatives),
                     rows_of(logits_, rows, vocabulary), tokens_.data()});
    });
    report("score", fmt::format("{} rows, top {}", rows, alternatives), us,
           std::int64_t{4} * rows * vocabulary, 0);
  }

private:
  template <class T>
  static matrix<T> rows_of(const device_array<T>& array, std::int32_t rows, std::int32_t columns) {
    return {array.data(), rows, columns, columns};
  }

  static void report(const char* kernel, const std::string& shape, double us, std::int64_t bytes,
                     std::int64_t flops) {
    fmt::print(R"({{"kernel": "{}", "shape": "{}", "us": {:.2f}, "bytes": {}, "flops": {}}})"
               "\n",
               kernel, shape, us, bytes, flops);
  }

  static void report_product(const char* kernel, std::int64_t rows, std::int64_t outputs,
                             std::int64_t inputs, double us) {
    report(kernel, fmt::format("{} x [{}, {}]", rows, outputs, inputs), us,
           2 * (outputs * inputs + rows * (outputs + inputs)), 2 * rows * outputs * inputs);
  }

  /// Walks through the weights, so that none is still in the cache.
  matrix<const bf16> next_weight(std::int32_t outputs, std::int32_t inputs) {
    const auto size = std::int64_t{outputs} * inputs;
    used_ = used_ + size > weights_.size() ? size : used_ + size;
    return {weights_.data() + used_ - size, outputs, inputs, inputs};
  }

  void normalize(std::int32_t rows) {
    device_.add_norm({rows_of(out_, rows, hidden), rows_of(residual_, rows, hidden),
                      rows_of(in_, rows, hidden), norm_.data(), 1e-5F});
  }

  void compute_logits(std::int32_t rows) {
    device_.logits({rows_of(logits_, rows, vocabulary), rows_of(in_, rows, hidden),
                    next_weight(vocabulary, hidden)});
  }

  backend& device_;
  device_array<bf16> weights_{device_, std::int64_t{2} * vocabulary* hidden};
  std::int64_t used_ = 0;
  device_array<bf16> in_{device_, std::int64_t{max_rows} * widest};
  device_array<bf16> out_{device_, std::int64_t{max_rows} * widest};
  device_array<float> residual_{device_, std::int64_t{max_rows} * hidden};
  device_array<float> norm_{device_, random_floats(3, hidden, 0.1F, 1)};
  device_array<float> logits_{device_, std::int64_t{max_sequences} * vocabulary};
  device_array<token_id> tokens_{device_, max_sequences};
  device_array<seat_state> seats_{device_, max_sequences};
};

void run_all(backend& device, const benchmark_arguments& /*arguments*/) {
  dense_benchmark benchmark(device);
  benchmark.copy();
  for (const std::int32_t rows : {1, 8, 17, 64, max_sequences, max_rows}) {
    benchmark.linear(rows, 12576, hidden);
    benchmark.linear(rows, hidden, 4096);
  }
  benchmark.add_norm(1);
  benchmark.add_norm(max_rows);
  for (const std::int32_t rows : {1, max_sequences}) {
    benchmark.logits(rows);
    benchmark.sample(rows, "greedy", 0, 0, 1);
    benchmark.sample(rows, "top-p 0.9", 0.8F, 0, 0.9F);
    benchmark.sample(rows, "top-k 50, top-p 0.9", 0.8F, 50, 0.9F);
    benchmark.score(rows, 0);
    benchmark.score(rows, 20);
  }
  benchmark.chain(1, 12576, 4096);
  benchmark.chain(1, 6720, 3360);
  benchmark.chain(1, widest, widest / 2);
}

}  // namespace
}  // namespace troupe::testing

int main(int argc, char** argv) {
  using namespace troupe::testing;
  return run_benchmark(argc, argv, {max_rows, max_sequences}, run_all);
}
