#include "troupe/actors/engine/worker_group.hpp"

#include <list>

#include <caf/io/middleman.hpp>
#include <caf/openssl/publish.hpp>

#include "troupe/actors/engine/child_process.hpp"
#include "troupe/actors/engine/joining.hpp"
#include "troupe/actors/engine/rank_plan.hpp"
#include "troupe/actors/worker/worker_actor.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe::engine {
namespace {

constexpr std::chrono::milliseconds poll_interval{500};

class group_shell {
public:
  group_shell(worker_group_actor::pointer self, engine_options options, group_terms terms,
              supervisor_actor supervisor)
      : self_(self),
        options_(std::move(options)),
        terms_(std::move(terms)),
        supervisor_(std::move(supervisor)),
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
          try {
            start_workers();
          } catch (const std::exception& thrown) {
            quit(to_error(thrown));
          }
          return forming_;
        },
        [this](const join_group& offer, const worker_actor& worker) -> caf::result<group_joined> {
          try {
            const auto rank = choose_rank(offer);
            add(rank, worker, offer.name);
            report_heartbeat(rank);
            return group_joined{rank};
          } catch (const failure& refusal) {
            log::warning("{}", refusal.what());
            return to_caf_error(refusal.to_error());
          }
        },
        [this](exchange_part& part) { return exchange(std::move(part)); },
        [this](heartbeat beat) { report_heartbeat(beat.rank); },
        [this](supervision_tick) { poll_children(); },
    };
  }

private:
  void start_workers() {
    if (options_.has_worker_processes()) {
      open_port();
      for (std::int32_t rank = 0; rank < options_.local_workers(); ++rank) {
        children_.emplace_back(command_of_rank(options_, rank, *port_),
                               environment_of_rank(options_, rank));
      }
      poll_children();
    } else {
      add(0, spawn_worker(self_->home_system(), site_of_rank(options_, 0)), "in this process");
    }
  }

  void open_port() {
    if (!compat::has_mutual_tls(self_->home_system())) {
      throw failure(errc::invalid_options,
                    "worker processes need enable_worker_processes on the actor system's config");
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
    if (!offer.rank && offer.weights != terms_.fingerprint) {
      throw refuse(errc::invalid_model, fmt::format("it has other weights (fingerprint {}, not {})",
                                                    offer.weights, terms_.fingerprint));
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
            fmt::format(
                "worker {} ({}) {}", rank, name,
                reason.code == errc::unavailable ? "has died" : "failed: " + reason.message)});
    };
    monitors_.watch(self_, worker, lose);
    compat::request(self_, worker, settings_of_rank(options_, rank, terms_.max_context),
                    peer_exchange{worker_group_actor{self_}})
        .then(
            [this](worker_configured) {
              if (++configured_ == options_.tp_size) {
                close_port();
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

  void report_heartbeat(std::int32_t rank) {
    compat::send(self_, supervisor_, heartbeat{rank, terms_.generation});
  }

  /// Finds a process that ends before it has joined, which no monitor watches yet.
  void poll_children() {
    for (auto& child : children_) {
      if (const auto ending = child.poll()) {
        quit({errc::worker_failed, "a worker's process " + *ending});
        return;
      }
    }
    if (port_) {
      compat::send_after(self_, worker_group_actor{self_}, poll_interval, supervision_tick{});
    }
  }

  /// `form_group` gets no answer then.
  void quit(const error& cause) {
    compat::send(self_, supervisor_, group_lost{terms_.generation, cause});
    self_->quit(to_caf_error(cause));
  }

  worker_group_actor::pointer self_;
  engine_options options_;
  group_terms terms_;
  supervisor_actor supervisor_;
  compat::monitors monitors_;

  std::optional<std::uint16_t> port_;
  std::list<child_process> children_;
  worker_list workers_;  ///< By rank; null until that rank has joined.
  std::int32_t configured_ = 0;
  caf::typed_response_promise<worker_list> forming_;

  std::vector<std::string> parts_;
  std::vector<caf::typed_response_promise<exchanged_parts>> exchanging_;
};

}  // namespace

worker_group_actor spawn_worker_group(caf::actor_system& system, const engine_options& options,
                                      const group_terms& terms,
                                      const supervisor_actor& supervisor) {
  // It blocks briefly on ports and processes, but must not be detached. CAF's network module may
  // hold a reference to it for good, and the actor system's destructor would wait for that.
  return compat::spawn<worker_group_actor, group_shell>(system, options, terms, supervisor);
}

}  // namespace troupe::engine
