// Launching kernels so that each one's start overlaps its predecessor's end.
//
// On Hopper a kernel may begin while those before it still run (programmatic dependent launch).
// Until a thread block has called `await_inputs()`, it may therefore only read weights and the
// tables that the host uploaded: no other loads, no stores. Some block must call it, even if none
// has anything to do, or the kernel could end before the earlier ones.
//
// A kernel that calls `allow_next_kernel()` only after `await_inputs()` is a gate: what was written
// before it began is complete when any later kernel begins, and may be read early too. A kernel
// that touches nothing newer than a gate may do all its work early, if one of its blocks waits
// last.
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
  /// On Hopper: the blocks along x run together, and can read each other's shared memory.
  bool clustered = false;
};

template <class... Parameters, class... Arguments>
void launch(const context& on, void (*kernel)(Parameters...), const launch_shape& shape,
            Arguments&&... arguments) {
  if (shape.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          "grant a kernel its shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (on.may_start_early(reinterpret_cast<const void*>(kernel))) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.clustered) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.blocks.x, 1, 1};
  }
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                                  on.stream(),  attributes,    count};
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...),
        "launch a kernel");
}

}  // namespace troupe::kernels::cuda
