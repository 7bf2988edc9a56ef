// A team of blocks holds a row of logits in registers, so that it is read once whatever is asked
// of it. Greedy and sampled rows share one launch.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/sampling/row_team.cuh"
#include "troupe/kernels/token_choice.hpp"

namespace troupe::kernels::cuda {
namespace {

constexpr int tokens_per_thread = 16;
constexpr int tokens_per_block = tokens_per_thread * team_block_threads;
constexpr int blocks_per_multiprocessor = 3;
constexpr std::int32_t rows_per_launch = 512;

/// In shared memory, one for each of a block's tokens.
using block_floats = float[tokens_per_block];

struct better {
  __device__ contender operator()(const contender& left, const contender& right) const {
    return right.beats(left) ? right : left;
  }
};

/// Floats as unsigned integers in the same order, and back.
__device__ std::uint32_t to_key(float value) {
  const auto bits = __float_as_uint(value);
  return bits >> 31U ? ~bits : bits | 0x80000000U;
}

__device__ float from_key(std::uint32_t key) {
  return __uint_as_float(key >> 31U ? key & 0x7fffffffU : ~key);
}

/// One thread's share of a row. Places past the vocabulary hold -inf. A logit that is not finite is
/// held as +inf, and so shows in the peak.
struct held_logits {
  float values[tokens_per_thread];

  __device__ static int place(int at) { return at * team_block_threads + threadIdx.x; }
  __device__ static token_id token(int at) { return blockIdx.x * tokens_per_block + place(at); }

  __device__ held_logits(const float* row, std::int32_t vocabulary) {
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      values[at] = token(at) < vocabulary ? row[token(at)] : 0;
    }
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      values[at] = token(at) >= vocabulary ? -INFINITY
                   : isfinite(values[at])  ? values[at]
                                           : INFINITY;
    }
  }

  __device__ void apply_penalties(const sample_op& op, const sampler_row& row) {
    const std::uint32_t* const counts = op.token_counts.row(row.seat.value());
    std::uint32_t entries[tokens_per_thread];
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      entries[at] = isfinite(values[at]) ? counts[token(at)] : 0;
    }
    for (int draft = 1; draft <= row.drafts; ++draft) {
      const token_id drafted = op.input(row, draft);
#pragma unroll
      for (int at = 0; at < tokens_per_thread; ++at) {
        entries[at] += isfinite(values[at]) && token(at) == drafted ? 1 : 0;
      }
    }
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      values[at] = penalize(values[at], entries[at], row);
    }
  }

  __device__ void apply_biases(const logit_bias* biases, std::int32_t count,
                               block_floats& bias_of) {
    for (int at = threadIdx.x; at < tokens_per_block; at += team_block_threads) {
      bias_of[at] = 0;
    }
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += team_block_threads) {
      if (biases[at].token / tokens_per_block == blockIdx.x) {
        bias_of[biases[at].token % tokens_per_block] = biases[at].bias;
      }
    }
    __syncthreads();
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      values[at] += isfinite(values[at]) ? bias_of[place(at)] : 0;
    }
  }

  __device__ void apply_mask(const std::uint32_t* mask) {
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      values[at] = isfinite(values[at]) && !allows(mask, token(at)) ? -INFINITY : values[at];
    }
  }

  /// The likeliest token of those that `bound` beats; by default, of all.
  __device__ contender best(row_team& team, const contender& bound = {INFINITY, -1}) const {
    contender found;
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      const contender next{values[at], token(at), values[at]};
      found = bound.beats(next) && next.score > found.score ? next : found;
    }
    return team.reduce(found, better{});
  }
};

/// A row after penalties and biases, as `draw_token` asks for it.
class team_logits {
public:
  __device__ team_logits(row_team& team, const held_logits& logits, const sampler_row& row,
                         float peak, block_floats& scores)
      : team_(team), logits_(logits), scores_(scores), peak_(peak), scale_(1 / row.temperature) {
    const float least_scaled = logf(row.min_p);
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      scores_[held_logits::place(at)] = scaled(at) < least_scaled ? -INFINITY : scaled(at);
    }
#pragma unroll 4
    for (int at = 0; at < tokens_per_thread; ++at) {
      scores_[held_logits::place(at)] += gumbel_noise(token_uniform(row, held_logits::token(at)));
    }
  }

  /// Searches for the threshold's key from its top bits down, three in each reduction. It stops
  /// early at a key that exactly k tokens reach.
  __device__ float kth_largest(std::int32_t k) {
    std::uint32_t key = 0;
    bool is_exact = false;
    for (int next_shift = 29; next_shift > -3 && !is_exact; next_shift -= 3) {
      const int shift = max(next_shift, 0);
      const auto counts = count_from(key, shift);
#pragma unroll
      for (const auto count : counts.from_pivot) {
        key += count >= k ? 1U << shift : 0;
        is_exact |= count == k;
      }
    }
    return fmaxf(from_key(key), -FLT_MAX);
  }

  __device__ contest contest_from(float least) {
    contest own;
#pragma unroll
    for (int at = 0; at < tokens_per_thread; ++at) {
      if (logits_.values[at] >= least) {
        own.mass += fast_exp2(scaled(at) * log2_e);
        if (const float score = scores_[held_logits::place(at)]; score > own.winner.score) {
          own.winner = {score, held_logits::token(at), logits_.values[at]};
        }
      }
    }
    return team_.reduce(own, [](const contest& left, const contest& right) {
      return contest{left.mass + right.mass, better{}(left.winner, right.winner)};
    });
  }

