#include "troupe/tests/simulation/simulation.hpp"

#include <algorithm>
#include <deque>

#include "troupe/actors/cache_manager/cache_manager_actor.hpp"
#include "troupe/actors/scheduler/scheduler_actor.hpp"
#include "troupe/tests/simulation/fake_worker.hpp"
#include "troupe/tests/simulation/seeded_actor_system.hpp"

namespace troupe::simulation {
namespace {

/// Far above what any seed needs, so that a livelock ends.
constexpr std::int32_t most_deliveries = 500'000;
/// When nothing else moves, only sequences that wait for room on the host need the clock.
constexpr std::int32_t most_quiet_ticks = 100;

/// What the simulation's own actors share.
struct world {
  world(std::uint64_t seed, coverage& counts)
      : random(seed), shape(random), seen(counts), users(random, shape, counts) {}

  void report(std::string problem) {
    if (!failure) {
      failure = std::move(problem);
    }
  }

  template <class Check>
  void guard(Check check) {
    try {
      check();
    } catch (const std::exception& thrown) {
      report(thrown.what());
    }
  }

  auto reporter() {
    return [this](const caf::error& cause) { report(from_caf_error(cause).message); };
  }

  dice random;
  scenario shape;
  coverage& seen;
  clients users;
  std::int64_t steps_planned = 0;
  std::int64_t steps_run = 0;
  std::vector<fake_disk> disks = std::vector<fake_disk>(shape.workers);  ///< By rank.
  std::vector<worker_actor> workers;                                     ///< Of every generation.
  std::int32_t generation = 0;  ///< Workers of an earlier one are dead.
  // By step. Here every rank draws under the first one's masks, and all must draw alike.
  std::map<std::uint64_t, std::vector<token_mask>> masks;
  std::map<std::uint64_t, std::string> results;
  bool is_restarting = false;
  bool pool_is_open = false;
  bool finished = false;
  std::optional<std::string> failure;
};

class worker_shell {
public:
  worker_shell(worker_actor::pointer self, world* shared, std::int32_t rank,
               std::int32_t generation)
      : self_(self), world_(*shared), disk_(shared->disks.at(rank)), generation_(generation) {}

  worker_actor::behavior_type make_behavior() {
    return {
        [](const worker_settings&, const peer_exchange&) { return worker_configured{}; },
        [this](load_model) {
          return worker_report{.geometry = world_.shape.geometry,
                               .free_bytes = 1 << 30,
                               .host = {1 << 30},
                               .has_draft_head = world_.shape.has_draft_head};
        },
        [this](const bind_worker& binding, const step_result_sink& results,
               const tier_report_sink& reports) {
          const engine_options& options = world_.shape.options;
          device_.emplace(binding, options.max_running_requests, options.step_tokens(), &disk_);
          reports_ = reports;
          results_ = binding.reports_results ? results : step_result_sink{};
          return worker_bound{};
        },
        [this](batch& work) {
          queued_.push_back(std::move(work));
          signal();
        },
        [this](step_masks& arrived) {
          world_.masks[arrived.step] = std::move(arrived.masks);
          for (const worker_actor& worker : world_.workers) {
            compat::send(self_, worker, device_signal{});
          }
        },
        [this](const device_signal&) {
          is_signalled_ = false;
          if (generation_ == world_.generation) {
            world_.guard([&] { take_turn(); });
          }
        },
    };
  }

private:
  void signal() {
    if (!std::exchange(is_signalled_, true)) {
      compat::send(self_, worker_actor{self_}, device_signal{});
    }
  }

  void take_turn() {
    dice& random = world_.random;
    if (!device_) {
      TROUPE_ENSURE(queued_.empty());
      return;
    }
    const bool lags = !queued_.empty() && !random.one_in(world_.shape.device_lag);
    if (!lags && !queued_.empty()) {
      run_oldest();
    }
    fake_tiers& tiers = device_->tiers();
    if (tiers.ready() > 0 && random.one_in(world_.shape.tier_lag)) {
      const std::int32_t health = world_.shape.disk_health;
      tiers.run(random.below(static_cast<std::int64_t>(tiers.ready())),
                health > 0 && random.one_in(health));
      if (health > 0 && !disk_.empty() && random.one_in(4 * health)) {
        disk_.erase(std::next(disk_.begin(), random.below(std::ssize(disk_))));
      }
    }
    for (tier_report& report : tiers.take_reports()) {
      compat::send(self_, reports_, std::move(report));
    }
    if (lags || tiers.ready() > 0 || (!queued_.empty() && !has_run_forward_)) {
      signal();
    }
  }

