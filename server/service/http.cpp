#include "troupe/server/service/http.hpp"

#include <algorithm>
#include <cctype>

#include "troupe/server/dialects/anthropic/messages.hpp"

namespace troupe::server {

bool equal_ignoring_case(std::string_view left, std::string_view right) {
  return std::equal(
      left.begin(), left.end(), right.begin(), right.end(),
      [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); });
}

std::string_view request_head::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (equal_ignoring_case(key, name)) {
      return value;
    }
  }
  return {};
}

std::optional<std::string_view> request_head::query_parameter(std::string_view name) const {
  for (std::string_view rest = query; !rest.empty();) {
    const auto pair = rest.substr(0, rest.find('&'));
    if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) {
      return pair.substr(name.size() + 1);
    }
    rest.remove_prefix(std::min(rest.size(), pair.size() + 1));
  }
  return std::nullopt;
}

http_response json_response(std::string body) {
  return {.content_type = "application/json", .body = std::move(body)};
}

http_response error_response(const api_error& cause) {
  auto response = json_response(error_body(cause));
  response.status = cause.status;
  if (cause.status == 429 || cause.status == 503) {
    response.headers.emplace_back("Retry-After", "1");
  } else if (cause.status == 401) {
    response.headers.emplace_back("WWW-Authenticate", "Bearer");
  } else if (cause.code == crashing_request_code) {
    response.headers.emplace_back("X-Should-Retry", "false");  // OpenAI's clients obey it.
  }
  return response;
}

http_response anthropic_error_response(const api_error& cause) {
  auto response = error_response(cause);
  response.body = anthropic_error_body(cause);
  return response;
}

api_error buffers_are_full() {
  return {429, "the server holds too many large requests and replies (--max-buffered-size)"};
}

}  // namespace troupe::server
