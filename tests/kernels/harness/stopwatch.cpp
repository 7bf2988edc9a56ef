#include "troupe/tests/kernels/harness/stopwatch.hpp"

#include <algorithm>
#include <cstdio>
#include <future>

namespace troupe::testing {

double median_us(kernels::backend& device, std::int32_t calls,
                 const std::function<void(std::int32_t)>& operation) {
  constexpr int warm_ups = 3;
  constexpr int repeats = 11;
  static std::int64_t shape = 0;
  ++shape;
  // All repeats are queued at once, so that the device never waits for a launch.
  std::vector<std::promise<kernels::step_outcome>> outcomes(warm_ups + repeats);
  for (auto& outcome : outcomes) {
    device.begin_step();
    device.run_recorded(shape, [&] {
      for (std::int32_t call = 0; call < calls; ++call) {
        operation(call);
      }
    });
    device.end_step([&outcome](const kernels::step_outcome& done) { outcome.set_value(done); });
  }
  std::vector<std::int64_t> times;
  std::optional<error> failed;
  for (auto& outcome : outcomes) {
    const auto done = outcome.get_future().get();
    times.push_back(done.device_us);
    failed = failed ? failed : done.error;
  }
  if (failed) {
    throw failure(failed->code, failed->message);
  }
  std::sort(times.begin() + warm_ups, times.end());
  return static_cast<double>(times[warm_ups + repeats / 2]) / calls;
}

bool benchmark_arguments::has(std::string_view flag) const {
  return std::find(words.begin(), words.end(), flag) != words.end();
}

std::vector<std::int32_t> benchmark_arguments::numbers_or(
    const std::vector<std::int32_t>& usual) const {
  std::vector<std::int32_t> numbers;
  for (const auto& word : words) {
    if (!word.starts_with("--")) {
      numbers.push_back(std::stoi(word));
    }
  }
  return numbers.empty() ? usual : numbers;
}

int run_benchmark(int argc, char** argv, const kernels::step_limits& limits,
                  void (*run)(kernels::backend&, const benchmark_arguments&)) try {
  if (const auto reason = kernels::cuda_unavailable_reason()) {
    std::fprintf(stderr, "skipped: %s\n", reason->c_str());
    return 0;
  }
  const benchmark_arguments arguments{{argv + 1, argv + argc}};
  run(*kernels::make_cuda_backend(limits, {.portable_kernels = arguments.has("--portable")}),
      arguments);
  return 0;
} catch (const std::exception& thrown) {
  std::fprintf(stderr, "%s\n", thrown.what());
  return 1;
}

}  // namespace troupe::testing
