// Anthropic's /v1/messages.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

generation_call parse_message(std::string_view body, const parse_context& context);

/// `/v1/messages/count_tokens`
one_or_many<tokenize_request> parse_token_count(std::string_view body,
                                                const parse_context& context);
std::string token_count_reply(const one_or_many<tokenized>& results, const model_info& model);

struct message_description {
  std::string id;
  std::string model;
  std::optional<std::int32_t> max_tokens;
};

std::unique_ptr<reply> make_message_reply(message_description description);

std::string anthropic_error_body(const api_error& cause);

}  // namespace troupe::server
