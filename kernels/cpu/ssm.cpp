// Mamba-2 as the plain recurrence. A task is one head of one sequence.
#include "troupe/kernels/ssm.hpp"

#include <array>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/rings.hpp"
#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

static_assert(ssm_max_head_size == ssm_max_state_size);
using chunk_columns = float[state_chunk_tokens][ssm_max_state_size];

/// One head of a chunk's tokens, as the recurrence takes it.
struct head_chunk {
  std::int32_t tokens;
  bool advances;  ///< Otherwise the state is only read.
  alignas(64) chunk_columns x;
  alignas(64) chunk_columns b;
  alignas(64) chunk_columns c;
  float steps[state_chunk_tokens];
  float decays[state_chunk_tokens];
};

/// Convolves `count` channels from `first` on. `rows` starts with the three before the first token.
TROUPE_VECTORIZED void convolve(chunk_columns& out, std::span<const bf16* const> rows,
                                const ssm_weights& weights, std::int64_t first,
                                std::int32_t count) {
  for (std::int32_t at = 0; at < count; at += vector_width) {
    const auto channel = first + at;
    float taps[ssm_conv_width][vector_width];
    for (std::int32_t tap = 0; tap < ssm_conv_width; ++tap) {
      for (std::int32_t lane = 0; lane < vector_width; ++lane) {
        taps[tap][lane] = weights.conv[(channel + lane) * ssm_conv_width + tap];
      }
    }
    for (std::size_t token = 0; token + ssm_conv_width <= rows.size(); ++token) {
      floats total = load(weights.conv_bias + channel);
      for (std::int32_t tap = 0; tap < ssm_conv_width; ++tap) {
        total += load(taps[tap]) * load(rows[token + tap] + channel);
      }
      store(&out[token][at], silu(total));
    }
  }
}

/// The state's rows are independent, so each takes all tokens while it is in the nearest cache.
TROUPE_VECTORIZED void recur(matrix<bf16> out, const head_chunk& chunk, matrix<float> state,
                             float skip) {
  for (std::int32_t channel = 0; channel < state.rows; ++channel) {
    alignas(64) float copy[ssm_max_state_size];
    float* const row = chunk.advances ? state.row(channel) : copy;
    if (!chunk.advances) {
      std::copy_n(state.row(channel), state.columns, copy);
    }
    for (std::int32_t token = 0; token < chunk.tokens; ++token) {
      const float x = chunk.x[token][channel];
      const float added = chunk.steps[token] * x;
      floats reads{};
      for (std::int32_t at = 0; at < state.columns; at += vector_width) {
        const floats next =
            chunk.decays[token] * load(row + at) + added * load(&chunk.b[token][at]);
        store(row + at, next);
        reads += next * load(&chunk.c[token][at]);
      }
      if (!out.empty()) {
        out.row(token)[channel] = to_bf16(sum(reads) + skip * x);
      }
    }
  }
}

/// Takes one head of a state through at most `state_chunk_tokens` rows. Its history stays as it is.
template <class Op>
void follow(const Op& op, const recent_rows& history, std::int32_t head, std::int32_t first_token,
            std::int32_t tokens, bool advances = true) {
  thread_local const auto chunk = std::make_unique<head_chunk>();
  const ssm_shape& shape = op.shape;
  const ssm_weights& weights = op.weights;
  std::array<const bf16*, state_chunk_tokens + ssm_conv_width - 1> storage{};
  const std::span rows(storage.data(), tokens + ssm_conv_width - 1);
  auto position = op.tables.positions[first_token] - (ssm_conv_width - 1);
  std::generate(rows.begin(), rows.end(), [&] { return history.at(position++); });

  const auto group = head / shape.group_heads();
  const auto first = head * shape.head_size;
  convolve(chunk->x, rows, weights, first, shape.head_size);
  convolve(chunk->b, rows, weights, shape.b_column(group), shape.state_size);
  convolve(chunk->c, rows, weights, shape.c_column(group), shape.state_size);
  const float rate = std::exp(weights.a_log[head]);
  chunk->tokens = tokens;
  chunk->advances = advances;
  for (std::int32_t token = 0; token < tokens; ++token) {
    const float logit =
        weights.step_scale * to_float(op.step_logits.row(first_token + token)[head]) +
        weights.step_bias[head];
    const float step = (logit > 0 ? logit : 0) + std::log1p(std::exp(-std::abs(logit)));
    chunk->steps[token] = step;
    // A tiny decay would fill the state with subnormal numbers, which are slow.
    chunk->decays[token] = rate * step > 60 ? 0 : std::exp(-rate * step);
  }
  recur(op.out.empty() ? op.out
                       : op.out.row_range(first_token, tokens).column_range(first, shape.head_size),
        *chunk,
        {op.slots.matrices(history.state) + head * shape.head_floats(), shape.head_size,
         shape.state_size, shape.state_size},
        weights.skip[head]);
}

