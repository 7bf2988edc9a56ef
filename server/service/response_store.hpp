// The conversations that `previous_response_id` can continue.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "troupe/server/dialects/openai/response_tools.hpp"
#include "troupe/server/service/tenant.hpp"

namespace troupe::server {

/// Each turn points to the one before it, so a conversation and its forks are held once.
///
/// Beyond the capacity, the tenant that holds the most forgets responses. Its responses are grouped
/// by size, and the group that holds the most loses the one that was used longest ago. So a few
/// large responses cannot displace many small ones, nor the other way round.
class response_store {
public:
  /// Who may see a response: every client of a tenant, or only one of its WebSockets.
  struct audience {
    tenant_id tenant = keyless;
    std::uint64_t socket = 0;  ///< 0 for every client.
  };

  class turn;
  /// Null for a conversation that has not begun. None may outlive the store.
  using conversation = std::shared_ptr<turn>;

  struct entry {
    std::string id;
    audience visible_to;
    conversation history;
    std::string object;               ///< The response, as JSON.
    std::vector<chat_message> items;  ///< Of its output, for references to them.
    response_tools declared_tools;    ///< By the items of its conversation.
  };

  explicit response_store(std::int64_t capacity) : capacity_(capacity) {}
  response_store(const response_store&) = delete;
  response_store& operator=(const response_store&) = delete;

  /// Keeps `response`, with `messages` added to its history, unless that alone is over capacity.
  void add(entry response, std::vector<chat_message> messages);
  /// Null if it is unknown to `asking`. Valid until the store is next changed.
  const entry* find(const std::string& id, audience asking);
  void erase(const std::string& id, audience owner);
  void erase_all_of(audience owner);

  static std::vector<chat_message> messages_of(const conversation& history);
  static std::int64_t bytes_of(const conversation& history);
  static std::int64_t bytes_of(const chat_message& message);

  std::int64_t bytes() const;

private:
  struct size_group {
    std::int64_t bytes = 0;  ///< Of its entries and their last turns.
    std::list<entry> by_last_use;
  };

  using entry_index = std::map<std::pair<std::uint64_t, std::string>, std::list<entry>::iterator>;

  struct account {
    std::int64_t bytes = 0;
    std::map<int, size_group> groups;  ///< None is empty.
    entry_index by_socket_and_id;

    entry_index::iterator erase(entry_index::iterator found);
    void evict_one();
  };

  /// Null if the store is within its capacity, or open requests hold all that could go.
  account* find_account_to_shrink();

  std::int64_t capacity_;
  std::map<tenant_id, account> accounts_;
};

}  // namespace troupe::server
