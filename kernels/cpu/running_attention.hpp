// Attention with an online softmax, on the calling thread.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels::cpu {

/// The softmax-weighted means of values for a tile of queries, fed a tile of keys at a time.
class running_attention {
public:
  static constexpr std::int32_t tile_keys = 64;
  static constexpr float hidden_score = -std::numeric_limits<float>::infinity();

  /// Starts again, having seen no key.
  void reset(std::int32_t queries, std::int32_t value_size, float score_scale);
  /// Right after `reset`: a key with this scaled score and a value of 0.
  void start_with_sink(std::int32_t query, float score);

  /// Takes in up to `tile_keys` keys, of which query i sees the first `visible[i]`: any integer.
  /// `scores` is [queries, tile_keys], not yet scaled, and is overwritten.
  void add_keys(matrix<float> scores, std::span<const std::int32_t> visible,
                matrix<const bf16> values);
  /// Takes in what `mean` and `log_sum` gave over other keys.
  void add_mean(std::int32_t query, const float* mean, float log_sum);
  /// Takes in the keys that `other` has seen for the same queries.
  void merge(const running_attention& other);

  /// Zero for a query that has seen no key.
  void mean(std::int32_t query, float* to, float scale = 1) const;
  void mean(std::int32_t query, bf16* to, float scale = 1) const;
  /// The logarithm of the softmax's denominator; minus infinity without a key.
  float log_sum(std::int32_t query) const;

private:
  void add_sums(std::int32_t query, const float* sums, float total, float top);
  /// Makes `score` the query's reference point if it is higher than the present one.
  void raise_top(std::int32_t query, float score);
  float inverse_total(std::int32_t query) const;

  float score_scale_ = 1;
  std::vector<float> storage_;
  matrix<float> sums_;         ///< Of values, each times exp(score - top).
  std::vector<float> totals_;  ///< Of exp(score - top).
  std::vector<float> tops_;
};

}  // namespace troupe::kernels::cpu
