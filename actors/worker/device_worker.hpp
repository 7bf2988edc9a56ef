// One device's share of the engine: the weights, the pool's bytes, and the steps in flight.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <map>

#include "troupe/actors/worker/pool_binding.hpp"
#include "troupe/actors/worker/step_runner.hpp"
#include "troupe/actors/worker/tiers/model_identity.hpp"
#include "troupe/actors/worker/tiers/tier_worker.hpp"
#include "troupe/config/worker_site.hpp"

namespace troupe::worker {

class device_worker {
public:
  /// Opens the device and loads the weights. `wake_up` is called, on any thread, when a step has
  /// run or a copy has failed.
  device_worker(const worker_site& site, const worker_settings& settings,
                const model_config& config, const kernels::all_gather& exchange,
                std::function<void()> wake_up);
  device_worker(const device_worker&) = delete;
  device_worker& operator=(const device_worker&) = delete;
  ~device_worker();

  worker_report report();

  /// Allocates the pool and the host tier. Steps and jobs of an earlier epoch that are still in
  /// flight are dropped. `on_report` is called, on any thread, at the end of each job.
  void bind(const bind_worker& binding, const report_handler& on_report = {});

  /// Queues the batch on the device, with its draws unless they lack their masks. Until those come,
  /// later batches are kept here. Blocks only while `max_steps_in_flight` are on the device, and at
  /// a fence whose copy has not ended.
  void forward(const batch& work);

  /// Queues the draws that wait for these masks, or keeps them until their batch comes.
  void sample(step_masks masks);

  /// The results of the steps that have run, oldest first. Only the first rank's hold anything.
  std::vector<step_result> take_results();

private:
  struct step_in_flight {
    std::uint32_t epoch;
    std::uint64_t step;
    queued_step queued;
    std::future<kernels::step_outcome> outcome;
  };

  void queue_transfers(const batch& work);
  void queue_pass(const batch& work);
  void queue_draws(bool for_any_token);
  void finish_oldest();

  worker_settings settings_;
  kernels::step_limits limits_;
  std::function<void()> wake_up_;
  std::optional<disk_site> disk_;
  std::unique_ptr<model_identity>
      identity_;  ///< Until the weights have loaded, if there is a disk.

  std::unique_ptr<kernels::backend> device_;  // Outlives the memory below.
  std::unique_ptr<kernels::collective> ranks_;
  step_runner runner_;
  cache_geometry geometry_;
  pool_binding binding_;
  std::optional<pool_memory> pool_;
  std::unique_ptr<kernels::side_stream> side_stream_;
  std::optional<tier_worker> tiers_;

  std::map<std::pair<std::uint32_t, std::uint64_t>, std::vector<token_mask>>
      masks_;  ///< By epoch and step.
  std::deque<batch> waiting_;
  std::optional<step_in_flight> undrawn_;  ///< Its pass is queued, and its draws are not.
  std::deque<step_in_flight> in_flight_;
  std::vector<step_result> finished_;
};

}  // namespace troupe::worker
