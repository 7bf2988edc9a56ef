// The rules for starting, watching and replacing an engine's workers. All ranks live and die
// together as a group, and each group has the next generation's number.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <vector>

#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/control.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::engine {

/// What the supervisor is told. It ignores what concerns an earlier generation.
struct event {
  enum class kind : std::uint8_t {
    tick,
    checked,     ///< The model's files are those of the first start.
    joined,      ///< Every rank has its settings.
    pool_ready,  ///< Every rank has loaded the model, and is bound to a new pool.
    heartbeat,   ///< From the process of `rank`.
    progress,    ///< The scheduler has finished `steps`, and may be `awaiting_step`.
    lost,        ///< A rank, or the check or the load, has failed with `cause`.
    gone,        ///< The group's processes have ended, so their devices are free.
    paused,      ///< The scheduler has taken back the steps that were in flight.
  };

  kind what = kind::tick;
  std::int64_t generation = 0;
  std::int32_t rank = 0;
  std::int64_t steps = 0;
  bool awaiting_step = false;
  error cause;
};

/// What the supervisor wants done for its present generation, and the event that answers it.
enum class action : std::uint8_t {
  check_model,  ///< `checked`
  start_group,  ///< `joined`
  load,         ///< `pool_ready`
  resume,
  stop_group,  ///< `gone`
  pause,       ///< `paused`
  fail,        ///< The engine ends. Nothing follows.
};

/// Its limits count the time for which this process has run, so that a suspension exceeds none.
class supervisor {
public:
  using time_point = std::chrono::steady_clock::time_point;
  using duration = std::chrono::steady_clock::duration;

  static constexpr std::chrono::milliseconds tick_interval{250};

  explicit supervisor(engine_options options) : options_(std::move(options)) {}

  /// The first tick starts the first group.
  std::vector<action> on(const event& news, time_point now);

  std::int64_t generation() const { return generation_; }
  /// Why it last asked to pause, or to fail.
  const error& cause() const { return cause_; }
  engine_health health() const;

private:
  enum class phase : std::uint8_t {
    waiting,
    checking,
    joining,
    loading,
    serving,
    stopping,
    failed
  };

  void advance_clock(time_point now);
  std::vector<action> enter(phase next, std::vector<action> actions);
  std::vector<action> check_deadlines();
  std::vector<action> check_progress(const event& news);
  std::vector<action> begin_serving();
  std::vector<action> restart(const error& cause);
  std::vector<action> finish_stopping();
  std::vector<action> fail(error cause);

  bool has_served() const { return load_limit_.has_value(); }
  bool has_group() const { return phase_ >= phase::joining && phase_ <= phase::serving; }

  engine_options options_;
  phase phase_ = phase::waiting;
  std::int64_t generation_ = 0;
  error cause_;

  std::optional<time_point> last_event_;
  duration run_time_{};  ///< The clock of all the times below.
  duration phase_began_{};
  duration back_off_{};
  std::optional<duration> load_limit_;  ///< Follows from the time that the first start took.
  std::map<std::int32_t, duration> last_heartbeats_;  ///< Of the ranks that have a process.

  std::int64_t steps_ = 0;
  duration last_progress_{};
  bool is_stalled_ = false;

  bool awaiting_group_end_ = false;
  bool awaiting_pause_ = false;
  std::deque<duration> recent_restarts_;
  std::int64_t restarts_ = 0;
};

}  // namespace troupe::engine
