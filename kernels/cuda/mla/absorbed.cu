// `mla_absorbed` in three launches: fold the key weights into the queries, attend (paged.cuh),
// and merge the parts and apply the value weights. The first and the last keep their slice of
// `kv_up` in registers, loaded while earlier kernels still run, and pass the tokens over it.
//
// A sum's terms may come in any order, so lanes feed `mma` the values that one wide load gives
// them.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/mla/paged.cuh"

namespace troupe::kernels::cuda {
namespace {

/// The operation takes at most this many tokens at a time, which bounds its scratch memory.
constexpr int window_tokens = 1024;
constexpr int block_warps = 8;
constexpr int block_threads = block_warps * warp_size;
constexpr int resident_blocks = 2;
/// In both kernels, each block takes half of a head's output columns.
constexpr int blocks_per_head = 2;
constexpr int absorb_tokens = 16;
constexpr int project_tokens = warp_size / quad_size;
static_assert(project_tokens == block_warps, "A quad merges a token, and a warp stores it");

/// A quad's 64 bytes, of which this lane has 16.
constexpr int quad_columns = quad_size * row_alignment;

template <class Vector>
__device__ Vector load_as(const bf16* from) {
  return *reinterpret_cast<const Vector*>(from);
}

/// 32 columns of a head's [128, 512] key weights, as the right operand of `mma`. Column n of tile j
/// is column `4 * n + j`, so a lane's results are eight columns side by side.
class key_weights {
public:
  __device__ key_weights(matrix<const bf16> kv_up, int head, int first_column) {
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      const int row = pair / 4 * quad_columns + lane_in_quad() * row_alignment + pair % 4 * 2;
      const bf16* from =
          kv_up.row(head * mla_expanded_size + row) + first_column + 4 * quad_in_warp();
      const auto low = load_as<uint2>(from);
      const auto high = load_as<uint2>(from + kv_up.stride);
      pairs_[pair][0] = __byte_perm(low.x, high.x, 0x5410);
      pairs_[pair][1] = __byte_perm(low.x, high.x, 0x7632);
      pairs_[pair][2] = __byte_perm(low.y, high.y, 0x5410);
      pairs_[pair][3] = __byte_perm(low.y, high.y, 0x7632);
    }
  }

  /// Gives this lane's eight columns for the two queries that its quad names.
  __device__ __forceinline__ void fold(uint4 (&folded)[2], const bf16* const (&queries)[2]) const {
    float sums[4][4] = {};
#pragma unroll
    for (int pair = 0; pair < pairs; pair += 4) {
      const int column = pair / 4 * quad_columns + lane_in_quad() * row_alignment;
      const auto low = load_as<uint4>(queries[0] + column);
      const auto high = load_as<uint4>(queries[1] + column);
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        mma(sums[tile], {low.x, high.x, low.y, high.y}, pairs_[pair][tile], pairs_[pair + 1][tile]);
        mma(sums[tile], {low.z, high.z, low.w, high.w}, pairs_[pair + 2][tile],
            pairs_[pair + 3][tile]);
      }
    }
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
      folded[at / 2] = {pack(sums[0][at], sums[1][at]), pack(sums[2][at], sums[3][at]),
                        pack(sums[0][at + 1], sums[1][at + 1]),
                        pack(sums[2][at + 1], sums[3][at + 1])};
    }
  }

private:
  static constexpr int pairs = mla_key_size / 2 / quad_size;
  std::uint32_t pairs_[pairs][4];
};

__global__ void __launch_bounds__(block_threads, resident_blocks)
    absorb_queries(matrix<bf16> absorbed, matrix<const bf16> queries, matrix<const bf16> kv_up) {
  const int heads = gridDim.x / blocks_per_head;
  const int head = blockIdx.x / blocks_per_head;
  const int first_column =
      (blockIdx.x % blocks_per_head * block_warps + threadIdx.x / warp_size) * quad_columns;
  const int column = first_column + lane_in_quad() * row_alignment;
  const key_weights weights(kv_up, head, first_column);
  await_inputs();
  allow_next_kernel();  // No sooner: see `hopper::attend`.

  for (int first = blockIdx.y * absorb_tokens; first < queries.rows;
       first += gridDim.y * absorb_tokens) {
    const int tokens[2] = {first + quad_in_warp(), first + quad_in_warp() + 8};
    const bf16* const given[2] = {
        queries.row(min(tokens[0], queries.rows - 1)) + head * mla_query_size,
        queries.row(min(tokens[1], queries.rows - 1)) + head * mla_query_size};
    const int shared_column = column % mla_shared_key_size;
    const uint4 shared_parts[2] = {load_as<uint4>(given[0] + mla_key_size + shared_column),
                                   load_as<uint4>(given[1] + mla_key_size + shared_column)};
    uint4 folded[2];
    weights.fold(folded, given);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tokens[half] < queries.rows) {
        bf16* to = absorbed.row(tokens[half] * heads + head) + column;
        *reinterpret_cast<uint4*>(to) = folded[half];
        if (column < mla_shared_key_size) {
          *reinterpret_cast<uint4*>(to + mla_latent_size) = shared_parts[half];
        }
      }
    }
  }
}

