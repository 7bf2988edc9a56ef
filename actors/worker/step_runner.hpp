// Queues the operations of steps on one device: drafting, the forward pass, the draws and the fold.
#pragma once

#include "troupe/actors/worker/decoder/draft_head.hpp"
#include "troupe/actors/worker/journal_keeper.hpp"
#include "troupe/actors/worker/sampler.hpp"

namespace troupe::worker {

/// A step whose pass is queued. It is good until `max_steps_in_flight` more have been.
struct queued_step {
  step_tables tables;
  sampling_step sampling;
  paired<std::int32_t> distinct_experts;
  std::int32_t expert_layers = 0;
  std::optional<std::int64_t> graph_shape;
  kernels::mirrored<kernels::last_output> last_outputs;

  /// Valid once the step has run.
  float experts_per_layer() const;
};

class step_runner {
public:
  /// Loads the weights.
  step_runner(const model_config& config, const model_setup& setup,
              const worker_settings& settings);

  const cache_geometry& geometry() const { return head_ ? head_->geometry() : model_.geometry(); }
  const step_cost& cost() const { return model_.cost(); }
  std::int64_t weight_bytes() const {
    return model_.weight_bytes() + (head_ ? head_->weight_bytes() : 0);
  }
  bool has_draft_head() const { return head_ != nullptr; }

  /// Before the transfers of every batch: makes whole the states that it needs whole.
  void queue_catch_up(const batch& work, const pool_memory& pool);
  /// All of a batch's step up to its draws, which must be queued before the next pass is.
  queued_step queue_pass(const batch& work, const pool_memory& pool);
  /// The rest, and the results' way back. `masks` are as in `sampler::draw`.
  void queue_draws(const queued_step& step, const pool_memory& pool,
                   const std::vector<token_mask>* masks);

private:
  struct queued_round {
    step_tables tables;
    const kernels::earlier_output* earlier;
    sampling_step sampling;
  };

  /// Adds the sequences whose positions still count drafts that the device may have rejected.
  void add_hopeful(std::vector<kernels::hopeful_rows>& hopeful,
                   const std::vector<batch_sequence>& sequences, const step_layout& layout,
                   const step_tables& tables, const sampling_step& sampling);
  /// In a graph, if the step has a `shape`.
  void run(std::optional<std::int64_t> shape, const std::function<void()>& operations);

  kernels::backend& device_;
  attention_policy policy_;
  decoder model_;
  std::unique_ptr<draft_head> head_;
  journal_keeper journals_;
  sampler sampler_;
  transfer_arena tables_;
  transfer_arena results_;
  std::vector<bool> has_drafted_;  ///< By seat: in its last step.
};

}  // namespace troupe::worker
