#pragma once

#include <memory>
#include <string>

#include "troupe/server/dialects/reply.hpp"
#include "troupe/server/service/http.hpp"

namespace troupe::server {

/// Carries one reply to its client: a refusal, a whole reply, or events and then their end.
class reply_channel {
public:
  virtual ~reply_channel() = default;

  /// Keeps `job` alive until the reply has ended or the client has left.
  virtual void own(std::shared_ptr<void> job) = 0;
  /// What the request holds of `max_buffered_size`. It names the request's tenant too.
  virtual lease& memory() = 0;
  virtual void refuse(const api_error& cause) = 0;
  virtual void send_whole(std::string body) = 0;
  /// `events` is not empty. `on_sent` may be.
  virtual void send(event_list events, task on_sent) = 0;
  virtual void end_stream() = 0;
  /// Shows proxies that a silent stream is alive. Returns whether that has begun the stream.
  virtual bool keep_alive(task on_sent) = 0;
};

/// Replies with JSON, or with server-sent events.
std::unique_ptr<reply_channel> http_channel(std::shared_ptr<exchange> client);

}  // namespace troupe::server
