#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "troupe/server/dialects/openai/responses.hpp"
#include "troupe/server/service/dispatcher.hpp"
#include "troupe/server/service/response_store.hpp"

namespace troupe::server {

/// Runs the turns of /v1/responses, and remembers them.
class response_service {
public:
  response_service(dispatcher& jobs, std::int64_t store_bytes) : jobs_(jobs), store_(store_bytes) {}

  /// `socket` is the WebSocket that asks, or `everyone` for a POST. With `store: false` only that
  /// WebSocket can continue from the response.
  void start(response_request request, response_store::audience socket,
             std::unique_ptr<reply_channel> channel);
  void cancel(const std::string& id) { jobs_.abort(id); }
  void forget_socket(response_store::audience socket) { store_.erase_all_of(socket); }

  http_response retrieve(const std::string& id, exchange& client);
  http_response remove(const std::string& id);

private:
  dispatcher& jobs_;
  response_store store_;
};

}  // namespace troupe::server
