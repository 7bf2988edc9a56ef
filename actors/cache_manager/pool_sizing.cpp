#include "troupe/actors/cache_manager/pool_sizing.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "troupe/actors/cache_manager/mamba_radix_cache.hpp"
#include "troupe/config/support/byte_size.hpp"

namespace troupe::cache {

pool_opened size_pool(const engine_options& options, std::span<const worker_report> reports,
                      bool is_restart) {
  TROUPE_ENSURE(!reports.empty() && reports.front().geometry.token_bytes > 0);
  const cache_geometry geometry = reports.front().geometry;
  std::int64_t free_bytes = reports.front().free_bytes;
  std::int64_t suggested_bytes = reports.front().suggested_bytes;
  for (const worker_report& report : reports) {
    if (report.geometry != geometry) {
      throw failure(errc::invalid_model, "the workers have loaded models of different shapes");
    }
    free_bytes = std::min(free_bytes, report.free_bytes);
    suggested_bytes = std::min(suggested_bytes, report.suggested_bytes);
  }

  const bool is_asked_for =
      options.cache_memory && !(is_restart && *options.cache_memory > free_bytes);
  const std::int64_t pool_bytes = is_asked_for ? *options.cache_memory : suggested_bytes;
  const std::int64_t least_bytes = mamba_radix_cache::pool_bytes_for(geometry, page_tokens);
  if (is_asked_for && pool_bytes > free_bytes) {
    throw failure(errc::out_of_memory,
                  fmt::format("--cache-memory is {}, but the device has only {} free",
                              format_byte_size(pool_bytes), format_byte_size(free_bytes)),
                  "cache_memory");
  }
  if (pool_bytes < least_bytes) {
    const char* source = is_asked_for ? "--cache-memory is" : "the device leaves the cache";
    throw failure(is_asked_for ? errc::invalid_options : errc::out_of_memory,
                  fmt::format("{} {}, but one request of {} tokens needs {} ({} bytes)", source,
                              format_byte_size(std::max<std::int64_t>(pool_bytes, 0)), page_tokens,
                              format_byte_size(least_bytes), least_bytes),
                  "cache_memory");
  }
  return {.worker = reports.front(),
          .pool_bytes = pool_bytes,
          .max_sequence_tokens = mamba_radix_cache::max_sequence_tokens(geometry, pool_bytes)};
}

}  // namespace troupe::cache
