#pragma once

#include <map>
#include <string>

#include "troupe/kernels/backend.hpp"

namespace troupe::worker {

/// A matrix in a workspace, viewed at each step's number of rows.
template <class T>
struct work_matrix {
  const kernels::memory* memory;
  std::int32_t most_rows;
  std::int32_t columns;

  std::int64_t stride() const { return kernels::round_up(columns, kernels::row_alignment); }

  kernels::matrix<T> view(std::int32_t rows) const {
    TROUPE_ENSURE(rows <= most_rows);
    return {reinterpret_cast<T*>(memory->get()), rows, columns, stride()};
  }
};

/// The memory in which blocks keep their intermediate results. Blocks run one after the other, so
/// all matrices of one name share a buffer, which is as large as the largest of them. It has room
/// for a padded product.
class workspace {
public:
  template <class T>
  work_matrix<T> reserve(const std::string& name, std::int32_t rows, std::int32_t columns) {
    auto& shared = buffers_[name];
    const work_matrix<T> matrix{&shared.memory, rows, columns};
    const auto padded = kernels::round_up(rows, kernels::padded_token_step);
    shared.bytes = std::max(shared.bytes, padded * matrix.stride() * std::int64_t{sizeof(T)});
    return matrix;
  }

  /// Once, after all has been reserved. Addresses then stay as they are, as graphs require.
  void allocate(kernels::backend& device) {
    for (auto& [name, shared] : buffers_) {
      shared.memory = device.allocate(shared.bytes);
    }
  }

private:
  struct buffer {
    std::int64_t bytes = 0;
    kernels::memory memory{nullptr, nullptr};
  };

  std::map<std::string, buffer> buffers_;
};

}  // namespace troupe::worker