/// Of what the norm gets, in one group of one token.
TROUPE_VECTORIZED float mean_square(const ssm_gate_op& op, std::int32_t token, std::int32_t first) {
  floats squares{};
  for (auto at = first; at < first + op.group_width(); at += vector_width) {
    floats values = load(op.y.row(token) + at);
    if (!op.norms_first) {
      values *= silu(op.gate_scale * load(op.gates.row(token) + at));
    }
    squares += values * values;
  }
  return sum(squares) / static_cast<float>(op.group_width());
}

TROUPE_VECTORIZED void gate_group(const ssm_gate_op& op, std::int32_t token, std::int32_t first,
                                  float scale) {
  for (auto at = first; at < first + op.group_width(); at += vector_width) {
    const floats gated =
        scale * load(op.y.row(token) + at) * silu(op.gate_scale * load(op.gates.row(token) + at));
    store(op.y.row(token) + at, op.norm == nullptr ? gated : gated * load(op.norm + at));
  }
}

}  // namespace

void cpu_backend::ssm_decode(const ssm_op<decode_tables>& op) {
  const auto heads = op.shape.heads;
  threads_.for_each(op.out.rows * heads, [&](std::int32_t task) {
    const auto token = task / heads;
    follow(op, {op.history(), op.in, op.tables, token}, task % heads, token, 1);
  });
  keep_rows(threads_, op.history(), op.in, op.tables);
}

void cpu_backend::ssm_chains(const ssm_op<chain_tables>& op) {
  const auto heads = op.shape.heads;
  threads_.for_each(op.tables.chains.size() * heads, [&](std::int32_t task) {
    const token_chain& chain = op.tables.chains.host[task / heads];
    follow(op, {op.history(), op.in, op.tables, task / heads}, task % heads, chain.first_token,
           op.tables.tokens_of(chain), op.tables.folds());
  });
  if (op.tables.folds()) {
    keep_rows(threads_, op.history(), op.in, op.tables);
  }
}

void cpu_backend::ssm_prefill(const ssm_op<prefill_tables>& op) {
  const auto heads = op.shape.heads;
  const auto floats = op.shape.head_floats();
  threads_.for_each(op.tables.sequences.size() * heads, [&](std::int32_t task) {
    const state_sequence& sequence = op.tables.sequences.host[task / heads];
    const recent_rows history(op.history(), op.in, op.tables, sequence);
    const auto head = task % heads;
    for (const auto& chunk : op.tables.chunks.host.subspan(sequence.first_chunk, sequence.chunks)) {
      follow(op, history, head, chunk.first_token, chunk.tokens);
      if (chunk.has_checkpoint) {
        std::copy_n(op.slots.matrices(sequence.state) + head * floats, floats,
                    op.slots.matrices(chunk.checkpoint) + head * floats);
      }
    }
  });
  keep_rows(threads_, op.history(), op.in, op.tables);
}

void cpu_backend::ssm_measure(const ssm_gate_op& op) {
  threads_.for_each(op.y.rows, [&](std::int32_t token) {
    float* const row = op.mean_squares.row(token);
    std::fill_n(row, op.mean_squares.columns, 0.0F);
    row[op.own_column] = mean_square(op, token, 0) / static_cast<float>(op.sharers);
  });
}

void cpu_backend::ssm_gate(const ssm_gate_op& op) {
  threads_.for_each(op.y.rows, [&](std::int32_t token) {
    for (std::int32_t first = 0; first < op.y.columns; first += op.group_width()) {
      float scale = op.out_scale;
      if (op.norm != nullptr) {
        const float mean = op.sharers > 1 ? op.mean_squares.row(token)[op.own_column]
                                          : mean_square(op, token, first);
        scale /= std::sqrt(mean + op.norm_epsilon);
      }
      gate_group(op, token, first, scale);
    }
  });
}

}  // namespace troupe::kernels::cpu
