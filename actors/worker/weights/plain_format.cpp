// Tensors of floating-point numbers without scales. Matrices become bf16.
#include "troupe/actors/worker/weights/tensor_source.hpp"

namespace troupe::worker {
namespace {

class plain_source final : public tensor_source {
public:
  plain_source(const tensor_part& part, stored_tensors& stored)
      : tensor_(stored.take(part.name, {"BF16", "F32"}, {part.rows.whole, part.columns.whole})),
        width_(part.columns.whole),
        offset_(part.offset) {}

  std::vector<float> values(const tensor_window& window) const override {
    return map_window(window, [&](auto row, auto column) { return at(row, column) + offset_; });
  }

  void write(kernels::backend& device, const tensor_window& window,
             const kernels::weight_matrix& to) const override {
    const auto row_bytes = width_ * (is_bf16_ ? 2 : 4);
    const auto rows = tensor_.bytes.substr(window.first_row * row_bytes, window.rows * row_bytes);
    if (is_bf16_ && window.columns == width_) {
      device.upload(const_cast<std::byte*>(to.data), rows.data(), std::ssize(rows));
    } else {
      upload(device, to.data, map_window(window, [&](auto row, auto column) {
               return kernels::to_bf16(at(row, column));
             }));
    }
    model_files::release(rows);
  }

private:
  float at(std::int64_t row, std::int64_t column) const {
    const auto index = row * width_ + column;
    return is_bf16_ ? kernels::to_float(tensor_.at<kernels::bf16>(index))
                    : tensor_.at<float>(index);
  }

  const stored_tensor& tensor_;
  bool is_bf16_ = tensor_.dtype == "BF16";
  std::int64_t width_;
  float offset_;
};

}  // namespace

std::unique_ptr<tensor_source> open_plain(const tensor_part& part, stored_tensors& stored) {
  return std::make_unique<plain_source>(part, stored);
}

}  // namespace troupe::worker
