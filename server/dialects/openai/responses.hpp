// OpenAI's /v1/responses, by POST and by WebSocket.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "troupe/server/dialects/openai/response_tools.hpp"

namespace troupe::server {

/// What a reply leaves behind for the next turn. It is complete once the reply has ended.
struct response_result {
  std::optional<chat_message> answer;  ///< Unset if the model was not asked for one.
  std::vector<chat_message> items;     ///< Each of its output items, as a part of that message.
  std::string object;                  ///< The response, as JSON.
};

/// `call` has one chat prompt: the instructions if there are any, then this turn's input. The
/// conversation of `previous_id` has yet to be put between the two.
struct response_request {
  generation_call call;
  std::string previous_id;
  bool has_instructions = false;
  bool store = true;
  std::shared_ptr<const response_result> result;
  /// The request's own tools, and then those that its items declare. The reply reads them.
  std::shared_ptr<response_tools> tools;
  std::size_t own_tools = 0;
};

/// The role of a message that stands for an item of a stored response. Its content is the item's
/// id.
inline constexpr std::string_view reference_role = "item_reference";

/// Reasoning, text and calls are items of their own here, and one message in a chat.
void add_item(chat_message item, std::vector<chat_message>& messages);

struct item_place {
  std::string response_id;
  std::size_t index = 0;
};

/// Where the item with this id would be.
item_place place_of(std::string_view item_id);

response_request parse_response_request(std::string_view body, const parse_context& context);

/// Our own message: ends the response with that id or, without one, that of the message's stream.
struct response_cancellation {
  std::string response_id;
};

struct socket_message {
  std::string stream_id;  ///< Empty for the unnamed stream.
  std::variant<api_error, response_request, response_cancellation> content;
};

/// A message that is refused becomes an `api_error`, on its stream if that can be read.
socket_message parse_socket_message(std::string_view text, const parse_context& context);

std::string socket_error_event(const api_error& cause, std::string_view stream_id);

struct response_description {
  std::string id;
  std::string stream_id;  ///< Repeated on each event, unless it is empty.
  std::string settings;   ///< The request's fields that a response repeats, as JSON members.
  bool generates = true;
  std::shared_ptr<const response_tools> tools;
};

/// The reply fills `result` as it ends.
std::unique_ptr<reply> make_response_reply(response_description description,
                                           std::shared_ptr<response_result> result);

}  // namespace troupe::server
