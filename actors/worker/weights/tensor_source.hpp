// Where a tensor's values come from. Each format of the files implements this, as do dummy weights.
#pragma once

#include <memory>

#include "troupe/actors/worker/weights/stored_tensors.hpp"
#include "troupe/kernels/backend.hpp"

namespace troupe::worker {

/// Consecutive rows and columns of a tensor.
struct tensor_window {
  std::int32_t first_row;
  std::int32_t rows;
  std::int32_t first_column;
  std::int32_t columns;
};

class tensor_source {
public:
  virtual ~tensor_source() = default;

  /// The format that it has on the device, in a stack that takes any.
  virtual kernels::weight_format format() const { return kernels::weight_format::bf16; }

  /// The window's values, row after row.
  virtual std::vector<float> values(const tensor_window& window) const = 0;

  /// Fills `to`, which has the window's size, and either `format()` or bf16.
  virtual void write(kernels::backend& device, const tensor_window& window,
                     const kernels::weight_matrix& to) const = 0;
};

/// A tensor of BF16 or F32.
std::unique_ptr<tensor_source> open_plain(const tensor_part& part, stored_tensors& stored);

/// Random values that depend on the name alone, so every device and every rank agrees on them.
std::unique_ptr<tensor_source> open_dummy(const tensor_part& part);

/// `value(row, column)` for each element of the window, row after row.
template <class Value>
auto map_window(const tensor_window& window, const Value& value) {
  std::vector<decltype(value(0, 0))> values(std::int64_t{window.rows} * window.columns);
  auto next = values.begin();
  for (std::int64_t row = window.first_row; row < window.first_row + window.rows; ++row) {
    for (std::int64_t column = 0; column < window.columns; ++column) {
      *next++ = value(row, window.first_column + column);
    }
  }
  return values;
}

/// The loader alone writes to weights.
template <class T>
void upload(kernels::backend& device, const void* to, const std::vector<T>& values) {
  device.upload(const_cast<void*>(to), values.data(), std::ssize(values) * std::int64_t{sizeof(T)});
}

}  // namespace troupe::worker
