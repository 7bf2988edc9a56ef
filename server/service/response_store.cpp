#include "troupe/server/service/response_store.hpp"

#include <algorithm>
#include <bit>

namespace troupe::server {
namespace {

/// An estimate of the nodes and ids around an entry or a turn.
constexpr std::int64_t bookkeeping_bytes = 256;

std::int64_t own_bytes_of(const std::vector<chat_message>& messages) {
  auto bytes = bookkeeping_bytes;
  for (const auto& message : messages) {
    bytes += response_store::bytes_of(message);
  }
  return bytes;
}

std::int64_t own_bytes_of(const response_store::entry& response) {
  return std::ssize(response.object) + own_bytes_of(response.items) +
         bytes_of(response.declared_tools);
}

}  // namespace

/// Counts in its tenant's bytes for as long as a later turn, an id or an open request holds it.
class response_store::turn {
public:
  turn(conversation earlier, std::vector<chat_message> added, std::int64_t& tenant_bytes)
      : previous(std::move(earlier)),
        messages(std::move(added)),
        own_bytes(own_bytes_of(messages)),
        conversation_bytes(own_bytes + bytes_of(previous)),
        tenant_bytes_(tenant_bytes) {
    tenant_bytes_ += own_bytes;
  }

  turn(const turn&) = delete;
  turn& operator=(const turn&) = delete;

  ~turn() {
    tenant_bytes_ -= own_bytes;
    // In a loop, since a long conversation would overflow the stack.
    while (previous && previous.use_count() == 1) {
      previous = std::exchange(previous->previous, nullptr);
    }
  }

  conversation previous;
  const std::vector<chat_message> messages;
  const std::int64_t own_bytes;
  const std::int64_t conversation_bytes;

private:
  std::int64_t& tenant_bytes_;
};

namespace {

std::int64_t size_of(const response_store::entry& response) {
  return own_bytes_of(response) + response.history->own_bytes;
}

/// The sizes in one group differ by a factor of 16 at most.
int group_of(const response_store::entry& response) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size_of(response)))) / 4;
}

}  // namespace

void response_store::add(entry response, std::vector<chat_message> messages) {
  auto& owner = accounts_[response.visible_to.tenant];
  response.history =
      std::make_shared<turn>(std::move(response.history), std::move(messages), owner.bytes);
  if (response.history->conversation_bytes + own_bytes_of(response) > capacity_) {
    return;
  }
  auto& group = owner.groups[group_of(response)];
  group.bytes += size_of(response);
  owner.bytes += own_bytes_of(response);
  const auto added = group.by_last_use.insert(group.by_last_use.end(), std::move(response));
  owner.by_socket_and_id.emplace(std::pair(added->visible_to.socket, added->id), added);
  while (auto* largest = find_account_to_shrink()) {
    largest->evict_one();
  }
}

const response_store::entry* response_store::find(const std::string& id, audience asking) {
  auto& owner = accounts_[asking.tenant];
  for (const auto socket : {asking.socket, std::uint64_t{0}}) {
    if (const auto found = owner.by_socket_and_id.find({socket, id});
        found != owner.by_socket_and_id.end()) {
      auto& order = owner.groups.at(group_of(*found->second)).by_last_use;
      order.splice(order.end(), order, found->second);
      return &order.back();
    }
  }
  return nullptr;
}

void response_store::erase(const std::string& id, audience owner) {
  auto& held = accounts_[owner.tenant];
  if (const auto found = held.by_socket_and_id.find({owner.socket, id});
      found != held.by_socket_and_id.end()) {
    held.erase(found);
  }
}

void response_store::erase_all_of(audience owner) {
  auto& held = accounts_[owner.tenant];
  auto next = held.by_socket_and_id.lower_bound({owner.socket, ""});
  while (next != held.by_socket_and_id.end() && next->first.first == owner.socket) {
    next = held.erase(next);
  }
}

std::int64_t response_store::bytes() const {
  std::int64_t total = 0;
  for (const auto& [tenant, held] : accounts_) {
    total += held.bytes;
  }
  return total;
}

response_store::account* response_store::find_account_to_shrink() {
  if (bytes() <= capacity_) {
    return nullptr;
  }
  account* largest = nullptr;
  auto most = capacity_ / std::ssize(accounts_);  // A tenant always keeps an equal part.
  for (auto& [tenant, held] : accounts_) {
    if (held.bytes > most && !held.groups.empty()) {
      most = held.bytes;
      largest = &held;
    }
  }
  return largest;
}

auto response_store::account::erase(entry_index::iterator found) -> entry_index::iterator {
  const auto group = groups.find(group_of(*found->second));
  bytes -= own_bytes_of(*found->second);
  group->second.bytes -= size_of(*found->second);
  group->second.by_last_use.erase(found->second);
  if (group->second.by_last_use.empty()) {
    groups.erase(group);
  }
  return by_socket_and_id.erase(found);
}

void response_store::account::evict_one() {
  const auto largest = std::max_element(groups.begin(), groups.end(), [](auto& a, auto& b) {
    return a.second.bytes < b.second.bytes;
  });
  const auto& oldest = largest->second.by_last_use.front();
  erase(by_socket_and_id.find({oldest.visible_to.socket, oldest.id}));
}

std::int64_t response_store::bytes_of(const conversation& history) {
  return history ? history->conversation_bytes : 0;
}

std::int64_t response_store::bytes_of(const chat_message& message) {
  auto bytes = sizeof message + message.content.size() + message.reasoning.size() +
               message.tool_call_id.size() + message.generated_tokens.size() * sizeof(token_id);
  for (const auto& call : message.tool_calls) {
    bytes += sizeof call + call.id.size() + call.name.size() + call.arguments.size();
  }
  return static_cast<std::int64_t>(bytes);
}

std::vector<chat_message> response_store::messages_of(const conversation& history) {
  std::vector<const turn*> newest_first;
  for (const auto* each = history.get(); each != nullptr; each = each->previous.get()) {
    newest_first.push_back(each);
  }
  std::vector<chat_message> messages;
  for (auto each = newest_first.rbegin(); each != newest_first.rend(); ++each) {
    messages.insert(messages.end(), (*each)->messages.begin(), (*each)->messages.end());
  }
  return messages;
}

}  // namespace troupe::server
