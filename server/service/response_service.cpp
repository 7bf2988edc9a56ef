#include "troupe/server/service/response_service.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "troupe/config/support/json.hpp"

namespace troupe::server {
namespace {

/// Each turn copies its conversation on the event loop. The context length alone is no bound, since
/// a chat format may leave reasoning out of the prompt.
constexpr std::int64_t max_conversation_bytes = std::int64_t{32} << 20;

std::string not_found(const std::string& kind, const std::string& id) {
  return "the " + kind + " " + json::excerpt(id) +
         " was not found: it was not stored, or has expired";
}

}  // namespace

void response_service::start(ticket admitted, response_request request, std::uint64_t socket,
                             std::unique_ptr<reply_channel> channel) {
  auto& memory = channel->memory();
  response_store::entry record{.id = request.call.ids.front(),
                               .visible_to = {memory.tenant(), request.store ? 0 : socket}};
  auto& chat = std::get<chat_prompt>(request.call.prompts.front().prompt);
  auto& tools = *request.tools;
  if (const auto refusal = resolve_references(chat.messages, {memory.tenant(), socket}, memory)) {
    channel->refuse(*refusal);
    return;
  }
  if (!request.previous_id.empty()) {
    const auto* previous = store_.find(request.previous_id, {memory.tenant(), socket});
    if (previous == nullptr) {
      channel->refuse({400, not_found("response", request.previous_id), "previous_response_id",
                       "previous_response_not_found"});
      return;
    }
    const auto bytes =
        response_store::bytes_of(previous->history) + bytes_of(previous->declared_tools);
    if (bytes > max_conversation_bytes) {
      channel->refuse({400, "the conversation has grown beyond 32 MiB", "previous_response_id",
                       "context_length_exceeded"});
      return;
    }
    if (!memory.resize(memory.size() + bytes)) {
      channel->refuse(buffers_are_full());
      return;
    }
    record.history = previous->history;
    if (const auto& earlier = previous->declared_tools; !earlier.empty()) {
      tools.insert(tools.begin() + static_cast<std::ptrdiff_t>(request.own_tools), earlier.begin(),
                   earlier.end());
      offer(tools, chat);
    }
  }
  record.declared_tools = without_repeats(
      {tools.begin() + static_cast<std::ptrdiff_t>(request.own_tools), tools.end()});

  auto& messages = chat.messages;
  const auto input = messages.begin() + (request.has_instructions ? 1 : 0);
  auto earlier = response_store::messages_of(record.history);
  task remember;
  if (request.store || socket != 0) {
    remember = [this, record = std::move(record), added = std::vector(input, messages.end()),
                result = request.result]() mutable {
      if (result->answer) {
        added.push_back(*result->answer);
      }
      record.items = result->items;
      if (record.visible_to.socket == 0) {  // No other can be retrieved.
        record.object = result->object;
      }
      store_.add(std::move(record), std::move(added));
    };
  }
  messages.insert(input, std::make_move_iterator(earlier.begin()),
                  std::make_move_iterator(earlier.end()));
  jobs_.start(std::move(admitted), std::move(request.call), std::move(channel),
              std::move(remember));
}

std::optional<api_error> response_service::resolve_references(std::vector<chat_message>& messages,
                                                              response_store::audience asking,
                                                              lease& memory) {
  if (std::ranges::count(messages, reference_role, &chat_message::role) == 0) {
    return std::nullopt;
  }
  std::int64_t bytes = 0;
  for (auto& message : std::exchange(messages, {})) {
    if (message.role == reference_role) {
      const auto [response_id, index] = place_of(message.content);
      const auto* response = store_.find(response_id, asking);
      if (response == nullptr || index >= response->items.size()) {
        return api_error{400, not_found("item", message.content), "input"};
      }
      if ((bytes += response_store::bytes_of(response->items[index])) > max_conversation_bytes) {
        return api_error{400, "the items that are referred to come to more than 32 MiB", "input",
                         "context_length_exceeded"};
      }
      message = response->items[index];
    }
    add_item(std::move(message), messages);
  }
  return memory.resize(memory.size() + bytes) ? std::nullopt : std::optional(buffers_are_full());
}

void response_service::retrieve(const std::string& id, tenant_id tenant, exchange& client) {
  if (const auto* found = store_.find(id, {tenant})) {
    client.respond(json_response(found->object));
  } else {
    client.refuse({404, not_found("response", id)});
  }
}

void response_service::remove(const std::string& id, tenant_id tenant, exchange& client) {
  if (store_.find(id, {tenant}) == nullptr) {
    client.refuse({404, not_found("response", id)});
    return;
  }
  store_.erase(id, {tenant});
  json::writer out;
  out.begin_object().field("id", id).field("object", "response").field("deleted", true);
  client.respond(json_response(out.end_object().take()));
}

}  // namespace troupe::server
