// Launching kernels so that each one's start overlaps its predecessor's end.
//
// On Hopper a kernel may begin while those before it still run (programmatic dependent launch).
// Every thread block must therefore call `await_inputs()`, also one that has nothing to do, and
// before that may only read weights and the tables that the host uploaded: no other loads, no
// stores.
#pragma once

#include <utility>

#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

/// Returns when all earlier kernels have ended and their writes are visible.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel begin, up to its `await_inputs()`, once every block has called this.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The block's `launch_shape::shared_bytes`.
template <class Storage>
__device__ inline Storage& dynamic_shared() {
  extern __shared__ __align__(128) std::byte dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

struct launch_shape {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  /// For blocks that wait for each other: none starts until all can run at once. Such a kernel does
  /// not start early, which measures faster too.
  bool cooperative = false;
};

template <class... Parameters, class... Arguments>
void launch(const context& on, void (*kernel)(Parameters...), const launch_shape& shape,
            Arguments&&... arguments) {
  if (shape.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          "grant a kernel its shared memory");
  }
  cudaLaunchAttribute attribute = {};
  if (shape.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const bool is_special =
      shape.cooperative || on.may_start_early(reinterpret_cast<const void*>(kernel));
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                                  on.stream(),  &attribute,    is_special ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...),
        "launch a kernel");
}

}  // namespace troupe::kernels::cuda
