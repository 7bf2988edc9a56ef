#include "troupe/server/service/dispatcher.hpp"

#include <algorithm>
#include <limits>

#include <fmt/core.h>

#include "troupe/config/support/json.hpp"

namespace troupe::server {
namespace {

constexpr seconds drain_poll_interval{0.01};

std::int64_t sequences_of(const generation_call& call) {
  return std::ssize(call.prompts) * call.prompts.front().samples;
}

std::int64_t places_of(const engine_options& engine) {
  return std::int64_t{engine.max_running_requests} + engine.max_queued_requests;
}

/// These get no 429, since a retry could not succeed.
std::optional<api_error> check_size(const generation_call& call, const server_options& options) {
  const auto sequences = sequences_of(call);
  const auto refuse = [&](std::int64_t limit, const char* flags) {
    return api_error{400,
                     fmt::format("prompts times n come to {}, and may be at most {} ({})",
                                 sequences, limit, flags),
                     "n"};
  };
  if (call.prompts.size() > 1 && sequences > options.requests.max_batch_size) {
    return refuse(options.requests.max_batch_size, "--max-batch-size");
  }
  if (const auto room = places_of(options.engine); sequences > room) {
    return refuse(room, "--max-running-requests and --max-queued-requests");
  }
  return std::nullopt;
}

}  // namespace

dispatcher::dispatcher(const job_context& context)
    : context_(context),
      places_(std::make_shared<shared_budget>(places_of(context.options.engine),
                                              context.options.api_keys.size())) {}

void dispatcher::start(ticket admitted, generation_call call,
                       std::unique_ptr<reply_channel> channel, task on_success) {
  const auto tenant = channel->memory().tenant();
  if (const auto refusal = admitted ? check(call, tenant) : shutting_down()) {
    channel->refuse(*refusal);
    return;
  }
  auto places = std::make_unique<lease>(places_, tenant);
  if (!places->resize(sequences_of(call))) {
    channel->refuse(queue_is_full());
    return;
  }
  const auto ids = call.ids;
  auto forget = [this, ids, tenant, admitted = std::move(admitted)] {
    for (const auto& id : ids) {
      open_.erase({id, tenant});
    }
  };
  const auto started =
      std::make_shared<job>(context_, std::move(call), std::move(channel), std::move(places),
                            job::hooks{std::move(on_success), std::move(forget)});
  for (const auto& id : ids) {
    open_.try_emplace({id, tenant}, started);
  }
  started->start(++started_);
}

std::optional<api_error> dispatcher::check(const generation_call& call, tenant_id tenant) const {
  for (const auto& id : call.ids) {
    if (open_.contains({id, tenant})) {
      return api_error{400, "rid " + json::excerpt(id) + " belongs to an open request", "rid"};
    }
  }
  return failure_ ? failure_ : check_size(call, context_.options);
}

void dispatcher::abort(const std::string& id, std::optional<tenant_id> tenant) {
  for (auto each = open_.lower_bound({id, keyless}); each != open_.end() && each->first.first == id;
       ++each) {
    if (!tenant || each->first.second == *tenant) {
      each->second.lock()->abort(id);
    }
  }
}

void dispatcher::abort_all() {
  for (const auto& [name, open] : open_) {
    open.lock()->abort(name.first);
  }
}

void dispatcher::fail_all(const api_error& cause) {
  failure_ = cause;
  const auto failing = open_;  // A job that fails leaves the map.
  for (const auto& entry : failing) {
    if (const auto open = entry.second.lock()) {
      open->fail(cause);
    }
  }
}

void dispatcher::drain(const task& on_idle) {
  const std::weak_ptr<const void> tickets = admission_;
  admission_.reset();
  await_tickets(tickets, on_idle);
}

void dispatcher::await_tickets(const std::weak_ptr<const void>& tickets, const task& on_idle) {
  if (tickets.expired()) {
    on_idle();
  } else {
    context_.loop.after(drain_poll_interval, [=, this] { await_tickets(tickets, on_idle); });
  }
}

engine_options options_for_engine(const server_options& options) {
  auto engine = options.engine;
  if (options.has_several_keys()) {
    // Reserves are granted even while one very large request holds nearly every place.
    engine.max_queued_requests = static_cast<std::int32_t>(
        std::min<std::int64_t>(2 * places_of(engine), std::numeric_limits<std::int32_t>::max()));
  }
  return engine;
}

api_error queue_is_full() {
  return {429, "the queue is full (--max-queued-requests)", "", "overloaded"};
}

api_error still_loading() {
  return {503, "the model is still loading", "", "unavailable"};
}

api_error shutting_down() {
  return {503, "the server is shutting down", "", "unavailable"};
}

}  // namespace troupe::server
