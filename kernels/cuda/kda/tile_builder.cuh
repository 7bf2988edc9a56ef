// Turns a tile's q, k, v, decays and beta into its record.
//
// The products q[i] . k[j] * D(j, i) are found by doubling. Take neighbouring spans of 1, 2, 4 and
// then 8 tokens, with j in the earlier and i in the later. D(j, i) splits at their border into a
// factor for j and one for i, so all such pairs are one matrix product. Every factor is a product
// of decays: none exceeds 1, and no sums of logarithms are subtracted.
#pragma once

#include "troupe/kernels/cuda/kda/tiles.cuh"

namespace troupe::kernels::cuda::kda {

/// One warp's. Each lane adds one channel at a time, until all 128 are in.
class tile_builder {
public:
  using channel = float[tile_tokens];

  union workspace {
    uint4 operands[4][warp_size];  ///< Eight tokens of each lane's channel.
    struct {
      float by_key[tile_tokens][tile_tokens];  ///< k[i] . k[j] * D(j, i), for j <= i.
      float by_query[tile_tokens][tile_tokens];
      float query_squares[tile_tokens];
    } products;
  };

  __device__ tile_builder(tile_record& record, workspace& memory)
      : record_(record), memory_(memory) {}

  __device__ void add_values(int position, const channel& v) {
    store(record_.values[position / slice_columns], position % slice_columns, v);
  }

  /// Overwrites its arguments.
  __device__ void add_keys(int position, channel& q, channel& k, channel& decays) {
    add_own_products(q, k);
    channel k_to_end;
#pragma unroll
    for (int token = 0; token < tile_tokens; ++token) {
      k_to_end[token] = k[token];
      q[token] *= decays[token];
      k[token] *= decays[token];
    }
    // q and k are decayed from their span's start, and its first decay is that of the whole span.
#pragma unroll
    for (int level = 0; level < levels; ++level) {
      const int span = 1 << level;
      add_pair_products(pairs_[level], eight(k, span, span), eight(q, span, span),
                        eight(k_to_end, span, 0));
#pragma unroll
      for (int at = 0; at < tile_tokens / 2; ++at) {
        const int token = earlier_token(at, span), start = token / span * span;
        k_to_end[token] *= decays[start + span];
        q[token + span] *= decays[start];
        k[token + span] *= decays[start];
        if (at % span == span - 1) {
          decays[start] *= decays[start + span];
        }
      }
    }
    store(record_.key.queries, position, q);
    store(record_.key.keys, position, k);
    store(record_.key.keys_to_end, position, k_to_end);
    record_.key.decay[fragment_order(position)] = decays[0];
  }

  /// `beta` is that of token `lane % 16`, and zero beyond the tile's end.
  __device__ void finish(const tile& place, float beta) {
    gather_products();
    auto& products = memory_.products;
    const int token = lane() % tile_tokens;
    const float key_square = products.by_key[token][token] + kda_length_epsilon;
    const float query_square = products.query_squares[token] + kda_length_epsilon;
    if (lane() < tile_tokens) {
      record_.key.value_scale[fragment_order(token)] = key_square * rsqrtf(key_square);
      record_.key.output_scale[fragment_order(token)] = kda_query_length * rsqrtf(query_square);
    } else if (lane() == tile_tokens) {
      record_.key.place = place;
    }
    record_.key.scores[lane()] = lower_triangle(products.by_query);
    invert(products.by_key, __fdividef(beta, key_square));
    record_.key.solve[lane()] = lower_triangle(products.by_key);
    __syncwarp();
  }

private:
  static constexpr int levels = 4;
  using square = float[tile_tokens][tile_tokens];

  __device__ static int lane() {
    return threadIdx.x % warp_size;
  }

  /// Counts the eight tokens that lie in the earlier span of a pair.
  __device__ static constexpr int earlier_token(int index, int span) {
    return index / span * 2 * span + index % span;
  }

