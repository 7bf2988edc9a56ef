// A product's inputs, rounded to FP8.
#pragma once

#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

/// What shares one scale: a token's whole row, or each 128 of its columns.
enum class input_scaling : std::uint8_t { by_token, by_group };

/// Padded and ordered as FP8 weights are (packed_weights.hpp).
struct fp8_rows {
  matrix<std::byte> values;
  matrix<float> scales;  ///< [1 or groups, tokens]

  static fp8_rows take(scratch_layout& scratch, std::int32_t tokens, std::int32_t columns,
                       input_scaling scaling) {
    const auto padded = round_up(columns, weight_tile_columns);
    const auto groups = scaling == input_scaling::by_token ? 1 : padded / weight_tile_columns;
    const std::int64_t stride = round_up(tokens, 4);  // As cuBLASLt wants it.
    return {{scratch.take<std::byte>(std::int64_t{tokens} * padded), tokens, padded, padded},
            {scratch.take<float>(groups * stride), groups, tokens, stride}};
  }
};

}  // namespace troupe::kernels::cuda
