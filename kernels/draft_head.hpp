// What a draft head needs beyond a layer's operations. Its input at position p joins the token at p
// with the model's output at p - 1, so each state keeps the output of its last token.
#pragma once

#include "troupe/kernels/state_steps.hpp"

namespace troupe::kernels {

/// Where the output before a row is.
struct earlier_output {
  static constexpr std::int32_t in_state = -1;

  std::int32_t row;
  physical_state state;
};

/// `out = [rms_norm(embeddings) | rms_norm(earlier output)]`. It leaves `embeddings` zero, to serve
/// as the head's residual stream.
struct join_inputs_op {
  matrix<bf16> out;          ///< [tokens, 2 * hidden]
  matrix<float> embeddings;  ///< [tokens, hidden]
  matrix<const bf16> outputs;
  state_rings last_outputs;       ///< Of one row each.
  const earlier_output* earlier;  ///< [tokens]
  const float* embedding_norm;    ///< Both are [hidden].
  const float* output_norm;
  float epsilon;

  TROUPE_HOST_DEVICE const bf16* output_before(std::int32_t token) const {
    const earlier_output where = earlier[token];
    return where.row == earlier_output::in_state ? last_outputs.row(where.state, 0)
                                                 : outputs.row(where.row);
  }
};

/// The row at which a state or a checkpoint ends.
struct last_output {
  std::int32_t row;
  physical_state state;
  bool ends_chain;  ///< The row then moves back by the drafts that the seat has rejected.
  seat_id seat;
};

struct keep_outputs_op {
  state_rings last_outputs;
  matrix<const bf16> outputs;
  mirrored<last_output> rows;
  const seat_state* seats;

  TROUPE_HOST_DEVICE const bf16* output_at(const last_output& last) const {
    return outputs.row(last.row - (last.ends_chain ? seats[last.seat.value()].rejected : 0));
  }
};

}  // namespace troupe::kernels
