// Times one thread's products in each instruction set that the processor has, with the weights
// coming from memory. The arguments are numbers of rows. A figure is the processor time for 256 MiB
// of weights in milliseconds: the median of turns in which all cases alternate.
#include <algorithm>
#include <array>
#include <ctime>

#include <fmt/format.h>

#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;
using cpu::instruction_set;

constexpr std::array set_names{"baseline", "avx2", "avx512", "avx512_bf16", "amx"};
constexpr std::int32_t turns = 7;
constexpr std::int64_t reported_weights = std::int64_t{128} << 20;
constexpr std::int64_t all_weights = 4 * reported_weights;  // More than any cache holds.

double thread_ms() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e3 + static_cast<double>(now.tv_nsec) / 1e6;
}

class matmul_benchmark {
public:
  explicit matmul_benchmark(backend& host) : host_(host), weights_(host, all_weights) {
    host.fill_random({weights_.as_matrix(4096), 1, 0, 4096, 0.02F});
  }

  void print_table(std::int32_t outputs, std::int32_t inputs,
                   const std::vector<std::int32_t>& row_counts) {
    const auto sets = static_cast<std::size_t>(cpu::best_instruction_set()) + 1;
    std::vector<std::array<double, turns>> times(sets * row_counts.size());
    for (std::int32_t turn = 0; turn < turns; ++turn) {
      for (std::size_t at = 0; at < times.size(); ++at) {
        times[at][turn] = time(static_cast<instruction_set>(at / row_counts.size()),
                               row_counts[at % row_counts.size()], outputs, inputs);
      }
    }
    fmt::print("{:<20}{:>8}", fmt::format("[{}, {}], rows", outputs, inputs),
               fmt::join(row_counts, ""));
    for (std::size_t at = 0; at < times.size(); ++at) {
      if (at % row_counts.size() == 0) {
        fmt::print("\n{:<20}", set_names.at(at / row_counts.size()));
      }
      std::ranges::sort(times[at]);
      fmt::print("{:>8.1f}", times[at][turns / 2]);
    }
    fmt::print("\n");
  }

private:
  double time(instruction_set set, std::int32_t rows, std::int32_t outputs, std::int32_t inputs) {
    const device_array<bf16> in(host_, std::int64_t{rows} * inputs);
    const device_array<bf16> out(host_, std::int64_t{rows} * outputs);
    host_.fill_random({in.as_matrix(inputs), 2, 0, inputs, 1});
    const auto size = std::int64_t{outputs} * inputs;
    const auto calls = ceil_div(reported_weights / 16 / ceil_div(rows, 8), size);
    const double start = thread_ms();
    for (std::int64_t call = 0; call < calls; ++call, next_ += size) {
      next_ = next_ + size > all_weights ? 0 : next_;
      cpu::matmul(out.as_matrix(outputs), in.as_matrix(inputs),
                  {weights_.data() + next_, outputs, inputs, inputs}, set);
    }
    return (thread_ms() - start) * reported_weights / static_cast<double>(calls * size);
  }

  backend& host_;
  device_array<bf16> weights_;
  std::int64_t next_ = 0;
};

}  // namespace
}  // namespace troupe::testing

int main(int argc, char** argv) {
  using namespace troupe;
  const testing::benchmark_arguments arguments{{argv + 1, argv + argc}};
  const auto rows = arguments.numbers_or({1, 2, 3, 4, 6, 8, 16, 32, 128});
  const auto host = kernels::make_cpu_backend({}, 0);
  testing::matmul_benchmark benchmark(*host);
  benchmark.print_table(384, 576, rows);
  benchmark.print_table(256, 4096, rows);
}
