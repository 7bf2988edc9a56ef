#include "troupe/kernels/cpu/host_resources.hpp"

#include <algorithm>
#include <fstream>
#include <vector>

#include <sched.h>

namespace troupe::kernels::cpu {
namespace {

namespace fs = std::filesystem;

/// The number after the word `key`, or the file's first word without a key. "max" gives none.
std::optional<std::int64_t> read_number(const fs::path& file, std::string_view key = {}) {
  std::ifstream in(file);
  for (std::string word; !key.empty() && in >> word && word != key;) {
  }
  std::int64_t number = 0;
  return in >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

/// This process's version 2 control group and its ancestors: a limit on any of them binds.
std::vector<fs::path> control_groups() {
  std::vector<fs::path> groups{"/sys/fs/cgroup"};
  std::ifstream in("/proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with("0::/")) {
      for (const auto& part : fs::path(line.substr(4))) {
        groups.push_back(groups.back() / part);
      }
    }
  }
  return groups;
}

}  // namespace

std::int32_t usable_cores() {
  cpu_set_t allowed;
  std::int64_t cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const auto apply_quota = [&](std::optional<std::int64_t> quota,
                               std::optional<std::int64_t> period) {
    if (quota && period.value_or(0) > 0) {
      cores = std::min(cores, *quota / *period);
    }
  };
  for (const auto& group : control_groups()) {
    if (const auto quota = read_number(group / "cpu.max")) {
      apply_quota(quota, read_number(group / "cpu.max", std::to_string(*quota)));
    }
  }
  apply_quota(read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
              read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us"));
  return static_cast<std::int32_t>(std::max<std::int64_t>(cores, 1));
}

device_memory usable_memory(const fs::path& meminfo) {
  device_memory usable{read_number(meminfo, "MemTotal:").value_or(0) * 1024,
                       read_number(meminfo, "MemAvailable:").value_or(0) * 1024};
  // File pages can be reclaimed, so only anonymous memory counts against a limit.
  const auto apply_limit = [&](const fs::path& group, const char* limit_file,
                               const char* used_key) {
    if (const auto limit = read_number(group / limit_file)) {
      const auto used = read_number(group / "memory.stat", used_key).value_or(0);
      usable.total_bytes = std::min(usable.total_bytes, *limit);
      usable.free_bytes = std::clamp<std::int64_t>(*limit - used, 0, usable.free_bytes);
    }
  };
  for (const auto& group : control_groups()) {
    apply_limit(group, "memory.max", "anon");
  }
  apply_limit("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss");
  return usable;
}

device_memory integrated_gpu_memory(const fs::path& meminfo) {
  const auto host = usable_memory(meminfo);
  return {host.total_bytes, std::max<std::int64_t>(host.free_bytes - host.total_bytes / 8, 0)};
}

}  // namespace troupe::kernels::cpu
