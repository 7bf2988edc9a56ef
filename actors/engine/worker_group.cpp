#include "troupe/actors/engine/worker_group.hpp"

#include <algorithm>
#include <list>

#include <caf/io/middleman.hpp>
#include <caf/openssl/publish.hpp>

#include "troupe/actors/engine/build_id.hpp"
#include "troupe/actors/engine/child_process.hpp"
#include "troupe/actors/engine/rank_plan.hpp"
#include "troupe/actors/worker/weights/fingerprint.hpp"
#include "troupe/actors/worker/worker_actor.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe::engine {
namespace {

using clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds tick_interval{500};

class group_shell {
public:
  group_shell(worker_group_actor::pointer self, engine_options options, group_terms terms,
              scheduler_actor scheduler)
      : self_(self),
        options_(std::move(options)),
        terms_(std::move(terms)),
        scheduler_(std::move(scheduler)),
        workers_(options_.tp_size),
        parts_(options_.tp_size) {}

  group_shell(const group_shell&) = delete;
  group_shell& operator=(const group_shell&) = delete;

  ~group_shell() {
    close_port();
    for (const auto& worker : workers_) {
      if (worker) {
        caf::anon_send_exit(worker, caf::exit_reason::user_shutdown);
      }
    }
  }

  worker_group_actor::behavior_type make_behavior() {
    return {
        [this](form_group) -> caf::result<worker_list> {
          forming_ = self_->make_response_promise<worker_list>();
          guarded([&] { tick(); });
          return forming_;
        },
        [this](const join_group& offer, const worker_actor& worker) -> caf::result<group_joined> {
          try {
            const auto rank = choose_rank(offer);
            add(rank, worker, offer.name);
            return group_joined{rank};
          } catch (const failure& refusal) {
            log::warning("{}", refusal.what());
            return to_caf_error(refusal.to_error());
          }
        },
        [this](exchange_part& part) { return exchange(std::move(part)); },
        [](heartbeat) {},
        [this](supervision_tick) { guarded([&] { tick(); }); },
    };
  }

private:
  void start_workers() {
    if (worker::stamp_of(options_.model_path) != terms_.stamp) {
      throw failure(
          errc::worker_failed,
          fmt::format("the checkpoint in {} has changed since the start", options_.model_path));
    }
    if (options_.has_worker_processes()) {
      open_port();
      for (std::int32_t rank = 0; rank < options_.local_workers(); ++rank) {
        children_.emplace_back(command_of_rank(options_, rank, *port_),
                               environment_of_rank(options_, rank));
      }
    } else {
      add(0, spawn_worker(self_->home_system(), site_of_rank(options_, 0)), "in this process");
    }
  }

  void open_port() {
    if (!compat::has_mutual_tls(self_->home_system())) {
      throw failure(errc::invalid_options,
                    "worker processes need enable_worker_processes on the actor system's config");
    }
    if (options_.remote_workers > 0) {
      fingerprint_ = worker::fingerprint_of(options_.model_path);
    }
    const auto address = fmt::format("{}:{}", options_.worker_host, options_.worker_port);
    const auto port = caf::openssl::publish(worker_group_actor{self_}, options_.worker_port,
                                            options_.worker_host.c_str(), true);
    if (!port) {
      throw failure(errc::invalid_options, fmt::format("cannot listen for workers at {}: {}",
                                                       address, to_string(port.error())));
    }
    port_ = *port;
    if (options_.remote_workers > 0) {
      log::info("waiting for {} remote workers at {}", options_.remote_workers, address);
    }
  }

  /// The port is open only while ranks are missing.
  void close_port() {
    if (const auto port = std::exchange(port_, std::nullopt)) {
      static_cast<void>(
          self_->home_system().middleman().unpublish(worker_group_actor{self_}, *port));
    }
  }

  std::int32_t choose_rank(const join_group& offer) const {
    const auto refuse = [&](errc code, const std::string& reason) {
      return failure(code, fmt::format("the worker {} is refused: {}", offer.name, reason));
    };
    if (offer.build != build_id()) {
      throw refuse(errc::invalid_options,
                   fmt::format("it is another build ({}, not {})", offer.build, build_id()));
    }
    if (!offer.rank && offer.weights != fingerprint_) {
      throw refuse(errc::invalid_model, fmt::format("it has other weights (fingerprint {}, not {})",
                                                    offer.weights, fingerprint_));
    }
    for (std::int32_t rank = 0; rank < options_.tp_size; ++rank) {
      if (!workers_[rank] && (rank < options_.local_workers() ? offer.rank == rank : !offer.rank)) {
        return rank;
      }
    }
    throw refuse(errc::unavailable, "every rank is taken");
  }

