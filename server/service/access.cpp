#include "troupe/server/service/access.hpp"

#include <algorithm>

#include "troupe/config/support/json.hpp"

namespace troupe::server {
namespace {

constexpr std::string_view key_subprotocol = "openai-insecure-api-key.";

std::string_view trim_front(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(' '), text.size()));
}

/// The first subprotocol on offer that carries a key, or the first that does not.
std::string_view find_subprotocol(const request_head& head, bool with_key) {
  for (auto rest = head.header("Sec-WebSocket-Protocol"); head.websocket && !rest.empty();) {
    const auto item = rest.substr(0, rest.find(','));
    if (trim_front(item).starts_with(key_subprotocol) == with_key) {
      return trim_front(item);
    }
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
  }
  return {};
}

std::string_view offered_key(const request_head& head) {
  constexpr std::string_view scheme = "Bearer ";
  if (const auto header = head.header("Authorization");
      equal_ignoring_case(header.substr(0, scheme.size()), scheme)) {
    return trim_front(header.substr(scheme.size()));
  }
  const auto subprotocol = find_subprotocol(head, true);
  return subprotocol.substr(std::min(key_subprotocol.size(), subprotocol.size()));
}

/// Its time depends on the length of `offered` alone. `secret` is not empty.
bool equal_in_constant_time(std::string_view offered, std::string_view secret) {
  volatile std::size_t difference = offered.size() ^ secret.size();
  for (std::size_t index = 0; index < offered.size(); ++index) {
    difference =
        difference | static_cast<unsigned char>(offered[index] ^ secret[index % secret.size()]);
  }
  return difference == 0;
}

std::string_view without_port(std::string_view host) {
  return host.substr(0, host.find(':'));
}

/// Whether a Host header holds something that no foreign name server can point here.
bool is_local_name(std::string_view host) {
  const auto name = without_port(host);
  return host.starts_with('[') || equal_ignoring_case(name, "localhost") ||
         name.ends_with(".localhost") || name == "host.docker.internal" ||
         name == "host.containers.internal" ||
         name.find_first_not_of("0123456789.") == std::string_view::npos;
}

bool is_own_origin(std::string_view origin, std::string_view host, bool on_loopback) {
  const auto separator = origin.find("://");
  return separator != std::string_view::npos &&
         equal_ignoring_case(origin.substr(separator + 3), host) &&
         (!on_loopback || is_local_name(host));
}

}  // namespace

caller identify(const request_head& head, const server_options& options) {
  caller found;
  // Anthropic's clients send the first, and some of them both.
  for (const auto offered : {head.header("X-Api-Key"), offered_key(head)}) {
    found.is_admin |=
        !options.admin_api_key.empty() && equal_in_constant_time(offered, options.admin_api_key);
    for (std::size_t index = 0; index < options.api_keys.size(); ++index) {
      if (equal_in_constant_time(offered, options.api_keys[index])) {
        found.tenant = index + 1;
      }
    }
  }
  return found;
}

std::optional<api_error> check_clearance(caller sender, clearance needed,
                                         const server_options& options) {
  const bool is_user = sender.tenant != keyless || options.api_keys.empty();
  const bool as_admin = needed == clearance::admin && !options.admin_api_key.empty();
  if (needed == clearance::anyone || (sender.is_admin && needed != clearance::user)) {
    return std::nullopt;
  }
  if (as_admin || !is_user) {
    return api_error{401,
                     std::string("this route needs the ") + (as_admin ? "admin API" : "API") +
                         " key, in the header 'Authorization: Bearer KEY'",
                     "", "invalid_api_key"};
  }
  if (needed == clearance::admin && options.has_several_keys()) {
    return api_error{403, "with several API keys this takes an --admin-api-key, and none is set"};
  }
  return std::nullopt;
}

verdict check_origin(const request_head& head, const server_options& options, bool on_loopback) {
  const auto origin = head.header("Origin");
  if (origin.empty()) {
    // An image or a link on a foreign page sends no origin, yet could call GET /flush_cache.
    const auto site = head.header("Sec-Fetch-Site");
    if ((site == "cross-site" || site == "same-site") && head.path != "/") {
      return {api_error{403, "requests from pages on other origins are not allowed"}};
    }
    return {};
  }
  const auto& allowed = options.allowed_origins;
  if (std::none_of(allowed.begin(), allowed.end(), [&](const std::string& each) {
        return each == "*" || equal_ignoring_case(each, origin);
      })) {
    if (is_own_origin(origin, head.header("Host"), on_loopback)) {
      return {};
    }
    return {
        api_error{403, "the origin " + json::excerpt(origin) + " is not allowed (--allow-origin)"}};
  }
  header_list cors{{"Access-Control-Allow-Origin", std::string(origin)},
                   {"Access-Control-Expose-Headers", "Retry-After, X-Request-Id"},
                   {"Vary", "Origin"}};
  if (head.method == "OPTIONS") {
    cors.emplace_back("Access-Control-Allow-Methods", "GET, POST, PUT, DELETE");
    cors.emplace_back("Access-Control-Allow-Headers",
                      head.header("Access-Control-Request-Headers"));
    cors.emplace_back("Access-Control-Max-Age", "600");
  }
  return {.reply_headers = std::move(cors)};
}

std::optional<api_error> check_host(const request_head& head, const server_options& options) {
  const auto host = head.header("Host");
  const auto is_asked_for = [&](std::string_view name) {
    return equal_ignoring_case(without_port(name), without_port(host));
  };
  const auto& allowed = options.allowed_origins;
  if (head.method != "GET" || head.websocket || !head.header("Origin").empty() ||
      is_local_name(host) || is_asked_for(options.host) ||
      std::any_of(allowed.begin(), allowed.end(), [&](std::string_view origin) {
        return origin == "*" || is_asked_for(origin.substr(origin.find("://") + 3));
      })) {
    return std::nullopt;
  }
  return api_error{403, "the host name " + json::excerpt(host) +
                            " is not allowed; give its origin to --allow-origin"};
}

std::string_view chosen_subprotocol(const request_head& head) {
  return find_subprotocol(head, false);
}

}  // namespace troupe::server
