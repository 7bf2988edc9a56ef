// Every route of the server.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/server/dialects/sglang/control.hpp"
#include "troupe/server/service/access.hpp"
#include "troupe/server/service/dispatcher.hpp"
#include "troupe/server/service/engine_monitor.hpp"
#include "troupe/server/service/http.hpp"
#include "troupe/server/service/response_service.hpp"

namespace troupe::server {

struct site {
  std::string_view page;  ///< The HTML at `/`.
  bool on_loopback = true;
};

class router final : public request_handler {
public:
  router(const server_options& options, event_loop& loop, engine_client& engine, const site& where);

  /// Until this is called, all but the page and the liveness route answer 503.
  void open(model_info model);
  bool is_open() const { return open_; }
  dispatcher& jobs() { return jobs_; }

  verdict screen(const request_head& head) override;
  void handle(const request_head& head, caller sender, std::string body,
              std::shared_ptr<exchange> client) override;
  std::shared_ptr<socket_handler> open_socket(message_socket& socket, tenant_id tenant) override;
  http_response refuse(const verdict& judged, const api_error& cause) override;

private:
  struct request {
    const request_head& head;
    caller sender;
    std::string body;
    std::shared_ptr<exchange> client;
  };

  struct route {
    std::vector<std::string_view> methods;
    std::vector<std::string_view> paths;  ///< A final `*` stands for an id.
    clearance needed = clearance::user;
    std::function<void(request&)> serve;
    bool needs_engine = true;
    bool is_probe = false;  ///< It says nothing but a status, so any host name may ask.
  };

  void add_generation_routes();
  void add_control_routes();
  void add_report_routes();
  void add_health_routes();
  const route* find_route(std::string_view method, std::string_view path) const;
  api_error describe_missing_route(const request_head& head) const;

  /// Parses the body, off the loop if it is large, and passes on the result or refuses.
  template <class Parsed, class Then>
  void parse(request& asked, Parsed (*parser)(std::string_view, const parse_context&), Then then);
  /// Asks the engine for one item at a time, so that other clients' come in between, and replies
  /// with all the results.
  template <class Item, class Result>
  void convert(one_or_many<Item> asked, void (engine_client::*ask)(Item, reply_handler<Result>),
               std::string (*write)(const one_or_many<Result>&, const model_info&),
               const std::shared_ptr<exchange>& client, one_or_many<Result> results = {});

  /// Replies with what `report` makes of the load, or of the part that the sender may see.
  void serve_load(caller sender, const std::shared_ptr<exchange>& client,
                  std::function<std::string(const engine_load&)> report,
                  const char* content_type = "application/json");
  void serve_metrics(request& asked);
  void serve_health(request& asked);
  void serve_abort(request& asked);
  void serve_flush(request& asked);
  void flush_until(clock::time_point deadline, const std::shared_ptr<exchange>& client);
  void serve_tokenizer_info(request& asked);

  const server_options& options_;
  event_loop& loop_;
  engine_client& engine_;
  site site_;
  bool open_ = false;
  model_info model_;  ///< As at the start. It never changes, since other threads parse by it.
  request_metrics metrics_;
  refusal_log refusals_;
  engine_monitor monitor_;
  dispatcher jobs_;
  response_service responses_;
  std::shared_ptr<shared_budget> waiting_turns_;
  std::uint64_t opened_sockets_ = 0;
  std::vector<route> routes_;
};

}  // namespace troupe::server
