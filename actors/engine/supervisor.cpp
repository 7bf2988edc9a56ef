#include "troupe/actors/engine/supervisor.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace troupe::engine {
namespace {

using std::chrono::seconds;

/// Of a longer gap between two events only this much counts: the process was suspended.
constexpr seconds longest_gap{1};
constexpr seconds longest_silence{6};
/// After this a GPU counts as not serving, although the watchdog may give it longer.
constexpr seconds longest_gpu_step{20};
/// Added to the wait after each restart that fails before the workers are back.
constexpr seconds back_off_step{2};

}  // namespace

std::vector<action> supervisor::on(const event& news, time_point now) {
  using enum event::kind;
  advance_clock(now);
  if (news.what == tick) {
    return check_deadlines();
  }
  if (news.generation != generation_) {
    return {};
  }
  if (news.what == checked && phase_ == phase::checking) {
    return enter(phase::joining, {action::start_group});
  }
  if (news.what == joined && phase_ == phase::joining) {
    return enter(phase::loading, {action::load});
  }
  if (news.what == pool_ready && phase_ == phase::loading) {
    return begin_serving();
  }
  if (news.what == progress && phase_ == phase::serving) {
    return check_progress(news);
  }
  if (news.what == lost && (has_group() || phase_ == phase::checking)) {
    return restart(news.cause);
  }
  if ((news.what == gone || news.what == paused) && phase_ == phase::stopping) {
    (news.what == gone ? awaiting_group_end_ : awaiting_pause_) = false;
    return finish_stopping();
  }
  if (news.what == heartbeat && has_group()) {
    last_heartbeats_[news.rank] = run_time_;
  }
  return {};
}

engine_health supervisor::health() const {
  return {.serving = phase_ == phase::serving && !is_stalled_, .restarts = restarts_};
}

void supervisor::advance_clock(time_point now) {
  run_time_ += std::min<duration>(now - last_event_.value_or(now), longest_gap);
  last_event_ = now;
}

std::vector<action> supervisor::enter(phase next, std::vector<action> actions) {
  phase_ = next;
  phase_began_ = run_time_;
  return actions;
}

std::vector<action> supervisor::check_deadlines() {
  const auto in_phase = run_time_ - phase_began_;
  if (phase_ == phase::waiting && in_phase >= back_off_) {
    return ++generation_ == 1 ? enter(phase::joining, {action::start_group})
                              : enter(phase::checking, {action::check_model});
  }
  if (phase_ == phase::joining && in_phase > seconds(options_.worker_join_timeout)) {
    return fail(
        {errc::unavailable,
         fmt::format("only {} of {} workers joined within worker-join-timeout ({} s)",
                     last_heartbeats_.size(), options_.tp_size, options_.worker_join_timeout)});
  }
  if (phase_ == phase::loading && load_limit_ && in_phase > *load_limit_) {
    return restart(
        {errc::worker_failed, fmt::format("the workers did not load within {} s",
                                          std::chrono::ceil<seconds>(*load_limit_).count())});
  }
  // The first start is not tried again, so it has more patience.
  const auto silence_limit = has_served()
                                 ? longest_silence
                                 : std::max(longest_silence, seconds(options_.watchdog_timeout));
  for (const auto& [rank, heard] : last_heartbeats_) {
    if (run_time_ - heard > silence_limit) {
      return restart({errc::worker_failed, fmt::format("worker {} has not answered for {} s", rank,
                                                       silence_limit.count())});
    }
  }
  return {};
}

/// Heartbeats find a frozen process. This finds a device that hangs in a live one.
std::vector<action> supervisor::check_progress(const event& news) {
  if (!news.awaiting_step || news.steps != steps_) {
    steps_ = news.steps;
    last_progress_ = run_time_;
  }
  const auto waited = run_time_ - last_progress_;
  is_stalled_ = options_.device != device_kind::cpu && waited > longest_gpu_step;
  if (waited > seconds(options_.watchdog_timeout)) {
    return restart(
        {errc::worker_failed, fmt::format("a step took longer than watchdog-timeout ({} s)",
                                          options_.watchdog_timeout)});
  }
  return {};
}

std::vector<action> supervisor::begin_serving() {
  if (!has_served()) {
    load_limit_ = 2 * run_time_ + seconds(options_.watchdog_timeout);
  }
  last_progress_ = run_time_;
  is_stalled_ = false;
  return enter(phase::serving, {action::resume});
}

std::vector<action> supervisor::restart(const error& cause) {
  // A worker in this process may still hold its device, or have ruined CUDA's context.
  if (!has_served() || !options_.has_worker_processes()) {
    return fail(cause);
  }
  std::erase_if(recent_restarts_, [&](duration earlier) {
    return run_time_ - earlier >= seconds(options_.restart_window);
  });
  if (std::ssize(recent_restarts_) >= options_.max_restarts) {
    return fail({errc::worker_failed,
                 fmt::format("the workers failed again after {} restarts within {} s: {}",
                             options_.max_restarts, options_.restart_window, cause.message)});
  }
  recent_restarts_.push_back(run_time_);
  ++restarts_;
  cause_ = cause;
  last_heartbeats_.clear();
  back_off_ = phase_ == phase::serving ? duration{} : back_off_ + back_off_step;
  awaiting_pause_ = true;
  awaiting_group_end_ = has_group();
  return enter(phase::stopping, awaiting_group_end_ ? std::vector{action::pause, action::stop_group}
                                                    : std::vector{action::pause});
}

std::vector<action> supervisor::finish_stopping() {
  if (awaiting_group_end_ || awaiting_pause_) {
    return {};
  }
  enter(phase::waiting, {});
  return check_deadlines();
}

std::vector<action> supervisor::fail(error cause) {
  cause_ = std::move(cause);
  last_heartbeats_.clear();
  return enter(phase::failed, {action::fail});
}

}  // namespace troupe::engine
