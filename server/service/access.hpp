// Who may call a route: API keys, and the origins of web pages.
#pragma once

#include <cstdint>
#include <optional>

#include "troupe/server/options/server_options.hpp"
#include "troupe/server/service/http.hpp"

namespace troupe::server {

/// Which key a route takes.
enum class clearance : std::uint8_t {
  anyone,
  user,           ///< An API key, if the server has any.
  user_or_admin,  ///< That, or the admin key.
  admin,          ///< The admin key. Without one, a server's only API key stands in for it.
};

/// The key is a bearer token or, since a page cannot set headers on a WebSocket, the subprotocol
/// `openai-insecure-api-key.KEY`. An unknown key counts as none.
caller identify(const request_head& head, const server_options& options);

std::optional<api_error> check_clearance(caller sender, clearance needed,
                                         const server_options& options);

/// Refuses what a browser sends for a foreign page, and gives an allowed one its CORS headers.
verdict check_origin(const request_head& head, const server_options& options, bool on_loopback);

/// For a server on loopback. A foreign page can point its own host name there (DNS rebinding), and
/// its GETs then carry no origin. They are told by the name that they ask for.
std::optional<api_error> check_host(const request_head& head, const server_options& options);

/// The subprotocol to answer an upgrade with, or an empty string. It is never the key.
std::string_view chosen_subprotocol(const request_head& head);

}  // namespace troupe::server