/// A warp merges and projects this many of the latent's columns: two loads for each lane.
constexpr int warp_columns = mla_latent_size / block_warps;
constexpr int lane_pairs = warp_columns / quad_size / 2;
using latent_pairs = std::uint32_t[lane_pairs];

__device__ __forceinline__ void load_pairs(latent_pairs& to, const bf16* row) {
  const bf16* from = row + threadIdx.x / warp_size * warp_columns + lane_in_quad() * row_alignment;
#pragma unroll
  for (int at = 0; at < lane_pairs; at += 4) {
    const auto words = load_as<uint4>(from + at / 4 * quad_columns);
    to[at] = words.x;
    to[at + 1] = words.y;
    to[at + 2] = words.z;
    to[at + 3] = words.w;
  }
}

/// This lane's columns of the log-sum-exp merge of a query's parts.
class part_merger {
public:
  static constexpr int parts_in_flight = 2;

  /// Takes in every `step`-th part from `first` on.
  __device__ __forceinline__ void add(const paged_attention& attention, int query, part_range parts,
                                      int first, int step) {
    for (; first < parts.count; first += parts_in_flight * step) {
      float log_sums[parts_in_flight];
      latent_pairs means[parts_in_flight];
      float top = top_;
#pragma unroll
      for (int at = 0; at < parts_in_flight; ++at) {
        const bool exists = first + at * step < parts.count;
        const int block = parts.first_block + first + (exists ? at * step : 0);
        const int row = attention.split.part_row(query, block);
        load_pairs(means[at], attention.means.row(row));
        log_sums[at] = exists ? attention.log_sums[row] : hidden_score;
        top = fmaxf(top, log_sums[at]);
      }
      raise_top(top);
#pragma unroll
      for (int at = 0; at < parts_in_flight; ++at) {
        const float weight = fast_exp2(log_sums[at] - top);
        total_ += weight;
#pragma unroll
        for (int pair = 0; pair < lane_pairs; ++pair) {
          sums_[2 * pair] += weight * unpack(means[at][pair]).x;
          sums_[2 * pair + 1] += weight * unpack(means[at][pair]).y;
        }
      }
    }
  }

  /// Gives every quad what all have taken in.
  __device__ __forceinline__ void join_quads() {
    float top = top_;
#pragma unroll
    for (int distance = quad_size; distance < warp_size; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(all_lanes, top, distance));
    }
    raise_top(top);
#pragma unroll
    for (int distance = quad_size; distance < warp_size; distance *= 2) {
      total_ += __shfl_xor_sync(all_lanes, total_, distance);
#pragma unroll
      for (float& sum : sums_) {
        sum += __shfl_xor_sync(all_lanes, sum, distance);
      }
    }
  }

  __device__ __forceinline__ void mean(latent_pairs& to) const {
    const float factor = inverse_total(total_);
#pragma unroll
    for (int pair = 0; pair < lane_pairs; ++pair) {
      to[pair] = pack(sums_[2 * pair] * factor, sums_[2 * pair + 1] * factor);
    }
  }

private:
  __device__ __forceinline__ void raise_top(float top) {
    const float decay = fast_exp2(top_ - top);
    top_ = top;
    total_ *= decay;
#pragma unroll
    for (float& sum : sums_) {
      sum *= decay;
    }
  }

  float top_ = lowest_top;
  float total_ = 0;
  float sums_[2 * lane_pairs] = {};
};

/// Gives each quad the latent of its token. The whole warp merges a token that has many parts.
__device__ __forceinline__ void merge_parts(latent_pairs& latent, const paged_attention& attention,
                                            int first_token, int head) {
  const int tokens = min(attention.tokens - first_token, project_tokens);
  const int query = (first_token + quad_in_warp()) * attention.heads + head;
  const part_range parts = quad_in_warp() < tokens ? attention.parts[query] : part_range{};
  const bool many = parts.count > part_merger::parts_in_flight * tokens;
  part_merger alone;
  alone.add(attention, query, many ? part_range{} : parts, 0, 1);
  alone.mean(latent);
  for (auto left = __ballot_sync(all_lanes, many && lane_in_quad() == 0); left != 0;
       left &= left - 1) {
    const int owner = __ffs(static_cast<int>(left)) - 1;
    part_merger together;
    together.add(attention, __shfl_sync(all_lanes, query, owner),
                 {__shfl_sync(all_lanes, parts.first_block, owner),
                  __shfl_sync(all_lanes, parts.count, owner)},
                 quad_in_warp(), project_tokens);
    together.join_quads();
    if (quad_in_warp() == owner / quad_size) {
      together.mean(latent);
    }
  }
}

