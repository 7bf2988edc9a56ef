#include "troupe/actors/worker/device_choice.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <dlfcn.h>
#include <glob.h>

#include "troupe/config/support/log.hpp"
#include "troupe/kernels/backend.hpp"

namespace troupe::worker {
namespace {

// Of the driver's CUresult, spelt out because a build without CUDA asks the driver too.
constexpr int driver_is_stub = 34;
constexpr int driver_has_no_device = 100;

[[noreturn]] void refuse_gpu(std::string_view cause) {
  throw failure(errc::invalid_options,
                fmt::format("this machine has a GPU that cannot be used: {}. Repair the NVIDIA "
                            "driver, or give --device cpu",
                            cause));
}

bool has_gpu_device_files() {
  glob_t found{};
  const bool any = glob("/dev/nvidia[0-9]*", 0, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

/// Finds a card whose kernel module is not loaded, as happens after an update of the kernel.
bool has_gpu_on_bus() {
  std::error_code ignored;
  for (const auto& card : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    std::string vendor;
    std::string kind;
    std::ifstream(card.path() / "vendor") >> vendor;
    std::ifstream(card.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) {  // NVIDIA, and a display controller.
      return true;
    }
  }
  return false;
}

/// Why this host counts as one without a GPU, if it does. Throws if it has one that is broken.
std::optional<std::string_view> why_no_gpu() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) {
    return "CUDA_VISIBLE_DEVICES hides every GPU";
  }
  if (const char* const fault = std::getenv("TROUPE_GPU_FAULT")) {  // From scripts/serve.
    refuse_gpu(fault);
  }
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);  // Stays loaded.
  void* const start = driver != nullptr ? dlsym(driver, "cuInit") : nullptr;
  const int status =
      start != nullptr ? reinterpret_cast<int (*)(unsigned)>(start)(0) : driver_is_stub;
  if (status == 0) {
    return std::nullopt;
  }
  if (status == driver_is_stub) {
    if (has_gpu_device_files()) {
      refuse_gpu("the driver's library, libcuda.so.1, does not load");
    }
    return "no NVIDIA driver is installed";
  }
  if (status == driver_has_no_device && !has_gpu_device_files() && !has_gpu_on_bus()) {
    return "the NVIDIA driver finds no GPU";
  }
  if (status == driver_has_no_device && visible != nullptr) {
    throw failure(
        errc::invalid_options,
        fmt::format("CUDA finds no GPU that CUDA_VISIBLE_DEVICES={} names; correct it, or give "
                    "--device cpu",
                    visible));
  }
  const char* meaning = nullptr;
  if (void* const describe = dlsym(driver, "cuGetErrorString")) {
    reinterpret_cast<int (*)(int, const char**)>(describe)(status, &meaning);
  }
  refuse_gpu(fmt::format("CUDA starts with status {} ({})", status,
                         meaning != nullptr ? meaning : "unknown"));
}

}  // namespace

device_kind choose_device(device_kind wanted) {
  if (wanted != device_kind::automatic) {
    return wanted;
  }
  if (const auto reason = why_no_gpu()) {
    log::info("running on the CPU: {}", *reason);
    return device_kind::cpu;
  }
  const auto obstacle = kernels::cuda_unavailable_reason();
  if (!obstacle) {
    return device_kind::cuda;
  }
  if constexpr (TROUPE_HAS_CUDA) {
    refuse_gpu(*obstacle);
  }
  log::warning("running on the CPU, although there is a GPU: {}", *obstacle);
  return device_kind::cpu;
}

}  // namespace troupe::worker
