#include "troupe/config/engine_options.hpp"

#include <fmt/core.h>

#include "troupe/config/option_ranges.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

template <class T>
void check_between(const char* option, T value, T least, T most) {
  if (!(value >= least && value <= most)) {
    throw failure(errc::invalid_options,
                  fmt::format("{} is {}, but must be from {} to {}", option, value, least, most),
                  option);
  }
}

void check_range(const char* option, std::int32_t value) {
  check_between(option, value, range_of(option).least, range_of(option).most);
}

void validate_ranks(const engine_options& options) {
  check_range("tp-size", options.tp_size);
  check_between("remote-workers", options.remote_workers, 0, options.tp_size);
  for (const auto gpu : options.gpu_ids) {
    check_range("gpu-ids", gpu);
  }
  if (!options.gpu_ids.empty() && std::ssize(options.gpu_ids) != options.local_workers()) {
    throw failure(errc::invalid_options,
                  fmt::format("gpu-ids names {} GPUs, but {} ranks run on this host",
                              options.gpu_ids.size(), options.local_workers()));
  }
  if (options.remote_workers > 0 && options.worker_port == 0) {
    throw failure(errc::invalid_options, "remote-workers needs a worker-port for them to join at");
  }
}

void validate_tiers(const engine_options& options) {
  check_between("host-cache-memory", options.host_cache_memory.value_or(0), std::int64_t{0},
                INT64_MAX);
  check_between("hicache-ratio", options.hicache_ratio.value_or(1), least_hicache_ratio,
                most_hicache_ratio);
  check_between("cache-dir-size", options.cache_dir_size.value_or(1), std::int64_t{1}, INT64_MAX);
  if (options.cache_dir.empty() && options.cache_dir_size) {
    throw failure(errc::invalid_options, "cache-dir-size needs a cache-dir");
  }
  if (!options.cache_dir.empty() && options.disable_radix_cache) {
    throw failure(errc::invalid_options,
                  "cache-dir needs the cache that disable-radix-cache stops");
  }
  if (!options.cache_dir.empty() && options.host_cache_memory == 0) {
    throw failure(errc::invalid_options,
                  "cache-dir needs a host-cache-memory above 0, which its entries pass through");
  }
}

}  // namespace

void validate(const engine_options& options) {
  check_range("cpu-threads", options.cpu_threads);
  check_range("mla-prefix-chunk-size", options.mla_prefix_chunk_size);
  check_between("cache-memory", options.cache_memory.value_or(1), std::int64_t{1}, INT64_MAX);
  check_between("mem-fraction-static", options.mem_fraction_static.value_or(1), least_mem_fraction,
                1.0);
  check_range("context-length", options.context_length.value_or(2));
  check_range("chunked-prefill-size", options.step_tokens());
  check_range("max-running-requests", options.max_running_requests);
  check_range("max-queued-requests", options.max_queued_requests);
  check_range("max-samples", options.max_samples);
  check_range("max-stop-strings", options.max_stop_strings);
  check_range("max-stop-string-bytes", options.max_stop_string_bytes);
  check_range("max-unread-tokens", options.max_unread_tokens);
  check_range("worker-join-timeout", options.worker_join_timeout);
  check_range("watchdog-timeout", options.watchdog_timeout);
  check_range("max-restarts", options.max_restarts);
  check_range("restart-window", options.restart_window);
  check_range("speculative-num-steps", options.speculative_num_steps.value_or(1));
  validate_ranks(options);
  validate_tiers(options);
}

}  // namespace troupe
