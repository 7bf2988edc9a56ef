// Choosing tokens from logits, and scoring them.
#pragma once

#include "troupe/kernels/seat.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe::kernels {

/// Drawn from a row that holds NaN or infinity, or allows no token. The row's seat gets token 0
/// instead, because the next step, which embeds it, may already be queued.
inline constexpr token_id no_token = -1;

/// An entry of `token_counts` counts how often the token was generated. This bit is set if the
/// prompt has it too.
inline constexpr std::uint32_t in_prompt_flag = 1U << 31U;

inline constexpr std::int32_t no_mask = -1;

enum class draw_use : std::uint8_t {
  next_token,
  in_chain,  ///< `accept_op` decides whether it counts.
  draft,     ///< The seat gets it as its next guess.
};

/// One row's `sampling_params`. Penalties, biases, bans and the mask apply first, then the
/// temperature, top-k, top-p and min-p. A filter keeps the tokens that tie with its last one, and a
/// greedy draw gives a tie to the lowest id.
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
  std::int32_t first_bias;  ///< A range of `biases`, with distinct tokens.
  std::int32_t biases;
  std::int32_t mask = no_mask;  ///< A row of `masks`.
  /// A second such range follows the first, and applies at positions below `banned_until`.
  std::int32_t bans = 0;
  std::int32_t banned_until = 0;
  draw_use use = draw_use::next_token;
  // Unless it is a next token:
  std::int32_t first_source = 0;  ///< Where its chain starts in `sources`.
  std::int32_t drafts = 0;        ///< Those before it, which penalties count as generated.

  constexpr std::int32_t bans_in_force() const { return position < banned_until ? bans : 0; }
};

/// A draw is a function of the row's logits, parameters, seed and position, and of nothing else.
struct sample_op {
  token_id* tokens;            ///< [rows]
  matrix<const float> logits;  ///< [rows, vocabulary]
  mirrored<sampler_row> rows;
  const logit_bias* biases;
  seat_state* seats;
  matrix<std::uint32_t> token_counts;  ///< [seats, vocabulary]
  /// Token t may be drawn if bit t % 32 of a row's word t / 32 is set.
  matrix<const std::uint32_t> masks = {};
  const token_source* sources = nullptr;

  /// Token `at` of the row's chain.
  TROUPE_HOST_DEVICE token_id input(const sampler_row& row, std::int32_t at) const {
    return sources[row.first_source + at].resolve(seats);
  }

  TROUPE_HOST_DEVICE void take_as_next(const sampler_row& row, token_id token) const {
    seats[row.seat.value()].tokens[0] = token == no_token ? 0 : token;
    if (row.has_penalties && token != no_token) {
      ++token_counts.row(row.seat.value())[token];
    }
  }

  /// What a back end does with each row's token.
  TROUPE_HOST_DEVICE void deliver(std::int32_t index, token_id token) const {
    const sampler_row& row = rows.device[index];
    tokens[index] = token;
    if (row.use == draw_use::next_token) {
      take_as_next(row, token);
    } else if (row.use == draw_use::draft) {
      seats[row.seat.value()].tokens[row.drafts + 1] = token == no_token ? 0 : token;
    }
  }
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
