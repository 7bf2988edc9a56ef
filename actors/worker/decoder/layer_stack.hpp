// Sublayers and the norm after them, with their weights and work memory.
#pragma once

#include "troupe/actors/worker/decoder/block.hpp"
#include "troupe/actors/worker/device_buffer.hpp"

namespace troupe::worker {

class layer_stack {
public:
  /// Loads the weights of `spec`, which is this rank's, and takes all the memory that passes within
  /// the limits need. In the pool, its blocks' parts follow those `before`.
  layer_stack(const model_spec& spec, const model_setup& setup, cache_geometry before = {});
  layer_stack(const layer_stack&) = delete;
  layer_stack& operator=(const layer_stack&) = delete;

  /// A pass starts from this, and leaves its result in `normed`. Both are [rows, hidden].
  kernels::matrix<float> residual(std::int32_t rows) const { return residual_.view(rows); }
  kernels::matrix<const kernels::bf16> normed(std::int32_t rows) const {
    return normed_.view(rows);
  }

  /// Queues a pass over the step's rows. It first adds `update`, if there is one, to the residual.
  void forward(const forward_step& step, kernels::matrix<const kernels::bf16> update = {});
  /// Advances the states of the last pass's chains by the tokens that were accepted.
  void fold(const forward_step& step);
  bool has_folds() const { return !folds_.empty(); }
  std::int32_t journals() const { return journals_.count; }
  void catch_up(const pool_memory& pool, std::span<const kernels::lagging_state> states) const;

  const loaded_weights& weights() const { return weights_; }
  std::int32_t expert_layers() const { return expert_layers_; }
  /// The blocks' corrections to the cost of using every weight.
  const step_cost& extra_cost() const { return extra_cost_; }

private:
  struct built_sublayer {
    const float* norm;
    block_pass first;
    block_pass second;  ///< If there is one. It runs on `beside_`.
    /// The branches' outputs side by side, until the next norm adds them and the bias.
    work_matrix<kernels::bf16> update;
    const float* bias;
  };

  kernels::backend& device_;
  kernels::collective& ranks_;
  loaded_weights weights_;
  std::vector<built_sublayer> body_;
  /// The last sublayer that uses the pool. From its output on, only the step's kept rows matter.
  std::size_t last_pool_user_ = 0;
  std::vector<kept_fold> folds_;
  block_journals journals_;
  const float* final_norm_;
  float norm_epsilon_;
  device_buffer<float> rotary_frequencies_;
  workspace work_;
  kernels::backend* beside_ = nullptr;
  workspace work_beside_;
  work_matrix<float> residual_;
  work_matrix<kernels::bf16> normed_;
  std::int32_t expert_layers_ = 0;
  step_cost extra_cost_;
};

}  // namespace troupe::worker
