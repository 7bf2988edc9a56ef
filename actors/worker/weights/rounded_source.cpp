// Matrices that are quantised while they load: for --quantization, and for dummy weights.
#include "troupe/actors/worker/weights/tensor_source.hpp"

namespace troupe::worker {
namespace {

using namespace kernels;

class rounded_source final : public tensor_source {
public:
  rounded_source(std::unique_ptr<tensor_source> wide, const weight_layout& layout)
      : wide_(std::move(wide)), layout_(layout) {}

  weight_layout layout() const override { return layout_; }

  void write(staging& stage, const tensor_window& window, const weight_matrix& to,
             std::int32_t first_row) const override {
    const auto bytes = weight_matrix::bytes({}, window.rows, window.columns);
    const weight_matrix wide({}, window.rows, window.columns,
                             stage.room(staging::converted, bytes));
    wide_->write(stage, window, wide, 0);
    stage.queue.then([=, &device = stage.device] {
      device.quantize({to, first_row, wide.as_bf16()});
      device.synchronize();
    });
  }

private:
  std::unique_ptr<tensor_source> wide_;
  weight_layout layout_;
};

}  // namespace

std::unique_ptr<tensor_source> round_to(const weight_layout& layout,
                                        std::unique_ptr<tensor_source> wide) {
  return std::make_unique<rounded_source>(std::move(wide), layout);
}

}  // namespace troupe::worker
