// Finds a request's route, and decides whether its sender may use it.
#pragma once

#include "troupe/server/service/routes.hpp"

namespace troupe::server {

class router final : public request_handler {
public:
  router(const server_options& options, event_loop& loop, engine_client& engine, bool on_loopback);

  void add(const std::vector<route>& routes);
  /// Until this is called, the routes that need the engine answer 503.
  void open(model_info model);
  bool is_open() const { return server_.is_open; }
  dispatcher& jobs() { return server_.jobs; }

  verdict screen(const request_head& head) override;
  void handle(const request_head& head, caller sender, std::string body,
              std::shared_ptr<exchange> client) override;
  std::shared_ptr<socket_handler> open_socket(message_socket& socket, tenant_id tenant) override;
  http_response refuse(const verdict& judged, const api_error& cause) override;

private:
  /// The route for that method if there is one, and otherwise the first for that path, or null.
  const route* find_route(const request_head& head) const;
  std::optional<api_error> check(const request_head& head, const route* found, caller sender) const;

  bool on_loopback_;
  request_metrics metrics_;
  refusal_log refusals_;
  services server_;
  std::shared_ptr<shared_budget> waiting_turns_;
  std::uint64_t opened_sockets_ = 0;
  std::vector<route> routes_;
};

}  // namespace troupe::server
