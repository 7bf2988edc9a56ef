#include "troupe/actors/worker/weights/weight_loader.hpp"

#include <chrono>

#include <fmt/core.h>

#include "troupe/actors/worker/weights/module_patterns.hpp"
#include "troupe/actors/worker/weights/packed_source.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/config/support/progress_bar.hpp"

namespace troupe::worker {
namespace {

using kernels::weight_layout;
using kernels::weight_matrix;

/// Chooses each tensor's source.
class source_finder {
public:
  source_finder(const tensor_table& table, const weight_source& from)
      : is_quantized_(!table.quantization.schemes.empty()),
        patterns_(table.quantization),
        rounds_(from.quantization == quantization::fp8) {
    if (from.format == load_format::safetensors) {
      stored_.emplace(from.folder, table);
    }
  }

  std::unique_ptr<tensor_source> open(const tensor_part& part, stack_kind kind) {
    if (stored_ && kind != stack_kind::floats) {
      if (auto packed = open_packed(part, *stored_, patterns_.ranked_schemes(part.module()))) {
        return packed;
      }
    }
    auto wide = stored_ ? open_plain(part, *stored_) : open_dummy(part);
    if (const auto* scheme = kind == stack_kind::any_format ? scheme_to_round_to(part) : nullptr) {
      return round_to(layout_of(part, *scheme), std::move(wide));
    }
    return wide;
  }

  void check_rest() const {
    if (stored_) {
      stored_->check_rest();
    }
  }

private:
  const weight_scheme* scheme_to_round_to(const tensor_part& part) {
    static const weight_scheme by_rows{
        .storage = storage::fp8, .block_rows = 1, .fp8_inputs = true};
    if (!is_quantized_) {
      return rounds_ ? &by_rows : nullptr;
    }
    return stored_ ? nullptr : patterns_.scheme_of(part.module());
  }

  bool is_quantized_;
  module_patterns patterns_;
  bool rounds_;
  std::optional<stored_tensors> stored_;
};

/// Some consecutive rows of a piece, and where they come from.
struct row_copy {
  std::shared_ptr<const tensor_source> source;
  tensor_window window;
};

/// Neighbouring parts of one stack that have one layout, and so lie together on the device.
struct piece {
  std::size_t stack;
  std::optional<weight_layout> layout;  ///< None for floats.
  std::int32_t columns;
  std::int32_t rows = 0;
  std::vector<row_copy> copies;

  std::int64_t bytes() const {
    return kernels::round_up(layout ? weight_matrix::bytes(*layout, rows, columns)
                                    : std::int64_t{sizeof(float)} * rows * columns,
                             256);
  }

  void append(const tensor_part& part, const std::shared_ptr<const tensor_source>& source) {
    TROUPE_ENSURE(part.columns.count() == columns);
    const auto& axis = part.rows;
    const auto run = axis.stride == axis.run ? axis.count() : axis.run;
    for (std::int32_t index = 0; index < axis.count() / run; ++index) {
      copies.push_back(
          {source, {axis.first + index * axis.stride, run, part.columns.first, columns}});
    }
    rows += axis.count();
  }
};

std::vector<piece> plan_pieces(const tensor_table& table, source_finder& finder) {
  std::vector<piece> pieces;
  for (std::size_t index = 0; index < table.stacks.size(); ++index) {
    const auto& stack = table.stacks[index];
    for (const auto& part : stack.parts) {
      const std::shared_ptr source = finder.open(part, stack.kind);
      std::optional<weight_layout> layout;
      if (stack.kind != stack_kind::floats) {
        layout = stack.kind == stack_kind::bf16 ? weight_layout{} : source->layout();
      }
      const bool is_first = pieces.empty() || pieces.back().stack != index;
      if (is_first || pieces.back().layout != layout) {
        // A piece's product writes to a range of columns, which must start aligned.
        if (!is_first && pieces.back().rows % kernels::row_alignment != 0) {
          throw failure(errc::invalid_model,
                        part.name + " must have the format of the small matrix beside it");
        }
        pieces.push_back({index, layout, stack.columns()});
      }
      pieces.back().append(part, source);
    }
  }
  finder.check_rest();
  return pieces;
}

void check_room(std::int64_t bytes, kernels::backend& device) {
  if (const auto free = device.measure_memory().free_bytes; bytes > free) {
    throw failure(
        errc::out_of_memory,
        fmt::format("the model's weights take {}, but the device ({}) has {} free",
                    format_byte_size(bytes), device.device_name(), format_byte_size(free)));
  }
}

}  // namespace

loaded_weights::loaded_weights(const tensor_table& table, kernels::backend& device,
                               const weight_source& source)
    : stacks_(table.stacks.size()) {
  const auto began = std::chrono::steady_clock::now();
  source_finder finder(table, source);
  const auto pieces = plan_pieces(table, finder);
  for (const auto& each : pieces) {
    bytes_ += each.bytes();
  }
  check_room(bytes_, device);
  memory_ = device.allocate(bytes_);

  progress_bar progress("loading weights", bytes_, source.show_progress);
  staging stage(device);
  auto* address = memory_.get();
  for (const auto& each : pieces) {
    auto& loaded = stacks_[each.stack];
    if (each.layout) {
      loaded.pieces.emplace_back(*each.layout, each.rows, each.columns, address);
    } else {
      loaded.floats = reinterpret_cast<const float*>(address);
    }
    const auto bytes_before = [&](std::int32_t row) { return each.bytes() * row / each.rows; };
    std::int32_t row = 0;
    for (const auto& [from, window] : each.copies) {
      if (each.layout) {
        from->write(stage, window, loaded.pieces.back(), row);
      } else {
        const auto values = dynamic_cast<const wide_source&>(*from).values(window);
        device.upload(reinterpret_cast<float*>(address) + std::int64_t{row} * each.columns,
                      values.data(), std::ssize(values) * std::int64_t{sizeof(float)});
      }
      progress.advance(bytes_before(row + window.rows) - bytes_before(row));
      row += window.rows;
    }
    address += each.bytes();
  }
  stage.queue.finish();
  if (source.show_progress) {
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    log::info("loaded {} of weights in {:.2f} s", format_byte_size(bytes_), taken.count());
  }
}

}  // namespace troupe::worker