  void run_oldest() {
    const batch& work = queued_.front();
    if (!std::exchange(has_run_forward_, true)) {
      const std::int64_t stalls = device_->stalls();
      device_->forward(work);
      world_.seen["steps that wait for a copy"] += device_->stalls() - stalls;
    }
    if (work.sequences.empty()) {
      has_run_forward_ = false;
      queued_.pop_front();
      return;
    }
    if (std::ranges::any_of(work.sequences, &batch_sequence::masked) &&
        !world_.masks.contains(work.step)) {
      ++world_.seen["draws that wait for a mask"];
      return;
    }
    step_result result = device_->sample(work, world_.masks[work.step], world_.shape.slowness);
    if (world_.shape.workers > 1) {
      const std::string drawn = wire::encode(result);
      TROUPE_ENSURE(world_.results.try_emplace(work.step, drawn).first->second == drawn);
    }
    has_run_forward_ = false;
    queued_.pop_front();
    if (results_) {
      if (++world_.steps_run > world_.steps_planned) {
        ++world_.seen["results ahead of their plan's answer"];
      }
      compat::send(self_, results_, std::move(result));
    }
  }

  worker_actor::pointer self_;
  world& world_;
  fake_disk& disk_;
  std::int32_t generation_;
  bool is_signalled_ = false;
  std::optional<fake_worker> device_;
  std::deque<batch> queued_;
  bool has_run_forward_ = false;  ///< For the oldest batch.
  step_result_sink results_;
  tier_report_sink reports_;
};

worker_list spawn_workers(caf::actor_system& system, world& shared) {
  worker_list workers;
  for (std::int32_t rank = 0; rank < shared.shape.workers; ++rank) {
    workers.push_back(
        compat::spawn<worker_actor, worker_shell>(system, &shared, rank, shared.generation));
    shared.workers.push_back(workers.back());
  }
  return workers;
}

/// Stands between the scheduler and the cache manager, to check plans.
class relay_shell {
public:
  relay_shell(cache_manager_actor::pointer self, world* shared, cache_manager_actor real)
      : self_(self), world_(*shared), real_(std::move(real)) {}

  cache_manager_actor::behavior_type make_behavior() {
    return {
        [this](open_pool open, const worker_list& workers, const step_result_sink& results) {
          return compat::delegate(self_, real_, open, workers, results);
        },
        [this](step_plan& plan) { return relay(plan); },
        [this](const step_masks& masks) { compat::send(self_, real_, masks); },
        [this](const tier_report& report) { compat::send(self_, real_, report); },
        [this](disk_patience_tick tick) { compat::send(self_, real_, tick); },
        [this](get_stats question) { return compat::delegate(self_, real_, question); },
        [this](save_cache save) { return compat::delegate(self_, real_, save); },
        [this](flush_cache flush) { return compat::delegate(self_, real_, flush); },
    };
  }

private:
  caf::result<step_planned> relay(step_plan& plan) {
    world_.guard([&] { world_.users.note(plan); });
    auto promise = self_->make_response_promise<step_planned>();
    compat::request(self_, real_, plan)
        .then(
            [this, plan, promise](step_planned& planned) mutable {
              world_.guard([&] { check(plan, planned); });
              promise.deliver(std::move(planned));
            },
            world_.reporter());
    return promise;
  }

  void check(const step_plan& plan, const step_planned& planned) {
    world_.users.check(plan, planned);
    if (!planned.spans.empty()) {
      const std::int64_t in_flight = ++world_.steps_planned - world_.steps_run;
      TROUPE_ENSURE(in_flight <= max_steps_in_flight);
      if (in_flight == max_steps_in_flight) {
        ++world_.seen["steps queued behind another"];
      }
    }
  }

