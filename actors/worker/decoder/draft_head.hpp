// A checkpoint's multi-token-prediction head: one more layer, which guesses the token after next.
//
// Its row at position p joins the token at p with the model's output at p - 1. So it depends on no
// later token, and is cached and hit with the model's own rows. Position 0 has no such row, and is
// hidden from attention.
#pragma once

#include "troupe/actors/worker/decoder/decoder.hpp"

namespace troupe::worker {

class draft_head {
public:
  /// Throws `failure` if the checkpoint lacks the head, or holds it in a form that cannot run.
  draft_head(const draft_head_spec& spec, const decoder& model, const model_setup& setup);

  /// What the model and the head keep in the pool together.
  const cache_geometry& geometry() const { return geometry_; }
  std::int64_t weight_bytes() const;
  /// The model's own head in four bits. Reading it is most of a guess's time, and a guess may err.
  const kernels::weight_matrix& rough_head() const { return rough_head_; }

  /// Queues a round of guesses, on decodes. `earlier` names rows of the round before, or states.
  /// Returns the rows for `rough_head`.
  kernels::matrix<const kernels::bf16> guess(const forward_step& round,
                                             const kernels::earlier_output* earlier);
  /// After the model's pass over a step: stores the head's keys and values for all of its rows.
  void follow(const forward_step& step, const kernels::earlier_output* earlier);
  /// After the step's draws: puts into each state and checkpoint the output at which it ends.
  void keep_outputs(const forward_step& step, kernels::mirrored<kernels::last_output> rows);

private:
  /// Its work memory holds this many rows, and a longer step passes in slices.
  static constexpr std::int32_t most_rows = 1024;

  kernels::state_rings last_outputs(const pool_memory& pool) const;
  void run(forward_step step, kernels::matrix<const kernels::bf16> outputs,
           const kernels::earlier_output* earlier);

  kernels::backend& device_;
  const decoder& model_;
  std::int32_t hidden_;
  std::int32_t slice_rows_;
  layer_stack layer_;
  kernels::join_inputs_op norms_;
  kernels::weight_pieces join_;
  device_buffer<kernels::bf16> joined_;
  device_buffer<kernels::bf16> input_;
  device_buffer<std::int32_t> distinct_experts_;  ///< Nobody reads it.
  kernels::memory rough_head_memory_;
  kernels::weight_matrix rough_head_;
  cache_geometry geometry_;
};

}  // namespace troupe::worker
