#include "troupe/actors/engine/rank_plan.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

#include <fmt/core.h>

namespace troupe::engine {
namespace {

std::int32_t count_ranks_on_device(const engine_options& options, std::int32_t rank) {
  if (rank >= options.local_workers() || options.local_workers() == 1) {
    return 1;
  }
  if (options.device == device_kind::cpu) {
    return options.local_workers();
  }
  const auto& gpus = options.gpu_ids;
  return gpus.empty() ? 1
                      : static_cast<std::int32_t>(std::count(gpus.begin(), gpus.end(), gpus[rank]));
}

}  // namespace

worker_settings settings_of_rank(const engine_options& options, std::int32_t rank,
                                 std::int32_t max_context) {
  return {.shard = {rank, options.tp_size},
          .ranks_on_device = count_ranks_on_device(options, rank),
          .load_format = options.load_format,
          .quantization = options.quantization,
          .show_progress = options.show_progress && (rank == 0 || rank >= options.local_workers()),
          .device = options.device,
          .disable_cuda_graph = options.disable_cuda_graph,
          .portable_kernels = options.portable_kernels,
          .mla_path = options.mla_path,
          .mla_prefix_chunk_size = options.mla_prefix_chunk_size,
          .mem_fraction_static = options.mem_fraction_static,
          .max_context = max_context,
          .chunked_prefill_size = options.step_tokens(),
          .max_running_requests = options.max_running_requests,
          // Remote ranks may all be on one host.
          .ranks_on_host =
              rank < options.local_workers() ? options.local_workers() : options.remote_workers,
          .cache_dir = options.cache_dir,
          .cache_dir_size = options.cache_dir_size,
          .speculates = !options.disable_speculation,
          .drafts = options.speculative_algorithm};
}

worker_site site_of_rank(const engine_options& options, std::int32_t rank) {
  return {.model_path = options.model_path,
          .gpu = options.gpu_ids.empty() ? rank : options.gpu_ids[rank],
          .cpu_threads = options.cpu_threads};
}

std::vector<std::string> command_of_rank(const engine_options& options, std::int32_t rank,
                                         std::uint16_t port) {
  const auto site = site_of_rank(options, rank);
  const bool listens_everywhere = options.worker_host == "0.0.0.0" || options.worker_host == "::";
  return {options.worker_program,
          "worker",
          fmt::format("--rank={}", rank),
          "--server-host=" + (listens_everywhere ? "localhost" : options.worker_host),
          fmt::format("--server-port={}", port),
          "--model-path=" + site.model_path,
          fmt::format("--gpu-id={}", site.gpu),
          fmt::format("--cpu-threads={}", site.cpu_threads),
          "--tls-certificate=" + options.tls.certificate,
          "--tls-key=" + options.tls.key,
          "--tls-authority=" + options.tls.authority};
}

std::vector<std::string> environment_of_rank(const engine_options& options, std::int32_t rank) {
  const std::set distinct(options.gpu_ids.begin(), options.gpu_ids.end());
  if (distinct.size() < options.gpu_ids.size()) {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    return {fmt::format("NCCL_HOSTID=troupe-{}", rank), "NCCL_SOCKET_IFNAME=lo",
            "NCCL_IB_DISABLE=1"};
  }
  if (options.remote_workers == 0 && std::getenv("NCCL_SOCKET_IFNAME") == nullptr) {
    return {"NCCL_SOCKET_IFNAME=lo"};  // By itself NCCL listens on an outside interface.
  }
  return {};
}

}  // namespace troupe::engine
