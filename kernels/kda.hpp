// Kimi Delta Attention, from the input projection's output to the output projection's input:
//
//   q, k, v = silu(conv(u));  q, k scaled to unit length, and q by 128^-0.5
//   g = -exp(A_log) * softplus(decay_up * decay_low + dt_bias);  beta = sigmoid(beta_logit)
//   S = exp(g) * S;  S += k * beta * (v - S^T k);  o = S^T q
//   out = rms_norm(o) * sigmoid(gate_up * gate_low)
//
// g is unbounded below (thousands in one token), so no kernel may form a positive exponent.
// A layer's state is float [heads, key, value], then bf16 [3, q | k | v]: the last three u, oldest
// first.
//
// Gated DeltaNet is the same recurrence with other gates (`delta_rule::gated`):
//
//   g = -exp(A_log) * softplus(decay_low + dt_bias), one for a whole head
//   out = rms_norm(o) * silu(gate_low)
//
// Its neighbouring heads may share q and k. Each still keeps its own history of them, so that heads
// never touch each other's part of a state.
#pragma once

#include "troupe/kernels/kda_journal.hpp"
#include "troupe/kernels/state_steps.hpp"

namespace troupe::kernels {

inline constexpr std::int32_t kda_head_size = 128;
inline constexpr std::int32_t kda_conv_width = 4;
inline constexpr std::int32_t kda_history_rows = kda_conv_width - 1;
inline constexpr std::int64_t kda_matrix_size = std::int64_t{kda_head_size} * kda_head_size;
inline constexpr float kda_query_length = 0.0883883476F;  ///< 128^-0.5
inline constexpr float kda_length_epsilon = 1e-6F;  ///< Added to the squared lengths of q and k.
static_assert(kda_update::channels == kda_head_size);

enum class delta_rule : std::uint8_t { kimi, gated };

/// Below, width = heads * 128.
struct kda_weights {
  delta_rule rule = delta_rule::kimi;
  std::int32_t heads = 0;
  std::int32_t group = 1;          ///< The heads that share one q and k. Above 1 only if gated.
  const float* conv = nullptr;     ///< [qkv_columns(), 4]; the last tap is the current token's.
  const float* a_log = nullptr;    ///< [heads]
  const float* dt_bias = nullptr;  ///< [width], or [heads] if gated.
  matrix<const bf16> decay_up;     ///< [width, 128], or none if gated.
  matrix<const bf16> gate_up;      ///< Likewise.
  const float* norm = nullptr;     ///< [128]
  float norm_epsilon = 0;

  constexpr std::int32_t width() const { return heads * kda_head_size; }
  constexpr std::int32_t qkv_columns() const { return 2 * width() / group + width(); }

  /// Where a head's q, k or v (`part` 0, 1 or 2) starts in a row of the history, and of `qkv`.
  constexpr std::int32_t history_column(std::int32_t part, std::int32_t head) const {
    return part * width() + head * kda_head_size;
  }
  constexpr std::int32_t qkv_column(std::int32_t part, std::int32_t head) const {
    return (part * (heads / group) + (part < 2 ? head / group : head)) * kda_head_size;
  }
};

/// Column ranges of one projection, so all have one stride.
struct kda_inputs {
  matrix<const bf16> qkv;         ///< [tokens, qkv_columns()], before the convolution.
  matrix<const bf16> decay_low;   ///< [tokens, 128], or [tokens, heads] if gated.
  matrix<const bf16> gate_low;    ///< [tokens, 128], or [tokens, width] if gated.
  matrix<const bf16> beta_logit;  ///< [tokens, heads]

  constexpr kda_inputs row_range(std::int32_t first, std::int32_t count) const {
    return {qkv.row_range(first, count), decay_low.row_range(first, count),
            gate_low.row_range(first, count), beta_logit.row_range(first, count)};
  }
};

/// Advances one state by one token for each row.
struct kda_decode_op {
  matrix<bf16> out;  ///< [tokens, width]
  kda_inputs in;
  kda_weights weights;
  state_slots slots;
  const physical_state* states;  ///< [tokens], uploaded by the host.
  kda_journals journals;
  const journal_use* uses = nullptr;  ///< Likewise. Null if no row has a journal.

  TROUPE_HOST_DEVICE journal_use use_of(std::int32_t token) const {
    return uses == nullptr ? journal_use{} : uses[token];
  }
};

struct kda_chain_op {
  matrix<bf16> out;  ///< [tokens, width]
  kda_inputs in;
  kda_weights weights;
  state_slots slots;
  chain_tables tables;
};

/// Advances ragged sequences, which tile the rows in order.
struct kda_prefill_op {
  matrix<bf16> out;  ///< [tokens, width]
  kda_inputs in;
  kda_weights weights;
  state_slots slots;
  mirrored<state_sequence> sequences;
  mirrored<state_chunk> chunks;
};

}  // namespace troupe::kernels
