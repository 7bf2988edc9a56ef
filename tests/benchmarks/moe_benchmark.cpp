// The whole mixture of experts at the 48B shapes: routing, both products and the final sum.
// "moe_routed" leaves out the shared expert, as the library's grouped product does.
// Usage: moe_benchmark [TOKENS...]
#include <numeric>
#include <string>

#include <fmt/core.h>

#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"
#include "troupe/tests/kernels/reference/moe.hpp"

using namespace troupe::kernels;
using namespace troupe::testing;

namespace {

constexpr moe_shape shape{.hidden = 2304, .inner = 1024, .routed = 256, .shared = 1, .top_k = 8};
constexpr std::int64_t matrix_size = std::int64_t{shape.hidden} * shape.inner;
/// Calls rotate among layers, so that none finds its router or shared expert in the cache.
constexpr std::int32_t layer_count = 4;

struct layer {
  layer(backend& device, const moe_model& model)
      : router(device, model.router),
        bias(device, std::vector<float>(shape.routed)),
        gate_up(device, 2 * matrix_size * (shape.routed + shape.shared)),
        down(device, matrix_size * (shape.routed + shape.shared)) {
    for (std::int32_t expert = 0; expert < shape.routed + shape.shared; ++expert) {
      device.fill_random(model.fill_gate_up(gate_up.data(), expert));
      device.fill_random(model.fill_down(down.data(), expert));
    }
  }

  moe_weights weights(const moe_shape& used) const {
    return {used, router.as_matrix(shape.hidden), bias.data(), gate_up.as_matrix(shape.hidden),
            down.as_matrix(shape.inner)};
  }

  device_array<bf16> router;
  device_array<float> bias;
  device_array<bf16> gate_up;
  device_array<bf16> down;
};

void measure(backend& device, const std::vector<layer>& layers, std::int32_t tokens,
             std::int32_t shared) {
  auto used = shape;
  used.shared = shared;
  const std::int32_t calls = tokens < 32 ? 8 * layer_count : layer_count;
  const device_array<bf16> in(device, std::int64_t{calls} * tokens * shape.hidden);
  const device_array<bf16> out(device, std::int64_t{tokens} * shape.hidden);
  const device_array<std::int32_t> distinct(device, calls);
  const auto inputs = in.as_matrix(shape.hidden);
  device.fill_random({inputs, 99, 0, shape.hidden, 1});
  const double us = median_us(device, calls, [&](std::int32_t call) {
    device.moe({out.as_matrix(shape.hidden), inputs.row_range(call * tokens, tokens),
                layers[call % layer_count].weights(used), distinct.data() + call});
  });
  const auto counts = distinct.download();
  const double experts = std::accumulate(counts.begin(), counts.end(), 0.0) / calls;
  const double router_size = 1.0 * shape.routed * shape.hidden;
  const double bytes = sizeof(bf16) * ((experts + shared) * 3 * matrix_size + router_size +
                                       2.0 * tokens * shape.hidden);
  const double flops = 2.0 * tokens * (3.0 * matrix_size * (shape.top_k + shared) + router_size);
  fmt::print(R"({{"kernel": "{}", "shape": "{} tokens", "us": {:.1f}, "bytes": {:.0f}, )"
             R"("flops": {:.0f}, "distinct_experts": {:.1f}}})"
             "\n",
             shared > 0 ? "moe" : "moe_routed", tokens, us, bytes, flops, experts);
}

void run_all(backend& device, const benchmark_arguments& arguments) {
  device.reserve_moe(shape);
  const moe_model model(shape);
  std::vector<layer> layers;
  layers.reserve(layer_count);
  for (std::int32_t index = 0; index < layer_count; ++index) {
    layers.emplace_back(device, model);
  }
  for (const auto tokens : arguments.numbers_or({1, 32, 256, 8192})) {
    measure(device, layers, tokens, 0);
    measure(device, layers, tokens, shape.shared);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_benchmark(argc, argv, {.tokens = 32768, .sequences = 1}, run_all);
}
