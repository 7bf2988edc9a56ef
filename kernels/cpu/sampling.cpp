#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <vector>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/simd.hpp"
#include "troupe/kernels/token_choice.hpp"

namespace troupe::kernels::cpu {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

TROUPE_VECTORIZED bool all_finite(std::span<const float> values) {
  std::uint32_t others = 0;
  for (const float value : values) {
    others |= static_cast<std::uint32_t>(!std::isfinite(value));
  }
  return others == 0;
}

/// The sum of `exp((logit - peak) * scale)` over the logits of at least `least`.
TROUPE_VECTORIZED float mass_from(std::span<const float> logits, float least, float peak,
                                  float scale) {
  using doubles = double __attribute__((vector_size(vector_width * sizeof(double))));
  doubles sums{};
  std::size_t at = 0;
  for (; at + vector_width <= logits.size(); at += vector_width) {
    const floats values = load(&logits[at]);
    const floats weights = values >= least ? exp((values - peak) * scale) : floats{};
    sums += __builtin_convertvector(weights, doubles);
  }
  float total = sum(__builtin_convertvector(sums, floats));
  for (const float value : logits.subspan(at)) {
    total += value >= least ? std::exp((value - peak) * scale) : 0;
  }
  return total;
}

/// A row after penalties and biases, as `draw_token` asks for it.
class row_logits {
public:
  row_logits(std::span<const float> logits, const sampler_row& row, float peak)
      : logits_(logits), row_(row), peak_(peak) {}

  float kth_largest(std::int32_t k) const {
    thread_local std::vector<float> copy;
    copy.assign(logits_.begin(), logits_.end());
    std::nth_element(copy.begin(), copy.begin() + k - 1, copy.end(), std::greater<>());
    return copy[k - 1];
  }

  contest contest_from(float least) const {
    const float scale = 1 / row_.temperature;
    const float least_scaled = std::log(row_.min_p);
    contender best;
    for (token_id token = 0; token < std::ssize(logits_); ++token) {
      const float logit = logits_[token];
      const float scaled = (logit - peak_) * scale;
      if (logit < least || scaled < least_scaled) {
        continue;
      }
      // The noise is below -log(uniform), which the float's exponent bounds. Nearly all tokens
      // cannot win even with that much, and skip the logarithms.
      const float uniform = token_uniform(row_, token);
      const auto halvings = 128 - (std::bit_cast<std::uint32_t>(uniform) >> 23U);
      if (scaled + 0.7F * static_cast<float>(halvings) >= best.score) {
        const contender next{scaled + gumbel_noise(uniform), token, logit};
        best = next.beats(best) ? next : best;
      }
    }
    return {row_.top_p < 1 ? mass_from(logits_, least, peak_, scale) : 0, best};
  }

private:
  std::span<const float> logits_;
  sampler_row row_;
  float peak_;
};

/// The result is valid until this thread's next call.
std::span<const float> adjust(std::span<const float> logits, const sampler_row& row,
                              const sample_op& op) {
  if (!row.has_penalties && row.biases + row.bans_in_force() == 0 && row.mask == no_mask) {
    return logits;
  }
  thread_local std::vector<float> adjusted;
  adjusted.assign(logits.begin(), logits.end());
  if (row.has_penalties) {
    const auto* counts = op.token_counts.row(row.seat.value());
    for (std::size_t token = 0; token < adjusted.size(); ++token) {
      adjusted[token] = penalize(logits[token], counts[token], row);
    }
    std::array<token_id, max_drafts> drafts{};
    for (std::int32_t at = 0; at < row.drafts; ++at) {
      const token_id token = drafts[at] = op.input(row, at + 1);
      const auto drafted = std::count(drafts.begin(), drafts.begin() + at + 1, token);
      adjusted[token] = penalize(logits[token], counts[token] + drafted, row);
    }
  }
  for (std::int32_t at = 0; at < row.biases + row.bans_in_force(); ++at) {
    const auto& entry = op.biases[row.first_bias + at];
    adjusted[entry.token] += entry.bias;
  }
  for (token_id token = 0; row.mask != no_mask && token < op.logits.columns; ++token) {
    adjusted[token] = allows(op.masks.row(row.mask), token) ? adjusted[token] : -INFINITY;
  }
  return adjusted;
}

token_id sample_row(std::span<const float> raw, const sampler_row& row, const sample_op& op) {
  if (!all_finite(raw)) {
    return no_token;
  }
  const auto logits = adjust(raw, row, op);
  const auto peak = std::max_element(logits.begin(), logits.end());
  if (!std::isfinite(*peak)) {
    return no_token;
  }
  if (row.temperature < greedy_temperature) {
    return static_cast<token_id>(peak - logits.begin());
  }
  row_logits adjusted(logits, row, *peak);
  return draw_token(adjusted, row, *peak, op.logits.columns);
}

/// Fills `top` with the greatest logits, best first.
void find_top(std::span<const float> logits, std::span<token_logprob> top) {
  std::size_t found = 0;
  for (token_id token = 0; token < std::ssize(logits) && !top.empty(); ++token) {
    if (found == top.size() && logits[token] <= top.back().logprob) {
      continue;
    }
    found = std::min(found + 1, top.size());
    auto place = found - 1;
    for (; place > 0 && top[place - 1].logprob < logits[token]; --place) {
      top[place] = top[place - 1];
    }
    top[place] = {token, logits[token]};
  }
}

float score_row(std::span<const float> logits, token_id token, std::span<token_logprob> top) {
  if (!all_finite(logits)) {
    std::fill(top.begin(), top.end(), token_logprob{0, not_a_number});
    return not_a_number;
  }
  const float peak = *std::max_element(logits.begin(), logits.end());
  const float log_mass = std::log(mass_from(logits, -FLT_MAX, peak, 1));
  find_top(logits, top);
  for (auto& entry : top) {
    entry.logprob = entry.logprob - peak - log_mass;
  }
  return token == no_token ? not_a_number : logits[token] - peak - log_mass;
}

std::span<const float> row_of(matrix<const float> logits, std::int32_t row) {
  return {logits.row(row), static_cast<std::size_t>(logits.columns)};
}

}  // namespace

void cpu_backend::sample(const sample_op& op) {
  threads_.for_each(op.rows.size(), [&](std::int32_t index) {
    op.deliver(index, sample_row(row_of(op.logits, index), op.rows.device[index], op));
  });
}

void cpu_backend::score(const score_op& op) {
  threads_.for_each(op.logits.rows, [&](std::int32_t row) {
    const auto top = op.top.columns == 0 ? std::span<token_logprob>()
                                         : std::span(op.top.row(row), op.top.columns);
    op.logprobs[row] = score_row(row_of(op.logits, row), op.tokens[row], top);
  });
}

}  // namespace troupe::kernels::cpu
