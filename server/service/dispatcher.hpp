#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "troupe/server/service/job.hpp"

namespace troupe::server {

/// Shows that a request arrived before a drain began. The drain waits until no ticket is left.
using ticket = std::shared_ptr<const void>;

/// Starts jobs, and knows the open ones by their tenants and ids.
class dispatcher {
public:
  explicit dispatcher(const job_context& context);

  /// Null during a drain.
  ticket admit() const { return admission_; }
  /// Refuses a call whose ticket is null. `on_success` may be empty; see `job::hooks`.
  void start(ticket admitted, generation_call call, std::unique_ptr<reply_channel> channel,
             task on_success);
  /// Aborts the request of that tenant or, without one, of every tenant. An unknown id is ignored.
  void abort(const std::string& id, std::optional<tenant_id> tenant);
  void abort_all();
  /// Fails every open job, and every later one.
  void fail_all(const api_error& cause);

  /// Gives out no more tickets, and runs `on_idle` once all that were given out are gone.
  void drain(const task& on_idle);
  bool is_draining() const { return admission_ == nullptr; }
  bool is_idle() const { return open_.empty(); }

private:
  std::optional<api_error> check(const generation_call& call, tenant_id tenant) const;
  void await_tickets(const std::weak_ptr<const void>& tickets, const task& on_idle);

  job_context context_;
  std::shared_ptr<shared_budget> places_;  ///< One for each sample that runs or waits.
  std::map<std::pair<std::string, tenant_id>, std::weak_ptr<job>> open_;
  std::uint64_t started_ = 0;
  ticket admission_ = std::make_shared<char>();
  std::optional<api_error> failure_;
};

/// `options.engine` as the engine is to be given it. With several keys the dispatcher shares out
/// the queue, and the engine must not refuse a tenant the places that were kept for it.
engine_options options_for_engine(const server_options& options);

api_error queue_is_full();
api_error still_loading();
api_error shutting_down();

}  // namespace troupe::server
