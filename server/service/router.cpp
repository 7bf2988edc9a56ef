#include "troupe/server/service/router.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/json.hpp"

namespace troupe::server {
namespace {

bool has_path(const route& candidate, std::string_view path) {
  return std::any_of(candidate.paths.begin(), candidate.paths.end(), [&](std::string_view pattern) {
    const auto start = pattern.substr(0, pattern.size() - 1);
    // A model's name has slashes, so only an id with a prefix of its own ends at one.
    return pattern.ends_with('*')
               ? path.starts_with(start) &&
                     (start.ends_with('/') || path.find('/', start.size()) == path.npos)
               : path == pattern;
  });
}

bool takes_method(const route& candidate, const request_head& head) {
  const auto& methods = candidate.methods;
  return std::count(methods.begin(), methods.end(), head.websocket ? "POST" : head.method) > 0;
}

}  // namespace

router::router(const server_options& options, event_loop& loop, engine_client& engine,
               bool on_loopback)
    : on_loopback_(on_loopback),
      refusals_(loop, options.log_requests),
      server_{{options, loop, engine, metrics_, refusals_}},
      waiting_turns_(std::make_shared<shared_budget>(options.engine.max_queued_requests,
                                                     options.api_keys.size())) {}

void router::add(const std::vector<route>& routes) {
  routes_.insert(routes_.end(), routes.begin(), routes.end());
}

void router::open(model_info model) {
  server_.model = std::move(model);
  server_.is_open = true;
  server_.monitor.start(server_.model);
}

verdict router::screen(const request_head& head) {
  auto judged = check_origin(head, server_.options, on_loopback_);
  judged.sender = identify(head, server_.options);
  const auto* found = find_route(head);
  if (found != nullptr) {
    judged.route = found->paths.front();
    judged.refuse = found->refuse;
  }
  if (!judged.refusal && head.method != "OPTIONS") {
    judged.refusal = check(head, found, judged.sender);
  }
  if (const auto subprotocol = chosen_subprotocol(head); !judged.refusal && !subprotocol.empty()) {
    judged.reply_headers.emplace_back("Sec-WebSocket-Protocol", subprotocol);
  }
  if (const auto trace = head.header("X-Request-Id"); !trace.empty()) {
    judged.reply_headers.emplace_back("X-Request-Id", trace);
  }
  return judged;
}

std::optional<api_error> router::check(const request_head& head, const route* found,
                                       caller sender) const {
  const bool fits = found != nullptr && takes_method(*found, head);
  if (auto refusal =
          check_clearance(sender, fits ? found->needed : clearance::user, server_.options)) {
    return refusal;
  }
  // A foreign page knows no key, so a request that has one may come through any proxy.
  if (on_loopback_ && sender.tenant == keyless && !sender.is_admin && !(fits && found->is_probe)) {
    if (auto refusal = check_host(head, server_.options)) {
      return refusal;
    }
  }
  if (head.websocket && head.path != responses_path) {
    return api_error{404, fmt::format("the only WebSocket route is {}", responses_path)};
  }
  if (found == nullptr) {
    return api_error{404, fmt::format("there is no route {}", json::excerpt(head.path))};
  }
  if (!fits) {
    return api_error{405,
                     fmt::format("{} takes {}", json::excerpt(head.path), found->methods.front())};
  }
  if (found->needs_engine && !server_.is_open) {
    return still_loading();
  }
  return head.websocket && server_.jobs.is_draining() ? std::optional(shutting_down())
                                                      : std::nullopt;
}

void router::handle(const request_head& head, caller sender, std::string body,
                    std::shared_ptr<exchange> client) {
  if (head.method == "OPTIONS") {
    client->respond({});  // Its answer is in the headers from `screen`.
    return;
  }
  request asked{head, sender, std::move(body), std::move(client)};
  find_route(head)->serve(server_, asked);
}

std::shared_ptr<socket_handler> router::open_socket(message_socket& socket, tenant_id tenant) {
  return serve_responses(socket, {tenant, ++opened_sockets_}, server_, waiting_turns_);
}

http_response router::refuse(const verdict& judged, const api_error& cause) {
  refusals_.record(cause, judged.sender.tenant, judged.route);
  return judged.refuse(cause);
}

const route* router::find_route(const request_head& head) const {
  const route* found = nullptr;
  for (const auto& each : routes_) {
    if (has_path(each, head.path) && (found == nullptr || takes_method(each, head))) {
      found = &each;
    }
  }
  return found;
}

}  // namespace troupe::server
