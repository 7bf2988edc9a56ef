// Choosing tokens from logits, and scoring them.
#pragma once

#include "troupe/kernels/tensor.hpp"
#include "troupe/protocol/inner/ids.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe::kernels {

/// What a row whose logits hold NaN or infinity samples. Its seat gets token 0, because the next
/// step may already be queued.
inline constexpr token_id no_token = -1;

/// An entry of `token_counts` is the number of times generated, plus this flag.
inline constexpr std::uint32_t in_prompt_flag = 1U << 31U;

/// One row's `sampling_params`, which also give the order of the steps. Tokens tied with the last
/// one that a filter keeps are kept too; greedy ties go to the lowest id.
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
};

/// A draw is a function of the row's logits, parameters, seed and position, and of nothing else.
struct sample_op {
  token_id* tokens;            ///< [rows]
  matrix<const float> logits;  ///< [rows, vocabulary]
  mirrored<sampler_row> rows;
  const logit_bias* biases;
  token_id* seat_tokens;               ///< [seats]; each row's seat gets its token.
  matrix<std::uint32_t> token_counts;  ///< [seats, vocabulary]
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
