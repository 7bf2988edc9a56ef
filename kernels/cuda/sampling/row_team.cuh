// Several thread blocks that work on one row of logits and reduce values among themselves.
#pragma once

#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {

inline constexpr int team_block_threads = 256;

/// What one block hands to the others in a reduction.
struct alignas(16) team_message {
  uint4 words[2];
};

/// The blocks along x are a team, and y counts teams. Members wait for each other, so a whole team
/// must fit on the GPU at once; blocks start in order, so the oldest team is always complete.
class row_team {
public:
  static constexpr int messages_per_block = 2;

  /// `messages` is [teams, messages_per_block, blocks]; `counters` is [teams], and zero.
  __device__ row_team(team_message* messages, std::int32_t* counters)
      : messages_(messages + blockIdx.y * messages_per_block * gridDim.x),
        arrivals_(counters + blockIdx.y) {}

  row_team(const row_team&) = delete;
  row_team& operator=(const row_team&) = delete;

  /// The last block to leave resets the counter.
  __device__ ~row_team() {
    if (threadIdx.x == 0 && atomicAdd(arrivals_, 1) + 1 == (rounds_ + 1) * gridDim.x) {
      *arrivals_ = 0;
    }
  }

  __device__ static bool is_leader() { return blockIdx.x == 0 && threadIdx.x == 0; }

  /// Gives every thread of the team the same result, combined in a fixed order. `T{}` is neutral.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) {
    constexpr int warps = team_block_threads / warp_size;
    __shared__ team_message of_warp[warps];
    __shared__ team_message of_team;
    value = reduce_in_warp<warp_size>(value, combine);
    if (threadIdx.x % warp_size == 0) {
      of_warp[threadIdx.x / warp_size] = encode(value);
    }
    __syncthreads();
    if (threadIdx.x < warp_size) {
      value = reduce_in_warp<warps>(decode<T>(of_warp[threadIdx.x % warps]), combine);
      const team_message* const of_block = exchange(encode(value));
      value = T{};
      for (unsigned block = threadIdx.x; block < gridDim.x; block += warp_size) {
        const uint4* const words = of_block[block].words;
        value = combine(value, decode<T>({{__ldcg(words), __ldcg(words + 1)}}));
      }
      value = reduce_in_warp<warp_size>(value, combine);
      if (threadIdx.x == 0) {
        of_team = encode(value);
      }
    }
    ++rounds_;
    __syncthreads();
    return decode<T>(of_team);
  }

private:
  template <class T>
  __device__ static team_message encode(const T& value) {
    static_assert(sizeof(T) <= sizeof(team_message));
    team_message message{};
    memcpy(&message, &value, sizeof value);
    return message;
  }

  template <class T>
  __device__ static T decode(const team_message& message) {
    T value;
    memcpy(&value, &message, sizeof value);
    return value;
  }

  template <int Width, class T, class Combine>
  __device__ static T reduce_in_warp(T value, Combine combine) {
#pragma unroll
    for (int distance = Width / 2; distance > 0; distance /= 2) {
      std::uint32_t words[sizeof(T) / sizeof(std::uint32_t)];
      memcpy(words, &value, sizeof value);
#pragma unroll
      for (auto& word : words) {
        word = __shfl_xor_sync(all_lanes, word, distance);
      }
      T other;
      memcpy(&other, words, sizeof other);
      value = combine(value, other);
    }
    return value;
  }

  /// Called by the first warp. Posts this block's message, and returns every block's. Two sets
  /// alternate, because a block may post its next message while another still reads these.
  __device__ const team_message* exchange(const team_message& own) const {
    team_message* const posted = messages_ + rounds_ % messages_per_block * gridDim.x;
    if (threadIdx.x == 0) {
      posted[blockIdx.x] = own;
      asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(arrivals_) : "memory");
      unsigned arrived = 0;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(arrived)
                     : "l"(arrivals_)
                     : "memory");
      } while (arrived < (rounds_ + 1) * gridDim.x);
    }
    __syncwarp();
    return posted;
  }

  team_message* messages_;
  std::int32_t* arrivals_;
  unsigned rounds_ = 0;
};

}  // namespace troupe::kernels::cuda