__global__ void __launch_bounds__(block_threads, resident_blocks)
    project_values(matrix<bf16> out, matrix<const bf16> kv_up,
                   const __grid_constant__ paged_attention attention) {
  constexpr int columns = mla_value_size / blocks_per_head;
  __shared__ __align__(8) float shares[block_warps][project_tokens][columns + 4];
  const int head = blockIdx.x / blocks_per_head;
  const int warp = threadIdx.x / warp_size;
  const int lane = threadIdx.x % warp_size;
  allow_next_kernel();
  latent_pairs weights[columns / 8];
  const int first_row =
      head * mla_expanded_size + mla_key_size + blockIdx.x % blocks_per_head * columns;
#pragma unroll
  for (int eighth = 0; eighth < columns / 8; ++eighth) {
    load_pairs(weights[eighth], kv_up.row(first_row + 8 * eighth + quad_in_warp()));
  }
  await_inputs();

  for (int first = blockIdx.y * project_tokens; first < out.rows;
       first += gridDim.y * project_tokens) {
    latent_pairs latent;
    merge_parts(latent, attention, first, head);
#pragma unroll
    for (int column = 0; column < columns; column += 16) {
      const latent_pairs& low = weights[column / 8];
      const latent_pairs& high = weights[column / 8 + 1];
      float sums[4] = {};
#pragma unroll
      for (int at = 0; at < lane_pairs; at += 2) {
        mma(sums, {low[at], high[at], low[at + 1], high[at + 1]}, latent[at], latent[at + 1]);
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        shares[warp][2 * lane_in_quad() + at % 2][column + quad_in_warp() + at / 2 * 8] = sums[at];
      }
    }
    __syncthreads();
    // Now a warp takes a token, and a lane two of its columns.
    float2 sum{};
#pragma unroll
    for (const auto& share : shares) {
      sum.x += share[warp][2 * lane];
      sum.y += share[warp][2 * lane + 1];
    }
    if (first + warp < out.rows) {
      reinterpret_cast<std::uint32_t*>(out.row(first + warp) + blockIdx.x * columns)[lane] =
          pack(sum.x, sum.y);
    }
    __syncthreads();
  }
}

/// Fills in all that depends only on the window's size.
paged_attention lay_out(const context& on, scratch_layout& scratch, int tokens, int heads) {
  const work_split split =
      on.hopper() ? hopper::split_paged_attention(on) : portable::split_paged_attention(on);
  const int queries = tokens * heads;
  const int part_rows = split.part_row(queries, split.blocks);
  const auto take_matrix = [&](int rows, int columns) {
    return matrix<bf16>{scratch.take<bf16>(std::int64_t{rows} * columns), rows, columns, columns};
  };
  return {.tokens = tokens,
          .heads = heads,
          .split = split,
          .queries = take_matrix(queries, mla_row_size),
          .parts = scratch.take<part_range>(queries),
          .means = take_matrix(part_rows, mla_latent_size),
          .log_sums = scratch.take<float>(part_rows)};
}

/// As many blocks as the device holds at once, if there are tokens enough.
launch_shape blocks_over_heads(const context& on, const paged_attention& attention,
                               int step_tokens) {
  const int across = attention.heads * blocks_per_head;
  const int fitting = std::max(resident_blocks * on.multiprocessors() / across, 1);
  return {dim3(across, std::min(fitting, ceil_div(attention.tokens, step_tokens))), block_threads};
}

}  // namespace

void cuda_backend::reserve_mla(std::int32_t heads) {
  scratch_layout scratch;
  lay_out(context_, scratch, std::min(context_.limits().tokens, window_tokens), heads);
  context_.reserve_scratch(scratch.bytes());
}

void cuda_backend::mla_absorbed(const mla_absorbed_op& op) {
  const auto sequence_of = [&](int token) {
    const auto later = std::partition_point(
        op.sequences.host.begin(), op.sequences.host.end(),
        [&](const paged_sequence& sequence) { return sequence.first_token <= token; });
    TROUPE_ENSURE(later != op.sequences.host.begin());
    return static_cast<int>(later - op.sequences.host.begin()) - 1;
  };
  for (int first = 0; first < op.queries.rows; first += window_tokens) {
    const int tokens = std::min(op.queries.rows - first, window_tokens);
    auto scratch = context_.scratch();
    auto attention = lay_out(context_, scratch, tokens, op.queries.columns / mla_query_size);
    attention.cache = op.cache;
    attention.pages = op.pages;
    attention.sequences = op.sequences.device + sequence_of(first);
    attention.sequence_count = sequence_of(first + tokens - 1) - sequence_of(first) + 1;
    attention.first_token = first;

    launch(context_, absorb_queries, blocks_over_heads(context_, attention, absorb_tokens),
           attention.queries, op.queries.row_range(first, tokens), op.kv_up);
    if (context_.hopper()) {
      hopper::attend(context_, attention);
    } else {
      portable::attend(context_, attention);
    }
    launch(context_, project_values, blocks_over_heads(context_, attention, project_tokens),
           op.out.row_range(first, tokens), op.kv_up, attention);
  }
}

}  // namespace troupe::kernels::cuda
