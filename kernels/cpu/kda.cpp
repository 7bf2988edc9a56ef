// KDA as the plain recurrence. A task is one head of one sequence.
#include <algorithm>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

constexpr std::int32_t head_size = kda_head_size;

/// One head of a chunk's tokens, as the recurrence takes and leaves it.
struct head_chunk {
  std::int32_t tokens;
  alignas(64) float qkv[3][state_chunk_tokens][head_size];
  alignas(64) float decay[state_chunk_tokens][head_size];
  alignas(64) float gate[state_chunk_tokens][head_size];
  alignas(64) float out[state_chunk_tokens][head_size];
  float beta[state_chunk_tokens];
};

/// What a chunk does to its head of the state.
struct state_access {
  bool moves_history = true;
  bool writes_matrix = true;
  std::span<const kda_update> lacking;
  kda_update* note = nullptr;  ///< Gets the update of a chunk's only token.
};

/// Value columns are independent, so a strip that fits the first-level cache takes all tokens.
struct state_strip {
  static constexpr std::int32_t columns = 32;
  static constexpr std::int32_t vectors = columns / vector_width;
  using row = floats[vectors];

  row rows[head_size];

  TROUPE_INLINE state_strip(const float* state, std::int64_t first,
                            std::span<const kda_update> lacking) {
    for (std::int64_t key = 0; key < head_size; ++key) {
      std::memcpy(rows[key], state + key * head_size + first, sizeof(row));
    }
    for (const kda_update& noted : lacking) {
      row delta;
      std::memcpy(delta, noted.delta + first, sizeof delta);
      for (std::int32_t key = 0; key < head_size; ++key) {
        update(key, noted.decay, noted.key, delta);
      }
    }
  }

  TROUPE_INLINE void update(std::int32_t key, const float* decay, const float* k,
                            const row& delta) {
    for (std::int32_t at = 0; at < vectors; ++at) {
      rows[key][at] = decay[key] * rows[key][at] + k[key] * delta[at];
    }
  }

  TROUPE_INLINE void write(float* state, std::int64_t first) const {
    for (std::int64_t key = 0; key < head_size; ++key) {
      std::memcpy(state + key * head_size + first, rows[key], sizeof(row));
    }
  }
};

/// The series of log1p(y) = 2 atanh(y / (2 + y)) keeps the small tail exact to float precision.
TROUPE_INLINE floats softplus(floats x) {
  const floats tail = exp(x > 0.0F ? -x : x);
  const floats ratio = tail / (2.0F + tail);
  floats series{};
  for (const float power : {13.0F, 11.0F, 9.0F, 7.0F, 5.0F, 3.0F, 1.0F}) {
    series = series * ratio * ratio + 2 / power;
  }
  return (x > 0.0F ? x : floats{}) + ratio * series;
}

TROUPE_INLINE float sum_of_squares(const float* row) {
  floats squares{};
  for (std::int32_t at = 0; at < head_size; at += vector_width) {
    squares += load(row + at) * load(row + at);
  }
  return sum(squares);
}

TROUPE_INLINE void set_length(float* row, float length) {
  const float scale = length / std::sqrt(sum_of_squares(row) + kda_length_epsilon);
  for (std::int32_t at = 0; at < head_size; at += vector_width) {
    store(row + at, load(row + at) * scale);
  }
}

/// Convolves 128 channels. If it `advances`, their history moves along.
TROUPE_INLINE void convolve(float (*out)[head_size], matrix<const bf16> in, const float* taps,
                            matrix<bf16> history, bool advances) {
  for (std::int64_t channel = 0; channel < head_size; channel += vector_width) {
    float weights[kda_conv_width][vector_width];
    floats window[kda_conv_width];
    for (std::int32_t tap = 0; tap < kda_conv_width; ++tap) {
      for (std::int32_t lane = 0; lane < vector_width; ++lane) {
        weights[tap][lane] = taps[(channel + lane) * kda_conv_width + tap];
      }
    }
    for (std::int64_t row = 0; row < kda_history_rows; ++row) {
      window[row] = load(history.row(row) + channel);
    }
    for (std::int32_t token = 0; token < in.rows; ++token) {
      window[kda_history_rows] = load(in.row(token) + channel);
      floats total = load(weights[0]) * window[0];
      for (std::int32_t tap = 1; tap < kda_conv_width; ++tap) {
        total += load(weights[tap]) * window[tap];
        window[tap - 1] = window[tap];
      }
      store(&out[token][channel], silu(total));
    }
    for (std::int64_t row = 0; advances && row < kda_history_rows; ++row) {
      store(history.row(row) + channel, window[row]);
    }
  }
}

