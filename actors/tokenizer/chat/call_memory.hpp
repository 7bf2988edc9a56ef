// What the model wrote for its calls, token by token.
//
// Clients parse a call's arguments and send them back in a spelling of their own. The prompt would
// then leave the cache inside the reply, and a hybrid model would compute all of that reply again.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "troupe/protocol/inner/encoding.hpp"

namespace troupe::tokenizer {

/// It may be used from several threads.
class call_memory {
public:
  /// Beyond `capacity` bytes, the tenant that holds the most forgets what it used longest ago.
  explicit call_memory(std::int64_t capacity = std::int64_t{64} << 20U) : capacity_(capacity) {}

  /// `reply` has calls with their native ids, and `generated_tokens`. The first spelling of a
  /// meaning stays, since conversations may have been cached with it.
  void remember(const cache_namespace& owner, std::span<const tool_signature> tools,
                chat_message reply);

  /// `chat` with `generated_tokens` for each message that means what a remembered reply did: the
  /// same reasoning and text, and the same calls in the same place of a conversation, whatever
  /// their spacing, escapes, order of keys, and parameters at their defaults. Unset if there is
  /// none.
  std::optional<chat_prompt> recall(const cache_namespace& owner,
                                    std::span<const tool_signature> tools, const chat_prompt& chat);

private:
  using digest = std::array<unsigned char, 32>;

  struct reply_tokens {
    digest meaning;
    std::vector<token_id> tokens;
  };

  struct account {
    std::list<reply_tokens> by_last_use;
    std::map<digest, std::list<reply_tokens>::iterator> by_meaning;
    std::int64_t bytes = 0;
  };

  std::vector<token_id> find(const std::string& tenant, const digest& meaning);
  void forget_one();

  const std::int64_t capacity_;
  std::mutex mutex_;
  std::map<std::string, account> accounts_;  ///< By tenant. None is empty.
  std::int64_t bytes_ = 0;
};

}  // namespace troupe::tokenizer
