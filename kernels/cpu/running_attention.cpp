#include "troupe/kernels/cpu/running_attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

/// Finite, so that the difference of two tops is never NaN.
constexpr float lowest_top = std::numeric_limits<float>::lowest();

template <class T>
TROUPE_INLINE void store_scaled(T* to, const float* from, float factor, std::int32_t size) {
  for (std::int32_t at = 0; at < size; at += vector_width) {
    store(to + at, load(from + at) * factor);
  }
}

TROUPE_VECTORIZED void scale_row(float* to, const float* from, float factor, std::int32_t size) {
  store_scaled(to, from, factor, size);
}

TROUPE_VECTORIZED void scale_row(bf16* to, const float* from, float factor, std::int32_t size) {
  store_scaled(to, from, factor, size);
}

TROUPE_VECTORIZED float highest(const float* scores) {
  floats tops = load(scores);
  for (std::int32_t at = vector_width; at < running_attention::tile_keys; at += vector_width) {
    const floats next = load(scores + at);
    tops = next > tops ? next : tops;
  }
  float top = tops[0];
  for (std::int32_t lane = 1; lane < vector_width; ++lane) {
    top = tops[lane] > top ? tops[lane] : top;
  }
  return top;
}

/// Turns scores into weights, and returns their sum.
TROUPE_VECTORIZED float exponentiate(float* scores, float scale, float top) {
  floats totals{};
  for (std::int32_t at = 0; at < running_attention::tile_keys; at += vector_width) {
    const floats weights = exp(load(scores + at) * scale - top);
    store(scores + at, weights);
    totals += weights;
  }
  return sum(totals);
}

}  // namespace

void running_attention::reset(std::int32_t queries, std::int32_t value_size, float score_scale) {
  score_scale_ = score_scale;
  storage_.assign(std::int64_t{queries} * value_size, 0);
  sums_ = {storage_.data(), queries, value_size, value_size};
  totals_.assign(queries, 0);
  tops_.assign(queries, lowest_top);
}

void running_attention::start_with_sink(std::int32_t query, float score) {
  tops_[query] = score;
  totals_[query] = 1;
}

void running_attention::add_keys(matrix<float> scores, std::span<const std::int32_t> visible,
                                 matrix<const bf16> values) {
  for (std::int32_t query = 0; query < sums_.rows; ++query) {
    float* row = scores.row(query);
    std::fill(row + std::clamp(visible[query], 0, values.rows), row + tile_keys, hidden_score);
    raise_top(query, highest(row) * score_scale_);
    totals_[query] += exponentiate(row, score_scale_, tops_[query]);
  }
  add_product(sums_, scores, values);
}

void running_attention::add_mean(std::int32_t query, const float* mean, float log_sum) {
  add_sums(query, mean, 1, log_sum);
}

void running_attention::merge(const running_attention& other) {
  for (std::int32_t query = 0; query < sums_.rows; ++query) {
    add_sums(query, other.sums_.row(query), other.totals_[query], other.tops_[query]);
  }
}

void running_attention::mean(std::int32_t query, float* to, float scale) const {
  scale_row(to, sums_.row(query), scale * inverse_total(query), sums_.columns);
}

void running_attention::mean(std::int32_t query, bf16* to, float scale) const {
  scale_row(to, sums_.row(query), scale * inverse_total(query), sums_.columns);
}

float running_attention::log_sum(std::int32_t query) const {
  return tops_[query] + std::log(totals_[query]);
}

void running_attention::add_sums(std::int32_t query, const float* sums, float total, float top) {
  raise_top(query, top);
  const float weight = std::exp(top - tops_[query]);
  totals_[query] += weight * total;
  float* own = sums_.row(query);
  for (std::int32_t column = 0; column < sums_.columns; ++column) {
    own[column] += weight * sums[column];
  }
}

void running_attention::raise_top(std::int32_t query, float score) {
  if (score > tops_[query]) {
    const float factor = std::exp(tops_[query] - score);
    scale_row(sums_.row(query), sums_.row(query), factor, sums_.columns);
    totals_[query] *= factor;
    tops_[query] = score;
  }
}

float running_attention::inverse_total(std::int32_t query) const {
  return totals_[query] == 0 ? 0 : 1 / totals_[query];
}

}  // namespace troupe::kernels::cpu