  cache_manager_actor::pointer self_;
  world& world_;
  cache_manager_actor real_;
};

enum client_move : std::int32_t {
  submit,
  cancel,
  flush,
  read_stats,
  send_masks,
  tick,
  disk_tick,
  save,
  restart,
  finish
};

using client_actor =
    compat::typed_actor<caf::result<void>(std::int32_t), caf::result<void>(step_output)>;

class client_shell {
public:
  client_shell(client_actor::pointer self, world* shared, scheduler_actor scheduler,
               cache_manager_actor cache_manager)
      : self_(self),
        world_(*shared),
        scheduler_(std::move(scheduler)),
        cache_manager_(std::move(cache_manager)) {
    monitors_.watch(self, scheduler_, world_.reporter());
    monitors_.watch(self, cache_manager_, world_.reporter());
    start_workers();
  }

  client_actor::behavior_type make_behavior() {
    return {
        [this](std::int32_t move) { world_.guard([&] { make(static_cast<client_move>(move)); }); },
        [this](const step_output& output) { world_.guard([&] { world_.users.check(output); }); },
    };
  }

private:
  void make(client_move move) {
    if (move == submit && world_.users.has_requests_left()) {
      send_request();
    } else if (move == cancel) {
      if (const auto id = world_.users.drop_one()) {
        compat::send(self_, scheduler_, drop_sequences{{*id}});
      }
    } else if (move == flush || move == finish) {
      send_flush(move == finish);
    } else if (move == read_stats) {
      send_stats_request(false);
    } else if (move == send_masks) {
      compat::send(self_, scheduler_, world_.users.pay_masks());
    } else if (move == tick) {
      compat::send(self_, scheduler_, mask_patience_tick{});
    } else if (move == disk_tick) {
      compat::send(self_, cache_manager_, disk_patience_tick{});
    } else if (move == save) {
      compat::request(self_, scheduler_, save_cache{})
          .then([this](cache_saved) { ++world_.seen["saves"]; },
                [this](const caf::error& cause) { expect_passing(cause); });
    } else if (move == restart) {
      ++world_.generation;
      compat::request(self_, scheduler_, pause_steps{})
          .then([this](steps_paused) { start_workers(); }, world_.reporter());
    }
  }

  /// The disks are all that is left of earlier workers.
  void start_workers() {
    compat::request(self_, cache_manager_, open_pool{}, spawn_workers(self_->home_system(), world_),
                    step_result_sink{scheduler_})
        .then(
            [this](const pool_opened&) {
              if (std::exchange(world_.pool_is_open, true)) {
                world_.users.on_restart();
                world_.steps_planned = world_.steps_run = 0;
                compat::send(self_, scheduler_, resume_steps{world_.shape.context_length});
                world_.is_restarting = false;
              }
            },
            world_.reporter());
  }

  void expect_passing(const caf::error& cause) {
    const error refusal = from_caf_error(cause);
    if (refusal.code != errc::busy &&
        (refusal.code != errc::unavailable || world_.generation == 0)) {
      world_.report(refusal.message);
    }
  }

  void send_request() {
    submit_sequences request = world_.users.next_request();
    std::vector<sequence_id> ids;
    while (ids.size() < request.seeds.size()) {
      ids.emplace_back(request.first_id.value() + ids.size());
    }
    compat::request(self_, scheduler_, std::move(request), step_output_sink{client_actor{self_}})
        .then(
            [this, ids](sequences_queued) {
              std::ranges::for_each(ids, [&](auto id) { world_.users.owe_mask(id); });
            },
            [this, ids](const caf::error& cause) {
              world_.guard([&] {
                TROUPE_ENSURE(from_caf_error(cause).code == errc::overloaded);
                world_.users.on_refused(ids);
              });
            });
  }

  void send_flush(bool is_last) {
    compat::request(self_, scheduler_, flush_cache{})
        .then(
            [this, is_last](cache_flushed) {
              if (is_last) {
                send_stats_request(true);
              } else {
                ++world_.seen["flushes"];
              }
            },
            [this, is_last](const caf::error& cause) {
              is_last ? world_.report(from_caf_error(cause).message) : expect_passing(cause);
            });
  }

