// How every back end draws a token, without sorting.
//
// Each token gets Gumbel noise that depends on the seed, the position and its id alone. Within any
// set of tokens, the one with the highest sum of noise and scaled logit is a draw from that set's
// softmax. Every filter keeps the tokens above some logit, so top-p needs no threshold: if the
// winner lies outside the nucleus, so does all below it, and the contest is repeated above it.
#pragma once

#include <cfloat>
#include <cmath>

#include "troupe/kernels/random.hpp"
#include "troupe/kernels/sampling.hpp"

namespace troupe::kernels {

/// A token's logit after the penalties, given its entry of `token_counts`. It stays finite.
TROUPE_HOST_DEVICE inline float penalize(float logit, std::uint32_t entry, const sampler_row& row) {
  if (entry == 0) {
    return logit;
  }
  logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  if (const auto generated = entry & ~in_prompt_flag; generated > 0) {
    logit -= fmaf(row.frequency_penalty, static_cast<float>(generated), row.presence_penalty);
  }
  return fminf(fmaxf(logit, -FLT_MAX), FLT_MAX);
}

constexpr bool allows(const std::uint32_t* mask, token_id token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

/// Uniform in (0, 1), and finest near 0, where the draws that let a rare token win lie.
TROUPE_HOST_DEVICE inline float token_uniform(const sampler_row& row, token_id token) {
  const auto bits = random_bits(random_bits(row.seed, row.position), token);
  return fminf(static_cast<float>(static_cast<std::int64_t>(bits >> 1U | 1U)) * 0x1p-63F,
               0x1.fffffep-1F);
}

/// Gumbel-distributed, and less than `-log(uniform)`.
TROUPE_HOST_DEVICE inline float gumbel_noise(float uniform) {
  return -logf(-log1pf(-uniform));
}

/// A token in a contest. The higher score wins, and then the lower id.
struct contender {
  float score = -INFINITY;
  token_id token = INT32_MAX;
  float logit = -INFINITY;

  constexpr bool beats(const contender& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

/// A contest among the tokens whose logits reach some bound. `mass` is the sum of their weights,
/// scaled so that the row's likeliest token weighs 1. Only a token that min-p keeps can win.
struct contest {
  float mass = 0;
  contender winner;
};

/// Draws from a row whose greatest logit, `peak`, is finite and whose temperature is not greedy.
/// `Logits` has `float kth_largest(k)`, which may return less if that keeps the same tokens, and
/// `contest contest_from(least_logit)`.
template <class Logits>
TROUPE_HOST_DEVICE token_id draw_token(Logits& logits, const sampler_row& row, float peak,
                                       std::int32_t vocabulary) {
  const bool has_top_k = row.top_k > 0 && row.top_k < vocabulary;
  const auto kept = logits.contest_from(has_top_k ? logits.kth_largest(row.top_k) : -FLT_MAX);
  auto winner = kept.winner;
  // On average a round leaves 1/e of the mass.
  while (row.top_p < 1 && winner.logit < peak) {
    const auto above = logits.contest_from(nextafterf(winner.logit, INFINITY));
    if (above.mass < row.top_p * kept.mass) {
      break;
    }
    winner = above.winner;
  }
  return winner.token;
}

}  // namespace troupe::kernels
