// The stages of the mixture of experts, and the scratch memory through which they talk.
//
// A batch is routed, its picks are sorted by expert, each expert multiplies its rows, and each
// token's rows are combined. Sorting moves only indices: the first product gathers its input.
#pragma once

#include <algorithm>

#include "troupe/kernels/cuda/context.hpp"
#include "troupe/kernels/cuda/linear/blas.hpp"

namespace troupe::kernels::cuda {

struct moe_pick {
  std::int32_t expert;
  std::int32_t rank;  ///< Among the expert's tokens. It varies from run to run; results do not.
  float weight;
};

/// Consecutive ranks of one expert.
struct alignas(16) moe_tile {
  std::int32_t expert;
  std::int32_t first_rank;
  std::int32_t first_row;  ///< Among the rows sorted by expert.
  std::int32_t rows;
};

/// `experts` and `active` count the shared experts too.
struct moe_scratch {
  float* logits;             ///< [tokens, router's rows]
  moe_pick* picks;           ///< [tokens, active]
  float* shared_weights;     ///< [tokens]
  std::int32_t* tokens;      ///< [experts, tokens]: the token of each rank
  std::int32_t* first_rows;  ///< [experts]
  moe_tile* tiles;
  std::int32_t* tile_count;
  std::int32_t* next_ticket;     ///< Starts at zero.
  std::int32_t* finished_parts;  ///< [tiles]. Starts at zero.
  bf16* activations;             ///< [tokens * active, inner]
  bf16* outputs;                 ///< [tokens * active, hidden]
  fp8_rows rounded_inputs;       ///< Only FP8 experts use these two.
  fp8_rows rounded_activations;
};

constexpr std::int32_t all_experts(const moe_shape& shape) {
  return shape.routed + shape.shared;
}

constexpr std::int32_t active_experts(const moe_shape& shape) {
  return shape.top_k + shape.shared;
}

/// The most tiles of up to `height` rows that a batch can need.
constexpr std::int32_t most_moe_tiles(const moe_shape& shape, std::int32_t tokens,
                                      std::int32_t height) {
  const auto rows = tokens * shape.top_k;
  const auto experts = std::min(rows, shape.routed);
  return experts + (rows - experts) / height + shape.shared * ceil_div(tokens, height);
}

/// Fills `scratch` up to the activations, with tiles of up to `height` rows: 2, 4 or a multiple
/// of 8.
void route_tokens(const context& on, blas& library, const moe_op& op, const moe_scratch& scratch,
                  std::int32_t height);

/// For weights of any format, in tiles of up to `height` rows: 2 or 4.
void stream_experts(const context& on, const moe_op& op, const moe_scratch& scratch,
                    std::int32_t height);

inline constexpr std::int32_t moe_tile_height = 128;
void run_experts(const context& on, const moe_op& op, const moe_scratch& scratch);

namespace hopper {
inline constexpr std::int32_t moe_tile_height = 160;
void run_experts(const context& on, const moe_op& op, const moe_scratch& scratch);
}  // namespace hopper

void combine_experts(const context& on, const moe_op& op, const moe_scratch& scratch);

/// One token skips all those stages.
bool is_lone_token(const moe_op& op);
void run_lone_token(const context& on, const moe_op& op, const moe_scratch& scratch);

}  // namespace troupe::kernels::cuda
