#include <algorithm>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"

namespace troupe::kernels::cpu {
namespace {

template <class Read>
void rms_norm(std::span<bf16> out, const float* weight, float epsilon, const Read& read) {
  float squares = 0;
  for (std::size_t at = 0; at < out.size(); ++at) {
    squares += read(at) * read(at);
  }
  const float scale = 1 / std::sqrt(squares / static_cast<float>(out.size()) + epsilon);
  for (std::size_t at = 0; at < out.size(); ++at) {
    out[at] = to_bf16(read(at) * scale * weight[at]);
  }
}

}  // namespace

void cpu_backend::rewind(const rewind_op& op) {
  for (std::int32_t index = 0; index < op.sequences.size(); ++index) {
    op.apply(index);
  }
}

void cpu_backend::accept(const accept_op& op) {
  for (std::int32_t index = 0; index < op.chains.size(); ++index) {
    op.apply(index);
  }
}

void cpu_backend::join_inputs(const join_inputs_op& op) {
  threads_.for_each(op.out.rows, [&](std::int32_t token) {
    const std::span embedding(op.embeddings.row(token), op.embeddings.columns);
    const std::span out(op.out.row(token), op.out.columns);
    const bf16* const output = op.output_before(token);
    rms_norm(out.first(embedding.size()), op.embedding_norm, op.epsilon,
             [&](std::size_t at) { return embedding[at]; });
    rms_norm(out.last(embedding.size()), op.output_norm, op.epsilon,
             [&](std::size_t at) { return to_float(output[at]); });
    std::ranges::fill(embedding, 0.0F);
  });
}

void cpu_backend::keep_outputs(const keep_outputs_op& op) {
  for (const last_output& last : op.rows.host) {
    std::copy_n(op.output_at(last), op.outputs.columns, op.last_outputs.row(last.state, 0));
  }
}

}  // namespace troupe::kernels::cpu