private:
  static constexpr int pivots = 7;

  struct pivot_counts {
    std::int32_t from_pivot[pivots] = {};
  };

  __device__ float scaled(int at) const {
    return (logits_.values[at] - peak_) * scale_;
  }

  /// Entry i counts the keys of at least `base + ((i + 1) << shift)`.
  __device__ pivot_counts count_from(std::uint32_t base, int shift) {
    pivot_counts own;
#pragma unroll
    for (const float value : logits_.values) {
#pragma unroll
      for (unsigned pivot = 0; pivot < pivots; ++pivot) {
        own.from_pivot[pivot] += to_key(value) >= base + ((pivot + 1) << shift);
      }
    }
    return team_.reduce(own, [](pivot_counts left, const pivot_counts& right) {
#pragma unroll
      for (int pivot = 0; pivot < pivots; ++pivot) {
        left.from_pivot[pivot] += right.from_pivot[pivot];
      }
      return left;
    });
  }

  row_team& team_;
  const held_logits& logits_;
  block_floats& scores_;  ///< A thread touches only its own places.
  float peak_;
  float scale_;
};

__global__ void __launch_bounds__(team_block_threads, blocks_per_multiprocessor)
    sample_kernel(const sample_op op, std::int32_t first_row, team_message* messages,
                  std::int32_t* counters) {
  __shared__ block_floats biases_then_scores;
  await_inputs();
  const std::int32_t index = first_row + blockIdx.y;
  const sampler_row row = op.rows.device[index];
  held_logits logits(op.logits.row(index), op.logits.columns);
  if (row.has_penalties) {
    logits.apply_penalties(op, row);
  }
  if (row.biases > 0) {
    logits.apply_biases(op.biases + row.first_bias, row.biases, biases_then_scores);
  }
  if (row.bans_in_force() > 0) {
    logits.apply_biases(op.biases + row.first_bias + row.biases, row.bans, biases_then_scores);
  }
  if (row.mask != no_mask) {
    logits.apply_mask(op.masks.row(row.mask));
  }
  row_team team(messages, counters);
  const contender peak = logits.best(team);
  token_id token = isfinite(peak.logit) ? peak.token : no_token;
  if (token != no_token && row.temperature >= greedy_temperature) {
    team_logits adjusted(team, logits, row, peak.logit, biases_then_scores);
    token = draw_token(adjusted, row, peak.logit, op.logits.columns);
  }
  if (row_team::is_leader()) {
    op.deliver(index, token);
  }
}

__global__ void __launch_bounds__(team_block_threads, blocks_per_multiprocessor)
    score_kernel(const score_op op, std::int32_t first_row, team_message* messages,
                 std::int32_t* counters) {
  await_inputs();
  const std::int32_t row = first_row + blockIdx.y;
  const held_logits logits(op.logits.row(row), op.logits.columns);
  row_team team(messages, counters);
  contender next = logits.best(team);
  const float peak = next.logit;
  float mass = 0;
#pragma unroll
  for (const float value : logits.values) {
    mass += expf(value - peak);
  }
  // With a peak of +inf the mass is NaN, and so is every score.
  const float log_mass =
      logf(team.reduce(mass, [](float left, float right) { return left + right; }));
  if (row_team::is_leader()) {
    const token_id token = op.tokens[row];
    op.logprobs[row] = token == no_token ? NAN : op.logits.row(row)[token] - peak - log_mass;
  }
  for (int rank = 0; rank < op.top.columns; ++rank) {
    next = rank == 0 ? next : logits.best(team, next);
    if (row_team::is_leader()) {
      op.top.row(row)[rank] = {next.token, next.logit - peak - log_mass};
    }
  }
}

team_message* take_messages(scratch_layout& scratch, std::int32_t vocabulary) {
  return scratch.take<team_message>(std::int64_t{rows_per_launch} * row_team::messages_per_block *
                                    ceil_div(vocabulary, tokens_per_block));
}

template <class Kernel, class Op>
void launch_teams(const context& on, Kernel kernel, const Op& op, std::int32_t rows) {
  for (std::int32_t first = 0; first < rows; first += rows_per_launch) {
    auto scratch = on.scratch();
    const dim3 blocks(ceil_div(op.logits.columns, tokens_per_block),
                      std::min(rows_per_launch, rows - first));
    launch(on, kernel, {blocks, team_block_threads}, op, first,
           take_messages(scratch, op.logits.columns), on.counters());
  }
}

}  // namespace

void cuda_backend::reserve_sampling(std::int32_t vocabulary) {
  const auto most = context_.multiprocessors() * blocks_per_multiprocessor * tokens_per_block;
  if (vocabulary > most) {
    throw failure(errc::invalid_model, "a vocabulary of " + std::to_string(vocabulary) +
                                           " tokens is more than this GPU can sample from (" +
                                           std::to_string(most) + ")");
  }
  scratch_layout needed;
  take_messages(needed, vocabulary);
  context_.reserve_scratch(needed.bytes());
}

void cuda_backend::sample(const sample_op& op) {
  launch_teams(context_, sample_kernel, op, op.rows.size());
}

void cuda_backend::score(const score_op& op) {
  launch_teams(context_, score_kernel, op, op.logits.rows);
}

}  // namespace troupe::kernels::cuda
