// Products with weights of any format. They run on the calling thread.
#pragma once

#include "troupe/kernels/weight_matrix.hpp"

namespace troupe::kernels::cpu {

/// `out = in * weight^T`, for the `out.columns` rows of `weight` from `first_row` on.
void matmul_rows(matrix<float> out, matrix<const bf16> in, const weight_matrix& weight,
                 std::int32_t first_row);
void matmul_rows(matrix<bf16> out, matrix<const bf16> in, const weight_matrix& weight,
                 std::int32_t first_row);

}  // namespace troupe::kernels::cpu
