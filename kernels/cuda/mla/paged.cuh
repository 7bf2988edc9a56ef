// The middle of `mla_absorbed`: attention over paged rows, shared out among blocks on the device.
//
// A query is one head of one token. A strip is as many queries of one sequence as a block holds.
// The pages of all strips are laid end to end and every block takes an equal run of them, however
// unequal the sequences. Each piece of a strip leaves a part: a mean and a log-sum for each query.
#pragma once

#include "troupe/kernels/cuda/context.hpp"
#include "troupe/kernels/cuda/mla/softmax.cuh"

namespace troupe::kernels::cuda {

/// The blocks that have left a part for a query.
struct alignas(8) part_range {
  int first_block;
  int count;
};

struct work_split {
  int blocks;
  int strip_queries;

  /// Where a part is kept. A later strip never starts in an earlier block, so no two parts meet.
  constexpr int part_row(int query, int block) const { return query + block * strip_queries; }
};

/// A window of the operation's tokens, and its scratch memory.
struct paged_attention {
  paged_rows cache;
  const physical_page* pages;
  const paged_sequence* sequences;  ///< Those that have tokens in the window.
  int sequence_count;
  int first_token;
  int tokens;
  int heads;
  work_split split;
  matrix<bf16> queries;  ///< [tokens * heads, 576]
  part_range* parts;     ///< [tokens * heads]
  matrix<bf16> means;    ///< [part rows, 512]
  float* log_sums;       ///< [part rows]
};

/// The pages of one strip that fall to one block.
struct piece {
  int first_query;
  int queries;
  int context;       ///< The rows that may be read.
  int visible_base;  ///< A query sees this many rows plus its token's number in the window.
  int page_table;    ///< Where the sequence's page 0 is in `pages`.
  int first_page;
  int pages;
  int rotation;
  part_range parts;

  /// The sequence's page to take at `step`. The order is rotated so that the blocks that share a
  /// page, for different strips, ask for it at about the same time, and find it in the L2 cache.
  __device__ int page(int step) const {
    return first_page + step + rotation - (step + rotation < pages ? 0 : pages);
  }

  /// `query` counts from the strip's start, here and below.
  __device__ int rows_seen_by(const paged_attention& attention, int query) const {
    return visible_base + (first_query + query) / attention.heads;
  }

  __device__ int part_row(const paged_attention& attention, int query) const {
    return attention.split.part_row(first_query + query, blockIdx.x);
  }

  __device__ void store_log_sum(const paged_attention& attention, int query, float top,
                                float total) const {
    attention.log_sums[part_row(attention, query)] = top + __log2f(total);
    if (first_page == 0) {
      attention.parts[first_query + query] = parts;
    }
  }
};

/// Walks this block's pieces. Each warp has its own, and all its lanes make every call.
template <int StripQueries>
class piece_cursor {
public:
  __device__ explicit piece_cursor(const paged_attention& attention) : attention_(attention) {
    const int lane = threadIdx.x % warp_size;
    const int share = ceil_div(attention.sequence_count, int{warp_size});
    const int end = min((lane + 1) * share, attention.sequence_count);
    int own = 0;
#pragma unroll 4
    for (int sequence = lane * share; sequence < end; ++sequence) {
      own += clip(sequence).cost();
    }
    int through = own;
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
      const int before = __shfl_up_sync(all_lanes, through, distance);
      through += lane >= distance ? before : 0;
    }
    const int total = __shfl_sync(all_lanes, through, warp_size - 1);
    run_ = ceil_div(total, attention.split.blocks);
    position_ = blockIdx.x * run_;
    end_ = min(position_ + run_, total);
    const int passed = __popc(__ballot_sync(all_lanes, through <= position_));
    sequence_ = passed * share;
    sequence_start_ = __shfl_sync(all_lanes, through - own, passed);
  }

  __device__ bool next(piece& found) {
    while (position_ < end_) {
      const clipped_sequence sequence = clip(sequence_);
      if (position_ >= sequence_start_ + sequence.cost()) {
        sequence_start_ += sequence.cost();
        ++sequence_;
        continue;
      }
      const int strip = (position_ - sequence_start_) / sequence.strip_cost();
      const int strip_start = sequence_start_ + strip * sequence.strip_cost();
      const int strip_end = strip_start + pages_for(sequence.context);
      const int first_page = position_ - strip_start;
      const int pages = min(strip_end, end_) - position_;
      position_ = strip_start + sequence.strip_cost();
      if (pages > 0) {
        const int rotation = round_up(first_page, run_) - first_page;
        found = {.first_query = sequence.first_query + strip * StripQueries,
                 .queries = min(sequence.queries - strip * StripQueries, StripQueries),
                 .context = sequence.context,
                 .visible_base = sequence.visible_base,
                 .page_table = sequence.page_table,
                 .first_page = first_page,
                 .pages = pages,
                 .rotation = rotation < pages ? rotation : 0,
                 .parts = {strip_start / run_, (strip_end - 1) / run_ - strip_start / run_ + 1}};
        return true;
      }
    }
    return false;
  }

private:
  /// A sequence as if it ended with the window.
  struct clipped_sequence {
    int first_query;
    int queries;
    int context;
    int visible_base;
    int page_table;

    /// In pages. Loading a strip's queries and storing its part counts as one, after the others.
    __device__ int strip_cost() const { return pages_for(context) + 1; }
    __device__ int cost() const { return ceil_div(queries, StripQueries) * strip_cost(); }
  };

  __device__ clipped_sequence clip(int index) const {
    const paged_sequence sequence = attention_.sequences[index];
    const int start = sequence.first_token - attention_.first_token;
    const int first = max(start, 0);
    const int end = min(start + sequence.tokens, attention_.tokens);
    const int visible_base = sequence.context - sequence.tokens - start + 1;
    return {first * attention_.heads, (end - first) * attention_.heads, visible_base + end - 1,
            visible_base, sequence.first_page};
  }

  const paged_attention& attention_;
  int run_;  ///< Each block's share of the cost.
  int position_;
  int end_;
  int sequence_;
  int sequence_start_;
};

namespace portable {
work_split split_paged_attention(const context& on);
void attend(const context& on, const paged_attention& attention);
}  // namespace portable

namespace hopper {
work_split split_paged_attention(const context& on);
/// Reads the tables and the pages before `await_inputs()`. The kernel before it must therefore
/// write neither, and call `allow_next_kernel()` only after its own `await_inputs()`.
void attend(const context& on, const paged_attention& attention);
}  // namespace hopper

}  // namespace troupe::kernels::cuda