TROUPE_INLINE void compute_kimi_gates(head_chunk& chunk, const kda_inputs& in,
                                      const kda_weights& weights, std::int32_t head) {
  const auto first = head * head_size;
  matmul(matrix<float>{chunk.decay[0], chunk.tokens, head_size, head_size}, in.decay_low,
         weights.decay_up.row_range(first, head_size));
  matmul(matrix<float>{chunk.gate[0], chunk.tokens, head_size, head_size}, in.gate_low,
         weights.gate_up.row_range(first, head_size));
  const float rate = std::exp(weights.a_log[head]);
  for (std::int32_t token = 0; token < chunk.tokens; ++token) {
    for (std::int32_t at = 0; at < head_size; at += vector_width) {
      const floats logit = load(&chunk.decay[token][at]) + load(weights.dt_bias + first + at);
      store(&chunk.decay[token][at], exp(-rate * softplus(logit)));
      store(&chunk.gate[token][at], sigmoid(load(&chunk.gate[token][at])));
    }
  }
}

TROUPE_INLINE void compute_head_gates(head_chunk& chunk, const kda_inputs& in,
                                      const kda_weights& weights, std::int32_t head) {
  const auto gate_logits = in.gate_low.column_range(head * head_size, head_size);
  const float rate = std::exp(weights.a_log[head]);
  for (std::int32_t token = 0; token < chunk.tokens; ++token) {
    const float logit = to_float(in.decay_low.row(token)[head]) + weights.dt_bias[head];
    const floats decay = exp(-rate * softplus(floats{} + logit));
    for (std::int32_t at = 0; at < head_size; at += vector_width) {
      store(&chunk.decay[token][at], decay);
      store(&chunk.gate[token][at], silu(load(gate_logits.row(token) + at)));
    }
  }
}

TROUPE_VECTORIZED void prepare(head_chunk& chunk, const kda_inputs& in, const kda_weights& weights,
                               std::int32_t head, bf16* history, bool moves_history) {
  const matrix<bf16> rows{history, kda_history_rows, 3 * weights.width(),
                          std::int64_t{3} * weights.width()};
  chunk.tokens = in.qkv.rows;
  for (std::int32_t part = 0; part < 3; ++part) {
    const auto column = weights.qkv_column(part, head);
    convolve(chunk.qkv[part], in.qkv.column_range(column, head_size),
             weights.conv + std::int64_t{column} * kda_conv_width,
             rows.column_range(weights.history_column(part, head), head_size), moves_history);
  }
  if (weights.rule == delta_rule::kimi) {
    compute_kimi_gates(chunk, in, weights, head);
  } else {
    compute_head_gates(chunk, in, weights, head);
  }
  for (std::int32_t token = 0; token < chunk.tokens; ++token) {
    set_length(chunk.qkv[0][token], kda_query_length);
    set_length(chunk.qkv[1][token], 1);
    chunk.beta[token] = 1 / (1 + std::exp(-to_float(in.beta_logit.row(token)[head])));
  }
}

TROUPE_VECTORIZED void recur(head_chunk& chunk, float* state, const state_access& access) {
  const auto& [q, k, v] = chunk.qkv;
  for (std::int64_t first = 0; first < head_size; first += state_strip::columns) {
    state_strip strip(state, first, access.lacking);
    for (std::int32_t token = 0; token < chunk.tokens; ++token) {
      const float* decay = chunk.decay[token];
      state_strip::row delta;
      std::memcpy(delta, &v[token][first], sizeof delta);
      for (std::int32_t key = 0; key < head_size; ++key) {
        for (std::int32_t at = 0; at < state_strip::vectors; ++at) {
          delta[at] -= k[token][key] * decay[key] * strip.rows[key][at];
        }
      }
      for (auto& part : delta) {
        part *= chunk.beta[token];
      }
      state_strip::row out = {};
      for (std::int32_t key = 0; key < head_size; ++key) {
        strip.update(key, decay, k[token], delta);
        for (std::int32_t at = 0; at < state_strip::vectors; ++at) {
          out[at] += q[token][key] * strip.rows[key][at];
        }
      }
      std::memcpy(&chunk.out[token][first], out, sizeof out);
      if (access.note != nullptr) {
        std::memcpy(access.note->delta + first, delta, sizeof delta);
      }
    }
    if (access.writes_matrix) {
      strip.write(state, first);
    }
  }
  if (access.note != nullptr) {
    std::copy_n(chunk.decay[0], head_size, access.note->decay);
    std::copy_n(k[0], head_size, access.note->key);
  }
}