  void send_stats_request(bool is_last) {
    compat::request(self_, scheduler_, get_stats{})
        .then(
            [this, is_last](const engine_stats& stats) {
              world_.guard(
                  [&] { is_last ? world_.users.check_clean(stats) : world_.users.check(stats); });
              world_.finished = world_.finished || is_last;
            },
            world_.reporter());
  }

  client_actor::pointer self_;
  world& world_;
  scheduler_actor scheduler_;
  cache_manager_actor cache_manager_;
  compat::monitors monitors_;
};

/// Delivers messages in a random order, and now and then has the client make a move.
void drive(seeded_actor_system& actors, world& shared, const client_actor& client) {
  dice& random = shared.random;
  const auto prompt = [&](std::int32_t move) { compat::anon_send(client, move); };
  bool finishing = false;
  std::int32_t restarts_left = shared.shape.restarts;
  std::int32_t quiet_ticks = 0;
  for (std::int32_t deliveries = 0; !shared.failure && !shared.finished; ++deliveries) {
    const bool is_quiet = actors.ready_actors() == 0;
    if (deliveries == most_deliveries) {
      shared.report("the engine is in a livelock");
    } else if (shared.users.owes_masks() && (is_quiet || random.one_in(8))) {
      prompt(random.one_in(is_quiet ? 4 : 32) ? tick : send_masks);
    } else if (!shared.shape.options.cache_dir.empty() &&
               (is_quiet ? shared.users.has_open_sequences() && ++quiet_ticks < most_quiet_ticks
                         : random.one_in(shared.shape.disk_health > 0 ? 32 : 512))) {
      prompt(disk_tick);
    } else if (is_quiet && (shared.users.has_open_sequences() || finishing)) {
      shared.report("the engine has stopped with a request unanswered");
    } else if (!shared.users.has_requests_left() && !shared.users.has_open_sequences() &&
               !shared.is_restarting && !std::exchange(finishing, true)) {
      prompt(finish);
    } else if (restarts_left > 0 && shared.pool_is_open && !shared.is_restarting && !finishing &&
               random.one_in(shared.shape.crowded ? 1024 : 256)) {
      --restarts_left;
      shared.is_restarting = true;
      prompt(restart);
    } else if (shared.pool_is_open && shared.users.has_requests_left() &&
               (is_quiet || random.one_in(1 + shared.shape.pace))) {
      const std::int32_t move =
          random.one_in(4) ? random.one_of({cancel, cancel, read_stats, flush, save}) : submit;
      prompt(move == flush && shared.shape.revisits && !random.one_in(4) ? save : move);
    } else if (!finishing && shared.pool_is_open &&
               random.one_in(shared.shape.crowded ? 2048 : 256)) {
      prompt(random.one_of({cancel, read_stats}));
    } else {
      TROUPE_ENSURE(!is_quiet);
      actors.run(random.below(static_cast<std::int64_t>(actors.ready_actors())));
    }
  }
}

}  // namespace

std::optional<std::string> simulate(std::uint64_t seed, coverage& seen) {
  world shared(seed, seen);
  seeded_actor_system actors;
  caf::actor_system& system = actors.get();
  const engine_options& options = shared.shape.options;

  const auto cache_manager = spawn_cache_manager(system, options, cache_audits::every_step);
  const auto relay =
      compat::spawn<cache_manager_actor, relay_shell>(system, &shared, cache_manager);
  const auto scheduler = spawn_scheduler(system, options, relay);
  const auto client =
      compat::spawn<client_actor, client_shell>(system, &shared, scheduler, cache_manager);
  shared.guard([&] { drive(actors, shared, client); });
  auto failure = shared.failure;

  const auto stop = [](const auto&... actor) {
    (caf::anon_send_exit(actor, caf::exit_reason::kill), ...);
  };
  stop(client, scheduler, relay, cache_manager);
  for (const worker_actor& worker : std::exchange(shared.workers, {})) {
    stop(worker);
  }
  while (actors.ready_actors() > 0) {
    actors.run(0);
  }
  return failure;
}

}  // namespace troupe::simulation