  void add(std::int32_t rank, const worker_actor& worker, const std::string& name) {
    workers_[rank] = worker;
    const auto lose = [this, rank, name](const caf::error& cause) {
      const auto reason = from_caf_error(cause);
      quit({errc::worker_failed,
            fmt::format("worker {} ({}) {}", rank, name,
                        reason.code == errc::unavailable ? "has died or does not answer"
                                                         : "failed: " + reason.message)});
    };
    monitors_.watch(self_, worker, lose);
    compat::request(self_, worker, settings_of_rank(options_, rank, terms_.max_context),
                    peer_exchange{worker_group_actor{self_}})
        .then(
            [this](worker_configured) {
              if (++configured_ == options_.tp_size) {
                close_port();
                formed_ = clock::now();
                forming_.deliver(workers_);
              }
            },
            lose);
  }

  caf::result<exchanged_parts> exchange(exchange_part part) {
    parts_.at(part.rank) = std::move(part.bytes);
    auto promise = exchanging_.emplace_back(self_->make_response_promise<exchanged_parts>());
    if (std::ssize(exchanging_) == options_.tp_size) {
      for (auto& waiting : std::exchange(exchanging_, {})) {
        waiting.deliver(exchanged_parts{parts_});
      }
    }
    return promise;
  }

  void tick() {
    if (clock::now() >= started_ && !std::exchange(has_started_, true)) {
      start_workers();
    }
    for (auto& child : children_) {
      if (const auto ending = child.poll()) {
        throw failure(errc::worker_failed, "a worker's process " + *ending);
      }
    }
    if (configured_ < options_.tp_size &&
        clock::now() - started_ > std::chrono::seconds(options_.worker_join_timeout)) {
      throw failure(errc::unavailable,
                    fmt::format("only {} of {} workers joined within worker-join-timeout ({} s)",
                                configured_, options_.tp_size, options_.worker_join_timeout));
    }
    compat::request(self_, scheduler_, get_stats{})
        .then([this](const engine_stats& stats) { watch_progress(stats); },
              [](const caf::error& /*the pool is not open yet*/) {});
    compat::send_after(self_, worker_group_actor{self_}, tick_interval, supervision_tick{});
  }

  /// Heartbeats find a frozen process. This finds a device that hangs in a live one.
  void watch_progress(const engine_stats& stats) {
    if (stats.restarting && formed_ && clock::now() - *formed_ > terms_.load_limit) {
      quit({errc::worker_failed,
            fmt::format("the workers did not load within {} s", terms_.load_limit.count())});
    } else if (stats.steps_in_flight == 0 || stats.steps != steps_) {
      steps_ = stats.steps;
      last_progress_ = clock::now();
    } else if (clock::now() - last_progress_ > std::chrono::seconds(options_.watchdog_timeout)) {
      quit({errc::worker_failed, fmt::format("a step took longer than watchdog-timeout ({} s)",
                                             options_.watchdog_timeout)});
    }
  }

  template <class Action>
  void guarded(const Action& action) {
    try {
      action();
    } catch (const std::exception& thrown) {
      quit(to_error(thrown));
    }
  }

  /// The exit reason is the one answer; `form_group` gets none.
  void quit(const error& cause) { self_->quit(to_caf_error(cause)); }

  worker_group_actor::pointer self_;
  engine_options options_;
  group_terms terms_;
  scheduler_actor scheduler_;
  compat::monitors monitors_;

  std::optional<std::uint16_t> port_;
  std::string fingerprint_;
  std::list<child_process> children_;
  worker_list workers_;  ///< By rank; null until that rank has joined.
  std::int32_t configured_ = 0;
  caf::typed_response_promise<worker_list> forming_;

  std::vector<std::string> parts_;
  std::vector<caf::typed_response_promise<exchanged_parts>> exchanging_;

  clock::time_point started_ = clock::now() + terms_.delay;
  bool has_started_ = false;
  std::optional<clock::time_point> formed_;
  clock::time_point last_progress_ = started_;
  std::int64_t steps_ = 0;
};

}  // namespace

worker_group_actor spawn_worker_group(caf::actor_system& system, const engine_options& options,
                                      const group_terms& terms, const scheduler_actor& scheduler) {
  // Not detached, although it blocks briefly on ports and processes: CAF's network module may keep
  // a reference past its end, and a system waits until a detached actor has none.
  return compat::spawn<worker_group_actor, group_shell>(system, options, terms, scheduler);
}

}  // namespace troupe::engine
