#pragma once

#include <functional>
#include <vector>

#include "troupe/server/service/engine_client.hpp"
#include "troupe/server/service/event_loop.hpp"
#include "troupe/server/service/metrics.hpp"

namespace troupe::server {

/// Reads the engine's statistics every second: for the throughput, for a line in the log while it
/// works, and to tell a busy engine from a stuck one.
class engine_monitor {
public:
  engine_monitor(event_loop& loop, engine_client& engine) : loop_(loop), engine_(engine) {}

  void start(model_info model);

  /// As of the last restart, which may have found less memory and shortened the context.
  const model_info& model() const { return model_; }
  void load(reply_handler<engine_load> then);
  /// Whether the engine computes: it has finished a step lately or, if idle, can generate a token.
  void probe(std::function<void(bool)> then);

private:
  void poll();
  void follow_restarts();
  void observe(const engine_stats& stats);
  void log_progress(const engine_stats& stats);
  void generate_one_token();
  void end_probe(bool healthy);

  event_loop& loop_;
  engine_client& engine_;
  model_info model_;
  std::int64_t restarts_ = 0;  ///< Those that `model_` reflects.

  engine_stats polled_;
  engine_stats logged_;
  clock::time_point polled_at_ = loop_.now();
  clock::time_point logged_at_ = loop_.now();
  clock::time_point last_progress_ = loop_.now();
  double throughput_ = 0;

  std::vector<std::function<void(bool)>> probers_;  ///< They share one probe.
  std::unique_ptr<generation> probe_request_;
};

}  // namespace troupe::server
