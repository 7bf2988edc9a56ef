#include "troupe/actors/engine/context_length.hpp"

#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::engine {
namespace {

std::string describe(const pool_opened& pool) {
  return fmt::format("a pool of {} holds a sequence of {} tokens",
                     format_byte_size(pool.pool_bytes), pool.max_sequence_tokens);
}

}  // namespace

std::int32_t wanted_context_length(const engine_options& options, const model_config& model) {
  const auto wanted = options.context_length.value_or(model.max_context);
  if (wanted > model.max_context) {
    throw failure(errc::invalid_options, fmt::format("context-length is {}, but the model's is {}",
                                                     wanted, model.max_context));
  }
  return wanted;
}

std::int32_t served_context_length(const engine_options& options, const model_config& model,
                                   const pool_opened& pool) {
  const auto wanted = wanted_context_length(options, model);
  if (wanted <= pool.max_sequence_tokens) {
    return wanted;
  }
  const auto limit = describe(pool);
  if (options.context_length) {
    throw failure(
        errc::invalid_options,
        fmt::format("context-length is {}, but {}; lower it or raise cache-memory", wanted, limit));
  }
  log::info("the context length is {} instead of the model's {}: {}", pool.max_sequence_tokens,
            wanted, limit);
  return pool.max_sequence_tokens;
}

std::int32_t context_length_after_restart(std::int32_t first_length, const pool_opened& pool) {
  constexpr std::int32_t ordinary_chat_tokens = 2048;
  if (first_length <= pool.max_sequence_tokens) {
    return first_length;
  }
  if (pool.max_sequence_tokens < std::min(first_length, ordinary_chat_tokens)) {
    throw failure(errc::out_of_memory, "too little memory is free: " + describe(pool));
  }
  log::warning("the context length is {} instead of {} until the next restart: {}",
               pool.max_sequence_tokens, first_length, describe(pool));
  return pool.max_sequence_tokens;
}

}  // namespace troupe::engine
