// Moving MLA's rows into and out of the pages.
#include <algorithm>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

TROUPE_VECTORIZED void store_row(bf16* to, const bf16* from, const float* norm, float epsilon) {
  floats squares{};
  for (std::int32_t at = 0; at < mla_latent_size; at += vector_width) {
    squares += load(from + at) * load(from + at);
  }
  const float scale = 1 / std::sqrt(sum(squares) / mla_latent_size + epsilon);
  for (std::int32_t at = 0; at < mla_latent_size; at += vector_width) {
    store(to + at, load(from + at) * scale * load(norm + at));
  }
  std::copy_n(from + mla_latent_size, mla_shared_key_size, to + mla_latent_size);
}

}  // namespace

void cpu_backend::mla_store(const mla_store_op& op) {
  for (std::int32_t token = 0; token < op.rows.rows; ++token) {
    const row_slot slot = op.slots[token];
    store_row(op.cache.row(slot.page, slot.row), op.rows.row(token), op.norm, op.norm_epsilon);
  }
}

void cpu_backend::gather_rows(const gather_rows_op& op) {
  threads_.for_each(op.blocks.size(), [&](std::int32_t index) {
    const context_block& block = op.blocks.host[index];
    for (std::int32_t row = 0; row < block.rows; ++row) {
      const std::int32_t position = block.position + row;
      const physical_page page = op.pages[block.first_page + position / page_tokens];
      std::copy_n(op.cache.row(page, position % page_tokens), op.cache.columns,
                  op.out.row(block.first_row + row));
    }
  });
}

}  // namespace troupe::kernels::cpu
