// One layer's part of every entry in the pool. Only physical ids index these views.
#pragma once

#include <cstddef>
#include <cstdint>

#include "troupe/kernels/tensor.hpp"
#include "troupe/protocol/inner/ids.hpp"

namespace troupe::kernels {

/// A page holds, layer after layer, [page_tokens, columns] rows.
struct paged_rows {
  std::byte* base = nullptr;  ///< This layer's rows in page 0.
  std::int64_t page_bytes = 0;
  std::int32_t columns = 0;
  std::int32_t page_count = 0;  ///< As many as fit the pool.

  TROUPE_HOST_DEVICE bf16* row(physical_page page, std::int32_t index) const {
    return reinterpret_cast<bf16*>(base + page.index() * page_bytes) +
           std::int64_t{index} * columns;
  }
};

struct row_slot {
  physical_page page;
  std::int32_t row;
};

/// New tokens that attend causally over their sequence's pages, which already hold their own rows.
struct paged_sequence {
  std::int32_t first_token;
  std::int32_t tokens;
  std::int32_t context;     ///< Rows in the pages, the new tokens' included.
  std::int32_t first_page;  ///< An index into `pages`.
};

/// A state holds, layer after layer, float matrices and then the bf16 convolution history.
struct state_slots {
  std::byte* base = nullptr;  ///< This layer's part of state 0.
  std::int64_t state_bytes = 0;
  std::int64_t history_offset = 0;  ///< In bytes, within the layer's part.

  TROUPE_HOST_DEVICE float* matrices(physical_state state) const {
    return reinterpret_cast<float*>(base + state.index() * state_bytes);
  }
  TROUPE_HOST_DEVICE bf16* history(physical_state state) const {
    return reinterpret_cast<bf16*>(base + state.index() * state_bytes + history_offset);
  }
};

}  // namespace troupe::kernels
