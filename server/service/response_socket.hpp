// OpenAI's Responses WebSocket mode.
#pragma once

#include <cstdint>
#include <memory>

#include "troupe/server/service/http.hpp"
#include "troupe/server/service/response_service.hpp"

namespace troupe::server {

inline constexpr std::string_view responses_path = "/v1/responses";

/// All of it outlives every socket.
struct socket_context {
  parse_context parsing;
  event_loop& loop;
  dispatcher& jobs;
  response_service& responses;
  refusal_log& refusals;
  /// For the turns that wait behind another, on all sockets.
  std::shared_ptr<shared_budget> waiting_turns;
};

/// Lanes run side by side; within one, turns run in the order of their arrival. `identity`
/// names this socket alone.
std::shared_ptr<socket_handler> serve_responses(message_socket& socket,
                                                response_store::audience identity,
                                                const socket_context& context);

}  // namespace troupe::server
