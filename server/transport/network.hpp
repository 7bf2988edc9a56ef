// The listening socket, its connections and the thread that serves them.
#pragma once

#include <memory>
#include <string>

#include "troupe/server/options/server_options.hpp"
#include "troupe/server/service/event_loop.hpp"
#include "troupe/server/service/http.hpp"

namespace troupe::server {

class network : public event_loop {
public:
  /// Such as "http://127.0.0.1:30000", with the port that was bound.
  virtual std::string url() const = 0;
  virtual std::int32_t port() const = 0;
  virtual bool is_loopback() const = 0;

  /// Serves until `shut_down` has closed every connection. SIGINT and SIGTERM call `on_signal`.
  virtual void run(request_handler& handler, task on_signal) = 0;
  /// Stops accepting, and closes each connection once its reply is out, or after `grace`.
  virtual void shut_down(seconds grace) = 0;
};

/// Binds the address. Throws `failure` if that cannot be done.
std::unique_ptr<network> listen_on(const server_options& options);

}  // namespace troupe::server
