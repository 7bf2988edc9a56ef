// HTTP and WebSocket as the routes see them: what the transport offers, and what it calls.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/server/dialects/api_error.hpp"
#include "troupe/server/service/event_loop.hpp"
#include "troupe/server/service/shared_budget.hpp"

namespace troupe::server {

/// A body or reply of up to this size is never refused for `max_buffered_size`, so that large ones
/// cannot lock small ones out.
inline constexpr std::int64_t small_buffer_bytes = std::int64_t{64} << 10;

using header_list = std::vector<std::pair<std::string, std::string>>;

struct request_head {
  std::string method;  ///< HEAD arrives as GET.
  std::string path;
  std::string query;
  header_list headers;
  bool websocket = false;  ///< Asks for an upgrade.

  /// The first header of that name, in any case, or an empty string.
  std::string_view header(std::string_view name) const;
  std::optional<std::string_view> query_parameter(std::string_view name) const;
};

struct http_response {
  int status = 200;
  std::string content_type;
  std::string body;
  header_list headers;
};

bool equal_ignoring_case(std::string_view left, std::string_view right);

http_response json_response(std::string body);
/// The status and headers of a refusal, with the body of OpenAI's and SGLang's dialects.
http_response error_response(const api_error& cause);
http_response anthropic_error_response(const api_error& cause);
using error_writer = http_response (*)(const api_error&);

/// The refusal for `max_buffered_size`.
api_error buffers_are_full();

/// The way back to the client of one request. Once the reply has ended or the client has left,
/// every call does nothing.
class exchange {
public:
  virtual ~exchange() = default;

  virtual bool is_open() const = 0;
  /// What the request holds of `max_buffered_size`: its body, its unsent output, and whatever its
  /// route adds.
  virtual const std::shared_ptr<lease>& memory() const = 0;
  /// Keeps `work` alive while the exchange is open, so that a client who leaves destroys it.
  virtual void own(std::shared_ptr<void> work) = 0;
  /// A large response that finds no room in `max_buffered_size` becomes a refusal.
  virtual void respond(http_response response) = 0;
  virtual void refuse(const api_error& cause) = 0;
  /// Sends part of an event stream; the first call commits to status 200. `on_sent` may be empty.
  virtual void stream(std::string events, task on_sent) = 0;
  virtual void end_stream() = 0;
};

/// The way back to a WebSocket's client.
class message_socket {
public:
  virtual ~message_socket() = default;

  /// `on_sent` may be empty.
  virtual void send(std::string message, task on_sent) = 0;
  /// Asks for the message after the one that was last received.
  virtual void receive_next() = 0;
  /// A socket that is not busy may be closed to make room for another client.
  virtual void set_busy(bool busy) = 0;
};

/// Serves one WebSocket, and is released when that closes. The socket outlives it.
class socket_handler {
public:
  virtual ~socket_handler() = default;

  /// While `memory` lives, the message counts against `max_buffered_size`.
  virtual void receive(std::string message, std::shared_ptr<lease> memory) = 0;
};

/// What becomes of a request, judged before its body is read.
struct verdict {
  std::optional<api_error> refusal;
  header_list reply_headers;  ///< Added to whatever answers it.
  caller sender;
  std::string_view route;  ///< Its name for the log. Empty if there is no such route.
  error_writer refuse = &error_response;
};

class request_handler {
public:
  virtual ~request_handler() = default;

  virtual verdict screen(const request_head& head) = 0;
  virtual void handle(const request_head& head, caller sender, std::string body,
                      std::shared_ptr<exchange> client) = 0;
  virtual std::shared_ptr<socket_handler> open_socket(message_socket& socket, tenant_id tenant) = 0;
  /// Counts and logs a refusal, and returns the response that states it. `judged` is empty for a
  /// request that was refused before it could be screened.
  virtual http_response refuse(const verdict& judged, const api_error& cause) = 0;
};

}  // namespace troupe::server
