// Times operations on the device, for the kernel benchmarks.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "troupe/kernels/backend.hpp"

namespace troupe::testing {

/// The median time of `operation(i)`, in microseconds, with `calls` of them (i from 0) recorded
/// back to back in one graph. Use i to rotate among inputs that together exceed the L2 cache.
double median_us(kernels::backend& device, std::int32_t calls,
                 const std::function<void(std::int32_t)>& operation);

struct benchmark_arguments {
  std::vector<std::string> words;

  bool has(std::string_view flag) const;
  /// The arguments that are not flags, or `usual` if there are none.
  std::vector<std::int32_t> numbers_or(const std::vector<std::int32_t>& usual) const;
};

/// A benchmark's `main`. It is skipped without a GPU. `--portable` leaves out the Hopper kernels.
int run_benchmark(int argc, char** argv, const kernels::step_limits& limits,
                  void (*run)(kernels::backend&, const benchmark_arguments&));

}  // namespace troupe::testing
