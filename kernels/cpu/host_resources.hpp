// What this process may use, which in a container is less than the machine has.
#pragma once

#include <filesystem>

#include "troupe/kernels/backend.hpp"

namespace troupe::kernels::cpu {

/// The cores in the affinity mask, or the control group's quota if that is fewer.
std::int32_t usable_cores();

/// The machine's memory, or the control group's allowance if that is less.
device_memory usable_memory(const std::filesystem::path& meminfo = "/proc/meminfo");

/// For a GPU whose memory is the host's. CUDA's own figure counts the page cache as taken, and
/// leaves nothing for other programs; this one keeps an eighth of the memory for them.
device_memory integrated_gpu_memory(const std::filesystem::path& meminfo = "/proc/meminfo");

}  // namespace troupe::kernels::cpu
