#include "troupe/actors/worker/weights/weight_loader.hpp"

#include <fmt/core.h>

#include "troupe/actors/worker/weights/tensor_source.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/progress_bar.hpp"

namespace troupe::worker {
namespace {

using kernels::weight_format;

/// Some consecutive rows of a piece, and where they come from.
struct row_copy {
  std::shared_ptr<const tensor_source> source;
  tensor_window window;
};

/// Neighbouring parts of one stack that have one format, and so lie together on the device.
struct piece {
  std::size_t stack;
  std::optional<weight_format> format;  ///< None for floats.
  std::int32_t columns;
  std::int32_t rows = 0;
  std::vector<row_copy> copies;

  std::int64_t row_bytes() const { return std::int64_t{columns} * (format ? 2 : 4); }
  std::int64_t bytes() const { return kernels::round_up(rows * row_bytes(), 256); }

  kernels::weight_matrix placed_at(const std::byte* address) const {
    return kernels::matrix<const kernels::bf16>{reinterpret_cast<const kernels::bf16*>(address),
                                                rows, columns, columns};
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

std::vector<piece> plan_pieces(const tensor_table& table, std::optional<stored_tensors>& stored) {
  std::vector<piece> pieces;
  for (std::size_t index = 0; index < table.stacks.size(); ++index) {
    const auto& stack = table.stacks[index];
    for (const auto& part : stack.parts) {
      const std::shared_ptr source = stored ? open_plain(part, *stored) : open_dummy(part);
      std::optional<weight_format> format;
      if (stack.kind != stack_kind::floats) {
        format = stack.kind == stack_kind::bf16 ? weight_format::bf16 : source->format();
      }
      if (pieces.empty() || pieces.back().stack != index || pieces.back().format != format) {
        pieces.push_back({index, format, stack.columns()});
      }
      pieces.back().append(part, source);
    }
  }
  if (stored) {
    stored->check_rest();
  }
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
  std::optional<stored_tensors> stored;
  if (source.format == load_format::safetensors) {
    stored.emplace(source.folder, table);
  }
  const auto pieces = plan_pieces(table, stored);
  for (const auto& each : pieces) {
    bytes_ += each.bytes();
  }
  check_room(bytes_, device);
  memory_ = device.allocate(bytes_);

  progress_bar progress("loading weights", bytes_, source.show_progress);
  auto* address = memory_.get();
  for (const auto& each : pieces) {
    auto& loaded = stacks_[each.stack];
    if (each.format) {
      loaded.pieces.push_back(each.placed_at(address));
    } else {
      loaded.floats = reinterpret_cast<const float*>(address);
    }
    std::int32_t row = 0;
    for (const auto& [from, window] : each.copies) {
      if (each.format) {
        from->write(device, window, loaded.pieces.back().row_range(row, window.rows));
      } else {
        upload(device, address + row * each.row_bytes(), from->values(window));
      }
      row += window.rows;
      progress.advance(window.rows * each.row_bytes());
    }
    address += each.bytes();
  }
  device.synchronize();
}

}  // namespace troupe::worker
