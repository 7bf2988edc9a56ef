#include "troupe/kernels/backend.hpp"

namespace troupe::kernels {

void backend::stacked_linear(const stacked_linear_op& op) {
  std::int32_t first = 0;
  for (const auto& piece : op.weight) {
    linear({op.out.column_range(first, piece.rows), op.in, piece, op.padded});
    first += piece.rows;
  }
}

void backend::mlp(const mlp_op& op) {
  stacked_linear({op.projected, op.in, op.gate_up, op.padded});
  activate({op.activations, op.projected, op.activation});
  stacked_linear({op.out, op.activations, op.down, op.padded});
}

}  // namespace troupe::kernels
