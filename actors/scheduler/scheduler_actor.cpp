#include "troupe/actors/scheduler/scheduler_actor.hpp"

#include <algorithm>
#include <chrono>
#include <vector>

#include "troupe/actors/scheduler/scheduler.hpp"

namespace troupe {
namespace {

/// Well above what a grammar takes for a mask in a place where it has not been before.
constexpr std::chrono::milliseconds mask_patience{200};

class scheduler_shell {
public:
  scheduler_shell(scheduler_actor::pointer self, const engine_options& options,
                  cache_manager_actor cache_manager)
      : self_(self), cache_manager_(std::move(cache_manager)), scheduler_(options) {}

  scheduler_actor::behavior_type make_behavior() {
    return {
        [this](submit_sequences& submitted, step_output_sink& sink) {
          sink_ = std::move(sink);
          return submit(std::move(submitted));
        },
        [this](const drop_sequences& dropped) {
          advance([&] { scheduler_.drop(dropped.sequences); });
        },
        [this](next_masks& masks) { advance([&] { scheduler_.on_masks(std::move(masks)); }); },
        [this](mask_patience_tick) {
          ticking_ = false;
          advance([&] { scheduler_.on_patience_tick(); });
        },
        [this](plan_next_step) { advance([&] { waking_ = false; }); },
        [this](step_result& result) { advance([&] { scheduler_.on_result(std::move(result)); }); },
        [this](pause_steps) -> caf::result<steps_paused> {
          auto promise = pausing_ = self_->make_response_promise<steps_paused>();
          advance([&] { paused_ = true; });
          return promise;
        },
        [this](resume_steps resumed) {
          advance([&] {
            scheduler_.limit_context(resumed.context_length);
            paused_ = false;
          });
        },
        [this](tiers_ready) { advance([&] { scheduler_.on_tiers_ready(); }); },
        [this](get_stats) { return ask(stats_askers_); },
        [this](save_cache) { return ask(save_askers_); },
        [this](flush_cache) { return ask(flush_askers_); },
    };
  }

private:
  template <class Answer>
  using askers = std::vector<caf::typed_response_promise<Answer>>;

  caf::result<sequences_queued> submit(submit_sequences submitted) {
    try {
      scheduler_.submit(std::move(submitted));
    } catch (const std::exception& thrown) {
      const error cause = to_error(thrown);
      if (cause.code != errc::overloaded) {
        quit(to_caf_error(cause));
      }
      return to_caf_error(cause);
    }
    if (!std::exchange(waking_, true)) {
      compat::send(self_, scheduler_actor{self_}, plan_next_step{});
    }
    return sequences_queued{};
  }

  template <class Answer>
  caf::result<Answer> ask(askers<Answer>& waiting) {
    auto promise = self_->make_response_promise<Answer>();
    waiting.push_back(promise);
    answer_askers();
    return promise;
  }

  /// Handles an event and sends what follows from it. The device waits for masks and plans.
  template <class Event>
  void advance(Event event) {
    try {
      event();
      if (pausing_.pending() && !scheduler_.has_plan_out()) {
        scheduler_.lose_workers();
        pausing_.deliver(steps_paused{});
      }
      for (auto& masks : scheduler_.take_masks()) {
        compat::send(self_, cache_manager_, std::move(masks));
      }
      if (auto plan = paused_ ? std::nullopt : scheduler_.next_plan()) {
        send(std::move(*plan));
      }
      if (auto output = scheduler_.take_output(); !output.sequences.empty()) {
        compat::send(self_, sink_, std::move(output));
      }
      if (scheduler_.awaits_masks() && !std::exchange(ticking_, true)) {
        compat::send_after(self_, scheduler_actor{self_}, mask_patience, mask_patience_tick{});
      }
      answer_askers();
    } catch (const std::exception& thrown) {
      quit(to_caf_error(to_error(thrown)));
    }
  }

  void send(step_plan plan) {
    compat::request(self_, cache_manager_, std::move(plan))
        .then(
            [this](step_planned& planned) {
              advance([&] { scheduler_.on_planned(std::move(planned)); });
            },
            [this](const caf::error& cause) { quit(cause); });
  }

  /// A client that has seen its request end must find its memory released, so these questions go
  /// to the cache manager behind the plan with that departure.
  void answer_askers() {
    if (!stats_askers_.empty() && !scheduler_.has_departures()) {
      for (auto& asker : std::exchange(stats_askers_, {})) {
        answer_stats(asker);
      }
    }
    if (flush_askers_.size() + save_askers_.size() > 0 &&
        (scheduler_.is_busy() || scheduler_.is_empty())) {
      for (auto& asker : std::exchange(flush_askers_, {})) {
        answer_flush(asker);
      }
      for (auto& asker : std::exchange(save_askers_, {})) {
        pass_on(save_cache{}, asker);
      }
    }
  }

  void answer_stats(caf::typed_response_promise<engine_stats>& asker) {
    auto stats = scheduler_.stats();
    stats.restarting = paused_;
    compat::request(self_, cache_manager_, get_stats{})
        .then(
            [asker, stats](const cache_stats& cache) mutable {
              stats.cache = cache;
              asker.deliver(stats);
            },
            [asker](const caf::error& cause) mutable { asker.deliver(cause); });
  }

  void answer_flush(caf::typed_response_promise<cache_flushed>& asker) {
    if (!paused_ && scheduler_.is_busy()) {
      asker.deliver(
          to_caf_error({errc::busy, "the cache cannot be flushed while requests run or wait"}));
      return;
    }
    scheduler_.forget_replies();
    pass_on(flush_cache{}, asker);
  }

  template <class Request, class Answer>
  void pass_on(Request request, caf::typed_response_promise<Answer>& asker) {
    if (paused_) {
      asker.deliver(to_caf_error({errc::unavailable, "the workers are restarting"}));
      return;
    }
    compat::request(self_, cache_manager_, request)
        .then([asker](Answer answer) mutable { asker.deliver(answer); },
              [asker](const caf::error& cause) mutable { asker.deliver(cause); });
  }

  void quit(const caf::error& reason) {
    std::ranges::for_each(stats_askers_, [&](auto& asker) { asker.deliver(reason); });
    std::ranges::for_each(flush_askers_, [&](auto& asker) { asker.deliver(reason); });
    std::ranges::for_each(save_askers_, [&](auto& asker) { asker.deliver(reason); });
    self_->quit(reason);
  }

  scheduler_actor::pointer self_;
  cache_manager_actor cache_manager_;
  step_output_sink sink_;
  scheduling::scheduler scheduler_;
  bool waking_ = false;   ///< A `plan_next_step` is in the mailbox.
  bool ticking_ = false;  ///< A `mask_patience_tick` is on its way.
  bool paused_ = false;
  caf::typed_response_promise<steps_paused> pausing_;  ///< Until the last plan is answered.
  askers<engine_stats> stats_askers_;
  askers<cache_flushed> flush_askers_;
  askers<cache_saved> save_askers_;
};

}  // namespace

scheduler_actor spawn_scheduler(caf::actor_system& system, const engine_options& options,
                                cache_manager_actor cache_manager) {
  if (options.detach_step_actors) {
    return compat::spawn<scheduler_actor, scheduler_shell, caf::detached>(system, options,
                                                                          std::move(cache_manager));
  }
  return compat::spawn<scheduler_actor, scheduler_shell>(system, options, std::move(cache_manager));
}

}  // namespace troupe
