// What a route is, and what it has to work with.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/server/service/access.hpp"
#include "troupe/server/service/compute.hpp"
#include "troupe/server/service/engine_monitor.hpp"
#include "troupe/server/service/response_service.hpp"

namespace troupe::server {

/// One for each server. It outlives every request.
struct services : job_context {
  model_info model;      ///< As at the start. It never changes, since other threads parse by it.
  bool is_open = false;  ///< Whether the model has loaded.
  engine_monitor monitor{loop, engine};
  dispatcher jobs{*this};
  response_service responses{jobs, options.requests.response_store_size};
};

struct request {
  const request_head& head;
  caller sender;
  std::string body;
  std::shared_ptr<exchange> client;
};

struct route {
  std::vector<std::string_view> methods;
  std::vector<std::string_view> paths;  ///< A final `*` stands for an id.
  std::function<void(services&, request&)> serve;
  clearance needed = clearance::user;
  bool needs_engine = true;
  bool is_probe = false;  ///< It says nothing but a status, so any host name may ask.
  /// Its dialect's shape for every refusal: of a key or a size as much as of a field.
  error_writer refuse = &error_response;
};

std::vector<route> generation_routes();
std::vector<route> control_routes(const server_options& options);
std::vector<route> report_routes(const server_options& options, std::string_view page);

inline constexpr std::string_view responses_path = "/v1/responses";

/// A socket's streams run side by side; within one, turns run in the order of their arrival.
/// `identity` names this socket alone. `waiting_turns` limits the turns that wait behind another.
std::shared_ptr<socket_handler> serve_responses(message_socket& socket,
                                                response_store::audience identity, services& server,
                                                std::shared_ptr<shared_budget> waiting_turns);

/// A callback that gives a reply to `then`, and an error to the client.
template <class Reply, class Then>
auto or_refuse(std::shared_ptr<exchange> client, Then then) {
  return [client = std::move(client), then = std::move(then)](outcome<Reply> answer) {
    if (auto* reply = std::get_if<Reply>(&answer)) {
      then(std::move(*reply));
    } else {
      client->refuse(to_api_error(std::get<error>(answer)));
    }
  };
}

/// Parses the body, off the loop if it is large, and passes on the result or refuses.
template <class Parsed, class Then>
void parse(services& server, request& asked,
           Parsed (*parser)(std::string_view, const parse_context&), Then then) {
  const bool heavy = asked.body.size() > light_body_bytes;
  compute(
      server.loop, asked.sender.tenant, heavy,
      [parser, body = std::move(asked.body),
       context = parse_context{server.options, server.model}] { return parser(body, context); },
      or_refuse<Parsed>(asked.client, [client = asked.client, then](Parsed parsed) {
        if (client->is_open()) {
          then(std::move(parsed), client);
        }
      }));
}

}  // namespace troupe::server
