// OpenAI's Responses WebSocket mode.
#pragma once

#include <cstdint>
#include <memory>

#include "troupe/server/service/routes.hpp"

namespace troupe::server {

inline constexpr std::string_view responses_path = "/v1/responses";

/// A socket's streams run side by side; within one, turns run in the order of their arrival.
/// `identity` names this socket alone. `waiting_turns` limits the turns that wait behind another.
std::shared_ptr<socket_handler> serve_responses(message_socket& socket,
                                                response_store::audience identity, services& server,
                                                std::shared_ptr<shared_budget> waiting_turns);

}  // namespace troupe::server
