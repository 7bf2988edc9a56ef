#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "troupe/server/dialects/openai/responses.hpp"
#include "troupe/server/service/dispatcher.hpp"
#include "troupe/server/service/response_store.hpp"

namespace troupe::server {

/// Runs the turns of /v1/responses, and remembers them.
class response_service {
public:
  response_service(dispatcher& jobs, std::int64_t store_bytes) : jobs_(jobs), store_(store_bytes) {}

  /// `socket` is the WebSocket that asks, or 0 for a POST. With `store: false` only that WebSocket
  /// can continue from the response.
  void start(ticket admitted, response_request request, std::uint64_t socket,
             std::unique_ptr<reply_channel> channel);
  void forget_socket(response_store::audience socket) { store_.erase_all_of(socket); }

  void retrieve(const std::string& id, tenant_id tenant, exchange& client);
  void remove(const std::string& id, tenant_id tenant, exchange& client);

private:
  /// Puts the items that `messages` refer to in their places.
  std::optional<api_error> resolve_references(std::vector<chat_message>& messages,
                                              response_store::audience asking, lease& memory);

  dispatcher& jobs_;
  response_store store_;
};

}  // namespace troupe::server
