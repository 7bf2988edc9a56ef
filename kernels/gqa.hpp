// Grouped-query attention with rotary positions. Query head h uses key head h / group(). Heads have
// 64, 128 or 256 channels.
//
// A layer's part of a page holds, key head after key head, the keys of the page's tokens and then
// their values. The order within such a tile is the back end's own. What lies beyond a sequence's
// length may be NaN and must not reach a result.
#pragma once

#include <cmath>

#include "troupe/kernels/pool_view.hpp"

namespace troupe::kernels {

inline constexpr std::int32_t gqa_max_head_size = 256;

struct gqa_shape {
  std::int32_t heads = 0;
  std::int32_t key_heads = 0;  ///< Divides `heads`.
  std::int32_t head_size = 0;

  constexpr std::int32_t group() const { return heads / key_heads; }
  constexpr std::int32_t query_width() const { return heads * head_size; }
  /// The values that a token leaves in a page, which are `paged_rows::columns`.
  constexpr std::int32_t cached_width() const { return 2 * key_heads * head_size; }

  TROUPE_HOST_DEVICE bf16* keys(const paged_rows& cache, physical_page page,
                                std::int32_t key_head) const {
    return cache.row(page, 0) + std::int64_t{2} * key_head * page_tokens * head_size;
  }
  TROUPE_HOST_DEVICE bf16* values(const paged_rows& cache, physical_page page,
                                  std::int32_t key_head) const {
    return keys(cache, page, key_head) + std::int64_t{page_tokens} * head_size;
  }
};

/// What happens to each head of the queries and the keys: an RMS norm, if it has weights, and then
/// channels i and `pairs + i` turn by the angle `position * frequencies[i]`, a product of floats.
struct gqa_encoding {
  const float* query_norm = nullptr;  ///< [head_size], or null.
  const float* key_norm = nullptr;    ///< Null if and only if `query_norm` is.
  float norm_epsilon = 0;
  const float* frequencies = nullptr;  ///< [pairs]
  std::int32_t pairs = 0;              ///< A multiple of 8, and at most half the head.
  float rotary_factor = 1;             ///< Scales the channels that turn, as YaRN does.
  const float* bias = nullptr;         ///< [queries | keys | values], or null. It is added first.
};

struct gqa_scoring {
  float score_scale = 1;  ///< Beyond head_size^-0.5. It is positive.
  float out_scale = 1;
  /// [heads], or null. A sink is one more score in each of its head's softmaxes, with a value of 0.
  const float* sinks = nullptr;
  /// 1 hides position 0. Only for `gqa_attend` on sequences of one token.
  std::int32_t first_key = 0;

  /// From a product of a query and a key to its score.
  float of_products(std::int32_t head_size) const {
    return score_scale / std::sqrt(static_cast<float>(head_size));
  }
};

/// Encodes the queries in place, and writes each token's encoded keys and its values into its page.
/// It may overwrite the given keys and values.
struct gqa_store_op {
  gqa_shape shape;
  paged_rows cache;  ///< Without a base, keys and values are encoded in place too.
  matrix<bf16> qkv;  ///< [tokens, queries | keys | values]
  gqa_encoding encoding;
  const std::int32_t* positions;  ///< [tokens], uploaded by the host.
  const row_slot* slots;          ///< Likewise.
};

/// `out = attention * sigmoid(gates)`. The sequences tile the rows in order. Those of one token
/// are fastest in a call of their own.
struct gqa_attend_op {
  gqa_shape shape;
  matrix<bf16> out;  ///< All three are [tokens, heads * head_size].
  matrix<const bf16> queries;
  matrix<const bf16> gates;  ///< Without columns, there is no gate.
  paged_rows cache;
  mirrored<paged_sequence> sequences;
  const physical_page* pages;
  gqa_scoring scoring = {};

  constexpr bool is_gated() const { return gates.columns > 0; }
};

}  // namespace troupe::kernels
