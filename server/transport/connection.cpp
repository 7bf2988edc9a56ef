#include "troupe/server/transport/connection.hpp"

#include <map>

#include <fmt/core.h>

namespace troupe::server {
namespace {

/// A client that has moved no byte of a body or reply for this long is stalled, not just slow.
constexpr std::chrono::seconds stall_time{10};

}  // namespace

connection::connection(connection_set& connections)
    : connections_(connections), limits_(connections.limits) {}

clock::time_point connection::time_in(seconds delay) const {
  return connections_.loop.now() + std::chrono::duration_cast<clock::duration>(delay);
}

void connection::note_send_timeout(const verdict& judged) const {
  connections_.handler->refuse(judged, {408, "the client read nothing of it (--send-timeout)"});
}

connection_set::connection_set(event_loop& owner, const connection_limits& given, std::size_t keys)
    : loop(owner),
      limits(given),
      places_(std::make_shared<shared_budget>(given.max_connections, keys)),
      buffers_(std::make_shared<shared_budget>(given.max_buffered_size, keys, small_buffer_bytes)) {
}

bool connection_set::make_room() {
  return std::ssize(open) < limits.max_connections || close_one_idle(keyless);
}

std::unique_ptr<lease> connection_set::take_place(tenant_id tenant) {
  auto place = std::make_unique<lease>(places_, tenant);
  if (!place->resize(1) && !(close_one_idle(tenant) && place->resize(1))) {
    place.reset();
  }
  return place;
}

api_error connection_set::all_busy() const {
  return {503,
          fmt::format("no connection is free: --max-connections is {}", limits.max_connections)};
}

std::shared_ptr<lease> connection_set::lease_memory(tenant_id tenant) const {
  return std::make_shared<lease>(buffers_, tenant);
}

/// The tenant with the most connections loses the one that has been idle longest. Those within
/// another tenant's reserve are spared.
bool connection_set::close_one_idle(tenant_id asking) {
  struct holding {
    std::size_t connections = 0;
    connection* longest_idle = nullptr;
  };
  std::map<tenant_id, holding> holdings;
  const auto now = loop.now();
  for (const auto& [address, each] : open) {
    auto& [connections, longest] = holdings[each->tenant()];
    ++connections;
    if (each->idle_since() <= (each->has_unsent_output() ? now - stall_time : now) &&
        (longest == nullptr || each->idle_since() < longest->idle_since())) {
      longest = each.get();
    }
  }
  holding largest;
  for (const auto& [tenant, held] : holdings) {
    if (held.longest_idle != nullptr && held.connections > largest.connections &&
        (tenant == asking || places_->is_over_reserve(tenant))) {
      largest = held;
    }
  }
  if (largest.longest_idle != nullptr) {
    largest.longest_idle->close();
  }
  return largest.longest_idle != nullptr;
}

void connection_set::sweep() {
  const auto now = loop.now();
  const bool is_short = buffers_->take_shortage();
  for (const auto& each : snapshot()) {
    if (each->deadline() <= now) {
      each->expire();
    } else if (is_short && each->idle_since() <= now - stall_time &&
               each->buffered_bytes() > small_buffer_bytes &&
               buffers_->is_over_reserve(each->tenant())) {
      handler->refuse({.sender = {each->tenant()}},
                      {408, "it stalled while others needed its memory (--max-buffered-size)"});
      each->close();
    }
  }
}

std::vector<std::shared_ptr<connection>> connection_set::snapshot() const {
  std::vector<std::shared_ptr<connection>> all;
  all.reserve(open.size());
  for (const auto& entry : open) {
    all.push_back(entry.second);
  }
  return all;
}

}  // namespace troupe::server
