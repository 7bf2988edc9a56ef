// The matrix product that every CPU operation builds on. It runs on the calling thread.
#pragma once

#include "troupe/kernels/tensor.hpp"

namespace troupe::kernels::cpu {

/// The weights are read once for this many rows. Who splits a product does best with pieces of up
/// to that many rows and a multiple of this many columns.
inline constexpr std::int32_t matmul_block_rows = 192;
inline constexpr std::int32_t matmul_block_columns = 64;

enum class instruction_set : std::uint8_t { baseline, avx2, avx512, avx512_bf16, amx };

/// The fastest that this processor has and the system allows. It has those before it too.
instruction_set best_instruction_set();

/// The narrowest piece of a product with that many rows that wastes little. It divides
/// `matmul_block_columns`.
std::int32_t matmul_column_unit(std::int32_t rows);

/// `out = in * weight^T`, summed in float. `in.columns` is a multiple of `row_alignment`.
/// From `avx512_bf16` on, subnormal numbers may count as zero.
void matmul(matrix<float> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions = best_instruction_set());
void matmul(matrix<bf16> out, matrix<const bf16> in, matrix<const bf16> weight,
            instruction_set instructions = best_instruction_set());

/// `out += left * right`, for a `right` that fits the cache. Its columns are a multiple of 64.
void add_product(matrix<float> out, matrix<const float> left, matrix<const bf16> right,
                 instruction_set instructions = best_instruction_set());

}  // namespace troupe::kernels::cpu
