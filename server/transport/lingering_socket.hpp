// A socket for Beast's WebSocket that lets the client finish sending before it is closed.
#pragma once

#include <utility>

#include <boost/beast/core/role.hpp>

#include "troupe/server/transport/connection.hpp"

namespace troupe::server {

/// Closing with input unread resets the connection, which can destroy a close frame in transit.
/// Beast's own teardown does that after the first read that succeeds.
class lingering_socket : public tcp_socket {
public:
  /// What is discarded goes to `sink`, which outlives the socket.
  lingering_socket(tcp_socket socket, boost::asio::mutable_buffer sink)
      : tcp_socket(std::move(socket)), sink_(sink) {}

  /// Beast calls this after its close frame. It ends when either side closes the socket.
  template <class Handler>
  friend void async_teardown(boost::beast::role_type /*server*/, lingering_socket& socket,
                             Handler&& on_done) {
    boost::system::error_code ignored;
    socket.shutdown(shutdown_send, ignored);
    socket.discard_input(std::forward<Handler>(on_done));
  }

private:
  template <class Handler>
  void discard_input(Handler on_done) {
    async_read_some(sink_, [this, on_done = std::move(on_done)](boost::system::error_code ended,
                                                                std::size_t /*count*/) mutable {
      if (ended) {
        on_done(boost::system::error_code());
      } else {
        discard_input(std::move(on_done));
      }
    });
  }

  boost::asio::mutable_buffer sink_;
};

}  // namespace troupe::server
