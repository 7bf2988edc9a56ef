#include "troupe/actors/cache_manager/replay/trace_replay.hpp"

#include <fmt/core.h>

#include "troupe/actors/cache_manager/mamba_radix_cache.hpp"
#include "troupe/config/support/byte_size.hpp"

namespace troupe::cache {
namespace {

/// Returns the hit.
std::int32_t serve(mamba_radix_cache& cache, std::span<const token_id> tokens) {
  const auto length = static_cast<std::int32_t>(tokens.size());
  const prefix_match match = cache.match({}, tokens);
  auto held = cache.admit({}, tokens, match);
  TROUPE_ENSURE(held.has_value());
  if (cache.takes_checkpoints()) {
    for (const checkpoint_wish& wish : cache.policy().plan({{.length = length}}, match, length)) {
      if (const auto reserved = cache.reserve(wish)) {
        cache.publish(*held, tokens, *reserved);
      }
    }
  }
  cache.places().take_transfers();  // No worker is there to run them.
  cache.release(std::move(*held), tokens, departure_reason::ended);
  return match.hit;
}

}  // namespace

replay_result replay(const trace& requests, cache_geometry geometry, std::int64_t pool_bytes) {
  const std::int64_t least = mamba_radix_cache::pool_bytes_for(geometry, page_tokens);
  if (pool_bytes < least) {
    throw failure(errc::invalid_options,
                  fmt::format("--cache-memory is {}, but one request of {} tokens needs {}",
                              format_byte_size(pool_bytes), page_tokens, format_byte_size(least)));
  }
  mamba_radix_cache cache(geometry, pool_bytes, true);
  const std::int32_t longest = mamba_radix_cache::max_sequence_tokens(geometry, pool_bytes);
  replay_result result;
  std::vector<token_id> tokens;
  for (const traced_request& request : requests.requests) {
    result.input_tokens += request.input_length;
    if (request.input_length > longest) {
      ++result.too_long;
    } else if (!request.blocks.empty()) {
      tokens.clear();
      for (const std::int32_t block : request.blocks) {
        tokens.insert(tokens.end(), requests.block_tokens, block);
      }
      result.hit_tokens += serve(cache, tokens);
    }
  }
  result.cache = cache.stats();
  return result;
}

}  // namespace troupe::cache
