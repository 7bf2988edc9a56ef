// What the connections of one server share. Only the transport includes this.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "troupe/server/service/http.hpp"

namespace troupe::server {

using tcp_socket =
    boost::asio::basic_stream_socket<boost::asio::ip::tcp, boost::asio::io_context::executor_type>;

class connection_set;

class connection {
public:
  explicit connection(connection_set& connections);
  virtual ~connection() = default;

  /// Closes at once, and leaves the `connection_set`.
  virtual void close() = 0;
  /// Closes when the reply that is under way has been sent.
  virtual void close_when_done() = 0;
  /// Called when the deadline has passed.
  virtual void expire() = 0;
  virtual bool has_unsent_output() const = 0;
  /// What it holds of `max_buffered_size`.
  virtual std::int64_t buffered_bytes() const = 0;

  /// That of the last key that it has shown.
  tenant_id tenant() const { return place_ ? place_->tenant() : keyless; }
  clock::time_point deadline() const { return deadline_; }
  /// Since when it has waited for its client to send or to read; the end of time if it does not.
  clock::time_point idle_since() const { return idle_since_; }

protected:
  static constexpr clock::time_point never = clock::time_point::max();

  clock::time_point time_in(seconds delay) const;
  void expire_after(seconds delay) { deadline_ = time_in(delay); }
  /// Counts and logs a client that is cut off because it reads nothing.
  void note_send_timeout(const verdict& judged) const;
  void set_idle(bool idle) { idle_since_ = idle ? time_in(seconds(0)) : never; }

  connection_set& connections_;
  const connection_limits& limits_;
  std::unique_ptr<lease> place_;  ///< Null until it has shown an API key.
  clock::time_point deadline_ = never;

private:
  clock::time_point idle_since_ = never;
};

/// The open connections, and which of them gives way when a limit is reached.
class connection_set {
public:
  static constexpr std::size_t read_size = std::size_t{256} << 10;

  connection_set(event_loop& owner, const connection_limits& given, std::size_t keys);

  /// Whether one more connection fits, if need be in the place of an idle one.
  bool make_room();
  /// One of the tenant's places, if need be that of an idle connection. Null if there is none.
  std::unique_ptr<lease> take_place(tenant_id tenant);
  api_error all_busy() const;
  std::shared_ptr<lease> lease_memory(tenant_id tenant) const;

  /// Enforces deadlines and, if the buffers have run short, closes those who sit on large ones.
  void sweep();
  /// Closing a connection changes the set, so loops go over a copy.
  std::vector<std::shared_ptr<connection>> snapshot() const;

  event_loop& loop;
  const connection_limits limits;
  request_handler* handler = nullptr;
  std::unordered_map<const connection*, std::shared_ptr<connection>> open;
  std::vector<char> read_buffer = std::vector<char>(read_size);  ///< Holds nothing between reads.

private:
  bool close_one_idle(tenant_id asking);

  std::shared_ptr<shared_budget> places_;
  std::shared_ptr<shared_budget> buffers_;
};

void serve_http(tcp_socket socket, connection_set& connections);

/// Answers without reading the request, and closes.
void turn_away(tcp_socket socket, const http_response& response);

/// Completes the upgrade that `head` asked for. `place` is that of the HTTP connection.
void serve_websocket(tcp_socket socket, const request_head& head, const verdict& judged,
                     std::unique_ptr<lease> place, connection_set& connections);

}  // namespace troupe::server
