// The forward pass of every family, on every device.
#pragma once

#include "troupe/actors/worker/decoder/layer_stack.hpp"
#include "troupe/config/model_config.hpp"

namespace troupe::worker {

class decoder {
public:
  /// Loads this rank's weights, and takes all the memory that passes within the limits need.
  decoder(const model_config& config, const model_setup& setup)
      : decoder(shard_of(*config.spec, setup.shard), setup) {}

  /// Queues the pass over the step's rows. It advances their pages, and all states but the chains'.
  void forward(const forward_step& step);
  /// Advances those, once their drafts have been accepted or rejected.
  void fold(const forward_step& step) { body_.fold(step); }
  bool has_folds() const { return body_.has_folds(); }
  std::int32_t journals() const { return body_.journals(); }
  void catch_up(const pool_memory& pool, std::span<const kernels::lagging_state> states) const {
    body_.catch_up(pool, states);
  }

  void embed(kernels::matrix<float> out, const kernels::token_source* sources,
             const kernels::seat_state* seats) const;

  /// Where a pass leaves its result after the final norm: [rows, hidden].
  kernels::matrix<const kernels::bf16> hidden(std::int32_t rows) const {
    return body_.normed(rows);
  }
  /// [this rank's `vocabulary_share`, hidden]
  kernels::matrix<const kernels::bf16> head() const { return head_; }

  const cache_geometry& geometry() const { return geometry_; }
  std::int32_t expert_layers() const { return body_.expert_layers(); }
  std::int64_t weight_bytes() const { return body_.weights().bytes(); }
  const step_cost& cost() const { return cost_; }

private:
  decoder(const model_spec& spec, const model_setup& setup);

  kernels::backend& device_;
  kernels::collective& ranks_;
  layer_stack body_;
  kernels::matrix<const kernels::bf16> embedding_;
  float embedding_scale_;
  token_id first_token_;  ///< Of this rank's rows of the embedding.
  kernels::matrix<const kernels::bf16> head_;
  cache_geometry geometry_;
  step_cost cost_;
};

}  // namespace troupe::worker
