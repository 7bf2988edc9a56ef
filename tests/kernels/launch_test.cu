// This file is compiled for sm_80 only, whatever the GPU.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/numerics.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

__global__ void copy_values(bf16* to, const bf16* from) {
  kernels::cuda::await_inputs();
  to[threadIdx.x] = from[threadIdx.x];
}

}  // namespace

TROUPE_GPU_CASE(a_kernel_built_for_an_older_gpu_waits_for_its_inputs) {
  constexpr std::int32_t inputs = 1 << 18;  // The product takes long, but fills few blocks.
  constexpr std::int32_t outputs = 32;
  const auto device = make_backend({.tokens = 1, .sequences = 1});
  const auto& on = dynamic_cast<kernels::cuda::cuda_backend&>(*device).on();
  BOOST_TEST(!on.may_start_early(reinterpret_cast<const void*>(copy_values)));

  const device_array<bf16> in(*device, random_bf16(1, inputs));
  const device_array<bf16> weight(*device, random_bf16(2, std::int64_t{outputs} * inputs));
  for (int time = 0; time < 4; ++time) {
    const device_array<bf16> product(*device, outputs);
    const device_array<bf16> copy(*device, outputs);
    device->linear({product.as_matrix(outputs), in.as_matrix(inputs), weight.as_matrix(inputs)});
    kernels::cuda::launch(on, copy_values, {1, outputs}, copy.data(), product.data());
    BOOST_TEST((widen(copy.download()) == widen(product.download())));
  }
}

}  // namespace troupe::testing
