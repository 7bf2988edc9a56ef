// Choosing tokens from logits, and scoring them.
#pragma once

#include "troupe/kernels/tensor.hpp"
#include "troupe/protocol/inner/ids.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe::kernels {

/// Drawn from a row that holds NaN or infinity, or allows no token. The row's seat gets token 0
/// instead, because the next step, which embeds it, may already be queued.
inline constexpr token_id no_token = -1;

/// An entry of `token_counts` counts how often the token was generated. This bit is set if the
/// prompt has it too.
inline constexpr std::uint32_t in_prompt_flag = 1U << 31U;

inline constexpr std::int32_t no_mask = -1;

/// One row's `sampling_params`. Penalties, biases and the mask apply first, then the temperature,
/// top-k, top-p and min-p. A filter keeps the tokens that tie with its last one, and a greedy draw
/// gives a tie to the lowest id.
struct sampler_row {
  seat_id seat;
  std::int32_t position;  ///< Of the token to draw.
  std::uint64_t seed;
  float temperature;
  std::int32_t top_k;
  float top_p;
  float min_p;
  bool has_penalties;  ///< If so, the seat's counts are read, and the drawn token is counted.
  float frequency_penalty;
  float presence_penalty;
  float repetition_penalty;
  std::int32_t first_bias;  ///< A range of `biases`, with distinct tokens. -inf bans a token.
  std::int32_t biases;
  std::int32_t mask = no_mask;  ///< A row of `masks`.
};

/// A draw is a function of the row's logits, parameters, seed and position, and of nothing else.
struct sample_op {
  token_id* tokens;            ///< [rows]
  matrix<const float> logits;  ///< [rows, vocabulary]
  mirrored<sampler_row> rows;
  const logit_bias* biases;
  token_id* seat_tokens;               ///< [seats]; each row's seat gets its token.
  matrix<std::uint32_t> token_counts;  ///< [seats, vocabulary]
  /// Token t may be drawn if bit t % 32 of a row's word t / 32 is set.
  matrix<const std::uint32_t> masks = {};
};

/// Log-softmax at given tokens, and at the most likely ones (ties by lowest id). A token that is
/// also among those gets the same float in both places. Logits that are not finite, and
/// `no_token`, score NaN.
struct score_op {
  float* logprobs;             ///< [rows]
  matrix<token_logprob> top;   ///< [rows, 0 to min(max_top_logprobs, vocabulary)], best first.
  matrix<const float> logits;  ///< [rows, vocabulary]
  const token_id* tokens;      ///< [rows]
};

}  // namespace troupe::kernels
