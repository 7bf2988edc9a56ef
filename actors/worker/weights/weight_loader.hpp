#pragma once

#include "troupe/config/families/tensor_table.hpp"
#include "troupe/kernels/backend.hpp"

namespace troupe::worker {

struct weight_source {
  std::string folder;
  load_format format = load_format::safetensors;
  bool show_progress = false;
  troupe::quantization quantization = quantization::none;
};

/// The stacks of a table, in one allocation on a device.
class loaded_weights {
public:
  /// Names, shapes, types and the room on the device are all checked before a byte is copied.
  loaded_weights(const tensor_table& table, kernels::backend& device, const weight_source& source);

  std::int64_t bytes() const { return bytes_; }

  /// The rows of a matrix: one piece for each run of parts that have the same layout.
  const std::vector<kernels::weight_matrix>& pieces(stack_id id) const { return at(id).pieces; }

  // Without a stack, these give an empty view.
  kernels::matrix<const kernels::bf16> bf16(std::optional<stack_id> id) const {
    return id ? pieces(*id).front().as_bf16() : kernels::matrix<const kernels::bf16>{};
  }
  const float* floats(std::optional<stack_id> id) const { return id ? at(*id).floats : nullptr; }

private:
  struct stack {
    const float* floats = nullptr;
    std::vector<kernels::weight_matrix> pieces;
  };

  const stack& at(stack_id id) const { return stacks_[static_cast<std::size_t>(id)]; }

  std::int64_t bytes_ = 0;
  kernels::memory memory_{nullptr, nullptr};
  std::vector<stack> stacks_;
};

}  // namespace troupe::worker
