// Operations on whole rows: embedding, norms, matrix products, activations, random fills.
#pragma once

#include <span>

#include "troupe/kernels/activation.hpp"
#include "troupe/kernels/seat.hpp"
#include "troupe/kernels/weight_matrix.hpp"

namespace troupe::kernels {

struct embed_op {
  matrix<float> out;            ///< [tokens, hidden]
  matrix<const bf16> table;     ///< [vocabulary, hidden]
  const token_source* sources;  ///< [tokens]
  const seat_state* seats;
  /// Of a table that is a shard. A token outside it gives a row of zeros.
  token_id first_token = 0;
  float scale = 1;
};

/// `residual += update + bias`; then `out = weight * residual / rms(residual)`.
struct add_norm_op {
  matrix<bf16> out;           ///< [tokens, hidden]
  matrix<float> residual;     ///< The same, or with more rows if there are `residual_rows`.
  matrix<const bf16> update;  ///< [tokens, hidden], two such terms side by side, or empty.
  const float* weight;        ///< [hidden]
  float epsilon;
  const float* bias = nullptr;  ///< [hidden], or null. Only with an update.
  /// [tokens], uploaded by the host: each token's row of the residual. Or null.
  const std::int32_t* residual_rows = nullptr;

  TROUPE_HOST_DEVICE float* residual_of(std::int32_t token) const {
    return residual.row(residual_rows == nullptr ? token : residual_rows[token]);
  }
};

/// A product that is `padded` may overwrite the rows after its output's, up to a multiple of this.
/// Some kernels take tokens only in such steps.
inline constexpr std::int32_t padded_token_step = 4;

/// `out = in * weight^T`, summed in float. `in.columns` is a multiple of `row_alignment`. `weight`
/// may be read before earlier operations have ended, so none of them may write it.
template <class Out>
struct linear_op {
  matrix<Out> out;        ///< [tokens, outputs]
  matrix<const bf16> in;  ///< [tokens, inputs]
  weight_matrix weight;   ///< [outputs, inputs]
  bool padded = false;
};

struct activate_op {
  matrix<bf16> out;              ///< [tokens, width]
  matrix<const bf16> projected;  ///< [tokens, gate: width, if gated | up: width]
  kernels::activation activation = {};
};

/// The rows of one matrix, which may differ in format.
using weight_pieces = std::span<const weight_matrix>;

/// A `linear_op` whose weight is in pieces.
struct stacked_linear_op {
  matrix<bf16> out;
  matrix<const bf16> in;
  weight_pieces weight;
  bool padded = false;
};

/// `out = activation(in * gate_up^T) * down^T`
struct mlp_op {
  matrix<bf16> out;
  matrix<const bf16> in;
  weight_pieces gate_up;
  weight_pieces down;
  /// Work memory, for the first product's output and the second's input.
  matrix<bf16> projected;
  matrix<bf16> activations;
  kernels::activation activation = {};
  bool padded = false;  ///< Of both products.
};

/// `out[i] = in[rows[i]]`
struct select_rows_op {
  matrix<bf16> out;
  matrix<const bf16> in;
  const std::int32_t* rows;  ///< [out.rows], or null for the first rows.
};

/// `out[r][c] = random_weight(seed, first_index + r * index_stride + c) * deviation`, so that a
/// shard of a tensor holds the values of the whole on every device. For loading: it returns only
/// when it has run.
struct fill_random_op {
  matrix<bf16> out;
  std::uint64_t seed;
  std::int64_t first_index;
  std::int64_t index_stride;
  float deviation;
};

}  // namespace troupe::kernels