TROUPE_VECTORIZED void catch_up(float* state, std::span<const kda_update> lacking) {
  for (std::int64_t first = 0; first < head_size; first += state_strip::columns) {
    state_strip(state, first, lacking).write(state, first);
  }
}

TROUPE_VECTORIZED void norm_and_gate(matrix<bf16> out, const head_chunk& chunk,
                                     const kda_weights& weights) {
  for (std::int32_t token = 0; token < chunk.tokens; ++token) {
    const float* row = chunk.out[token];
    const float scale = 1 / std::sqrt(sum_of_squares(row) / head_size + weights.norm_epsilon);
    for (std::int32_t at = 0; at < head_size; at += vector_width) {
      const floats gate = load(&chunk.gate[token][at]);
      store(out.row(token) + at, load(row + at) * scale * load(weights.norm + at) * gate);
    }
  }
}

/// Takes one head of `state` through at most `state_chunk_tokens` rows.
template <class Op>
void follow(const Op& op, physical_state state, std::int32_t head, std::int32_t first_token,
            std::int32_t tokens, const state_access& access = {}) {
  thread_local const auto chunk = std::make_unique<head_chunk>();
  prepare(*chunk, op.in.row_range(first_token, tokens), op.weights, head, op.slots.history(state),
          access.moves_history);
  recur(*chunk, op.slots.matrices(state) + head * kda_matrix_size, access);
  if (!op.out.empty()) {
    norm_and_gate(op.out.row_range(first_token, tokens).column_range(head * head_size, head_size),
                  *chunk, op.weights);
  }
}

void copy_head(const kda_prefill_op& op, physical_state to, physical_state from,
               std::int64_t head) {
  std::copy_n(op.slots.matrices(from) + head * kda_matrix_size, kda_matrix_size,
              op.slots.matrices(to) + head * kda_matrix_size);
  for (std::int64_t part = 0; part < std::int64_t{3} * kda_history_rows; ++part) {
    const auto first = part * op.weights.width() + head * head_size;
    std::copy_n(op.slots.history(from) + first, head_size, op.slots.history(to) + first);
  }
}

}  // namespace

void cpu_backend::kda_decode(const kda_decode_op& op) {
  const auto heads = op.weights.heads;
  threads_.for_each(op.out.rows * heads, [&](std::int32_t task) {
    // Neighbouring tasks share a head, and with it the gates' weights.
    const auto token = task % op.out.rows;
    const auto head = task / op.out.rows;
    const journal_use use = op.use_of(token);
    kda_update* const updates = op.uses == nullptr ? nullptr : op.journals.of(use.journal, head);
    follow(op, op.states[token], head, token, 1,
           {.writes_matrix = use.writes,
            .lacking = {updates, updates + use.noted},
            .note = use.writes ? nullptr : updates + use.noted});
  });
}

void cpu_backend::kda_catch_up(const kda_catch_up_op& op) {
  const auto heads = op.journals.heads;
  threads_.for_each(static_cast<std::int32_t>(op.states.size()) * heads, [&](std::int32_t task) {
    const auto& [state, journal, noted] = op.states[task / heads];
    const kda_update* const updates = op.journals.of(journal, task % heads);
    catch_up(op.slots.matrices(state) + task % heads * kda_matrix_size, {updates, updates + noted});
  });
}

void cpu_backend::kda_chains(const kda_chain_op& op) {
  const auto chains = op.tables.chains.size();
  threads_.for_each(chains * op.weights.heads, [&](std::int32_t task) {
    const token_chain& chain = op.tables.chains.host[task % chains];
    follow(op, chain.state, task / chains, chain.first_token, op.tables.tokens_of(chain),
           {.moves_history = op.tables.folds(), .writes_matrix = op.tables.folds()});
  });
}

void cpu_backend::kda_prefill(const kda_prefill_op& op) {
  const auto heads = op.weights.heads;
  threads_.for_each(op.sequences.size() * heads, [&](std::int32_t task) {
    const auto& sequence = op.sequences.host[task / heads];
    const auto head = task % heads;
    for (const auto& chunk : op.chunks.host.subspan(sequence.first_chunk, sequence.chunks)) {
      follow(op, sequence.state, head, chunk.first_token, chunk.tokens);
      if (chunk.has_checkpoint) {
        copy_head(op, chunk.checkpoint, sequence.state, head);
      }
    }
  });
}

}  // namespace troupe::kernels::cpu
