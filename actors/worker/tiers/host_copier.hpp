// Runs the copies between the pool and the host tier, one after another, on a thread of its own.
#pragma once

#include "troupe/actors/worker/pool_memory.hpp"
#include "troupe/actors/worker/tiers/host_memory.hpp"
#include "troupe/actors/worker/tiers/pinned_relay.hpp"
#include "troupe/actors/worker/tiers/task_queue.hpp"

namespace troupe::worker {

/// Called on any thread, without the epoch.
using report_handler = std::function<void(tier_report)>;

class host_copier {
public:
  /// `on_failure` is called if the device fails a copy. No later one runs.
  host_copier(kernels::side_stream& stream, const pool_memory& pool, host_memory& host,
              report_handler on_report, std::function<void()> on_failure);

  /// Orders the copy behind all that the back end has queued. Call it on the back end's thread.
  void start(const host_copy& copy);
  std::uint64_t last_started() const { return last_started_; }

  /// Blocks until that copy has ended. Throws `failure` if any copy has failed or been abandoned.
  void await(std::uint64_t job);
  /// Counts no copy as ended from now on. Call it before steps are aborted, since their entries
  /// then hold garbage.
  void abandon();

private:
  /// The steps' own small copies wait for at most this much.
  static constexpr std::int64_t most_queued_bytes = std::int64_t{32} << 20;

  struct chunk_run {
    byte_run run;
    std::int64_t chunk = 0;
  };

  std::vector<chunk_run> runs_of(const host_copy& copy) const;
  /// Returns its bytes.
  std::int64_t perform(const host_copy& copy);
  void copy_directly(std::span<const byte_run> runs, copy_direction direction);
  void fail(const error& cause);

  kernels::side_stream& stream_;
  const pool_memory& pool_;
  host_memory& host_;
  report_handler on_report_;
  std::function<void()> on_failure_;
  std::uint64_t last_started_ = 0;

  std::mutex mutex_;  ///< Guards the two fields after `ended_`.
  std::condition_variable ended_;
  std::uint64_t last_ended_ = 0;
  std::optional<error> failure_;

  task_queue thread_{1};
};

}  // namespace troupe::worker
