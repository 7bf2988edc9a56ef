// Tensors of floating-point numbers without scales. Matrices become bf16.
#include "troupe/actors/worker/weights/tensor_source.hpp"

namespace troupe::worker {
namespace {

float from_f16(std::uint16_t bits) {
  const auto sign = (std::uint32_t{bits} & 0x8000U) << 16U;
  const auto magnitude = (std::uint32_t{bits} & 0x7fffU) << 13U;
  const bool is_finite = (bits & 0x7c00U) != 0x7c00U;
  // The exponents' biases differ by 112. Multiplying also normalises the smallest numbers.
  return is_finite ? std::bit_cast<float>(sign | magnitude) * 0x1p112F
                   : std::bit_cast<float>(sign | magnitude | 0x7f800000U);
}

class plain_source final : public wide_source {
public:
  plain_source(const tensor_part& part, stored_tensors& stored)
      : tensor_(
            stored.take(part.name, {"BF16", "F16", "F32"}, {part.rows.whole, part.columns.whole})),
        width_(part.columns.whole),
        offset_(part.offset) {}

  std::vector<float> values(const tensor_window& window) const override {
    return map_window(window, [&](auto row, auto column) { return at(row, column) + offset_; });
  }

  void write(staging& stage, const tensor_window& window, const kernels::weight_matrix& to,
             std::int32_t first_row) const override {
    auto* out = writable(to).row(first_row);
    if (is_bf16_ && window.columns == width_) {
      stage.queue.upload(out, stored_rows(window.first_row, window.rows));
      return;
    }
    const auto read = [this, window](std::byte* into, std::int64_t first, std::int64_t count) {
      auto* next = reinterpret_cast<kernels::bf16*>(into);
      first += window.first_row;
      for (auto row = first; row < first + count; ++row) {
        for (std::int64_t column = 0; column < window.columns; ++column) {
          *next++ = kernels::to_bf16(at(row, window.first_column + column));
        }
      }
      model_files::release(stored_rows(first, count));
    };
    stage.queue.upload(out, window.rows, window.columns * std::int64_t{sizeof(kernels::bf16)},
                       read);
  }

private:
  std::string_view stored_rows(std::int64_t first, std::int64_t count) const {
    const auto row_bytes = width_ * (is_bf16_ || is_f16_ ? 2 : 4);
    return tensor_.bytes.substr(first * row_bytes, count * row_bytes);
  }

  float at(std::int64_t row, std::int64_t column) const {
    const auto index = row * width_ + column;
    if (is_f16_) {
      return from_f16(tensor_.at<std::uint16_t>(index));
    }
    return is_bf16_ ? kernels::to_float(tensor_.at<kernels::bf16>(index))
                    : tensor_.at<float>(index);
  }

  const stored_tensor& tensor_;
  bool is_bf16_ = tensor_.dtype == "BF16";
  bool is_f16_ = tensor_.dtype == "F16";
  std::int64_t width_;
  float offset_;
};

}  // namespace

std::unique_ptr<wide_source> open_plain(const tensor_part& part, stored_tensors& stored) {
  return std::make_unique<plain_source>(part, stored);
}

}  // namespace troupe::worker