  __device__ static uint4 eight(const channel& values, int span, int offset) {
    const auto pair = [&](int index) {
      return pack(values[earlier_token(index, span) + offset],
                  values[earlier_token(index + 1, span) + offset]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  template <int Channels>
  __device__ static void store(channel_major<Channels>& to, int position, const channel& values) {
    to[0][position] = eight(values, 8, 0);
    to[1][position] = eight(values, 8, 8);
  }

  /// The A fragments for 16 of the band's channels, with two operands as their upper and lower
  /// rows.
  __device__ void load_rows(std::uint32_t (&rows)[4], int first_operand, int step) const {
    load_tiles_transposed(rows, &memory_.operands[first_operand + lane() / 8 % 2]
                                                 [step * 16 + lane() / 16 * 8 + lane() % 8]);
  }

  /// k . k, q . k and q . q of each token, as the diagonals of products.
  __device__ void add_own_products(const channel& q, const channel& k) {
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      memory_.operands[2 * parity][lane()] = eight(k, 1, parity);
      memory_.operands[2 * parity + 1][lane()] = eight(q, 1, parity);
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      std::uint32_t rows[4];
      load_rows(rows, at % 2 * 2, at / 2);
      mma(with_own_key_[at % 2], rows, rows[0], rows[2]);
      mma(with_own_query_[at % 2], rows, rows[1], rows[3]);
    }
    __syncwarp();
  }

  __device__ void add_pair_products(float (&sums)[4], uint4 later_k, uint4 later_q,
                                    uint4 earlier_k) {
    memory_.operands[0][lane()] = later_k;
    memory_.operands[1][lane()] = later_q;
    memory_.operands[2][lane()] = earlier_k;
    __syncwarp();
    std::uint32_t columns[4];
    load_tiles_transposed(columns, &memory_.operands[2][lane()]);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      std::uint32_t rows[4];
      load_rows(rows, 0, step);
      mma(sums, rows, columns[2 * step], columns[2 * step + 1]);
    }
    __syncwarp();
  }

  /// Keeps, of each level's results, those whose two tokens lie in one pair of spans.
  __device__ void gather_products() {
    auto& products = memory_.products;
    const int row = lane() / 4;
#pragma unroll
    for (int at = 0; at < 2; ++at) {
      const int column = lane() % 4 * 2 + at;
#pragma unroll
      for (int level = 0; level < levels; ++level) {
        const int span = 1 << level;
        const int i = earlier_token(row, span) + span, j = earlier_token(column, span);
        if (row / span == column / span) {
          products.by_key[i][j] = pairs_[level][at];
          products.by_query[i][j] = pairs_[level][at + 2];
        }
      }
#pragma unroll
      for (int parity = 0; parity < 2; ++parity) {
        const int i = 2 * row + parity;
        if (row == column) {
          products.by_key[i][i] = with_own_key_[parity][at];
          products.by_query[i][i] = with_own_key_[parity][at + 2];
          products.query_squares[i] = with_own_query_[parity][at + 2];
        }
      }
    }
    __syncwarp();
  }

  /// With L the part of `matrix` below the diagonal and B the diagonal of the lanes' `weight`,
  /// makes it (I + B L)^-1 B. Substitution is stable when keys repeat; a series of powers is not.
  __device__ static void invert(square& matrix, float weight) {
    float column[tile_tokens];
#pragma unroll
    for (int i = 0; i < tile_tokens; ++i) {
      float rest = i == lane() ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) {
        rest -= matrix[i][j] * column[j];
      }
      column[i] = rest * __shfl_sync(all_lanes, weight, i);
    }
    __syncwarp();
    if (lane() < tile_tokens) {
#pragma unroll
      for (int i = 0; i < tile_tokens; ++i) {
        matrix[i][lane()] = column[i];
      }
    }
    __syncwarp();
  }

  __device__ static uint4 lower_triangle(const square& matrix) {
    const auto pair = [&](int first_row, int first_column) {
      const int i = first_row + lane() / 4, j = first_column + lane() % 4 * 2;
      const float2 values = *reinterpret_cast<const float2*>(&matrix[i][j]);
      return pack(j <= i ? values.x : 0, j < i ? values.y : 0);
    };
    return {pair(0, 0), 0, pair(8, 0), pair(8, 8)};
  }

  tile_record& record_;
  workspace& memory_;
  // MMA results whose upper rows are k's and lower rows q's.
  float pairs_[levels][4] = {};
  float with_own_key_[2][4] = {};  ///< For even and for odd tokens.
  float with_own_query_[2][4] = {};
};

}  // namespace troupe::kernels::cuda::kda
