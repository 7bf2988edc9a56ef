#include "troupe/actors/worker/weights/weight_loader.hpp"

#include <cstring>
#include <unordered_set>

#include <fmt/format.h>

#include "troupe/actors/worker/weights/model_files.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/progress_bar.hpp"
#include "troupe/kernels/random.hpp"

namespace troupe::worker {
namespace {

using kernels::bf16;

std::vector<std::int64_t> without_ones(std::vector<std::int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

tensor_index::const_iterator find_tensor(const tensor_index& stored, const weight_table& table,
                                         const std::string& name) {
  const auto found = stored.find(name);
  return found != stored.end() ? found : stored.find(table.other_spelling(name));
}

void check_checkpoint(const weight_table& table, const tensor_index& stored,
                      const std::string& folder) {
  const auto reject = [&](std::string_view name, std::string_view problem) {
    throw failure(errc::invalid_model, fmt::format("{}: the tensor {} {}", folder, name, problem));
  };
  std::unordered_set<std::string_view> used;
  for (const auto& stack : table.entries()) {
    for (const auto& part : stack.parts) {
      const auto found = find_tensor(stored, table, part.name);
      if (found == stored.end()) {
        reject(part.name, "is missing");
      }
      const auto& tensor = found->second;
      if (tensor.dtype != "BF16" && tensor.dtype != "F32") {
        reject(part.name, fmt::format("is {}, but only BF16 and F32 are supported", tensor.dtype));
      }
      const auto wanted = without_ones({part.rows.whole, part.columns.whole});
      if (without_ones(tensor.shape) != wanted) {
        reject(part.name, fmt::format("has the shape [{}], but config.json implies [{}]",
                                      fmt::join(tensor.shape, ", "), fmt::join(wanted, ", ")));
      }
      used.insert(found->first);
    }
  }
  for (const auto& [name, original] : table.copies()) {
    if (const auto copy = stored.find(name); copy != stored.end()) {
      if (copy->second.bytes != find_tensor(stored, table, original)->second.bytes) {
        reject(name, fmt::format("differs from {}, but tie_word_embeddings is true", original));
      }
      model_files::release(copy->second.bytes);
      used.insert(copy->first);
    }
  }
  for (const auto& [name, tensor] : stored) {
    if (!used.contains(name) && !table.allows_unused(name)) {
      reject(name, "has no place in the model that config.json describes");
    }
  }
}

void check_room(std::int64_t bytes, kernels::backend& device) {
  if (const auto free = device.measure_memory().free_bytes; bytes > free) {
    throw failure(
        errc::out_of_memory,
        fmt::format("the model's weights take {}, but the device ({}) has {} free",
                    format_byte_size(bytes), device.device_name(), format_byte_size(free)));
  }
}

/// Uploads `value(index)` for each element of the window, by its index in the whole tensor.
template <class T, class Value>
void upload_window(kernels::backend& device, T* to, const tensor_part& part, const Value& value) {
  std::vector<T> window;
  window.reserve(part.elements());
  for (std::int64_t row = part.rows.first; row < part.rows.first + part.rows.count; ++row) {
    const auto first = row * part.columns.whole + part.columns.first;
    for (auto index = first; index < first + part.columns.count; ++index) {
      if constexpr (std::is_same_v<T, float>) {
        window.push_back(value(index));
      } else {
        window.push_back(kernels::to_bf16(value(index)));
      }
    }
  }
  device.upload(to, window.data(), part.elements() * std::int64_t{sizeof(T)});
}

/// A file promises no alignment.
template <class T>
T element_at(std::string_view bytes, std::int64_t index) {
  T element;
  std::memcpy(&element, bytes.data() + index * sizeof(T), sizeof(T));
  return element;
}

template <class T>
void copy_part(kernels::backend& device, T* to, const tensor_part& part,
               const stored_tensor& stored) {
  if (stored.dtype == "F32") {
    upload_window(device, to, part, [&](std::int64_t index) {
      return element_at<float>(stored.bytes, index) + part.offset;
    });
  } else if (std::is_same_v<T, float> || part.columns.count != part.columns.whole) {
    upload_window(device, to, part, [&](std::int64_t index) {
      return kernels::to_float(element_at<bf16>(stored.bytes, index)) + part.offset;
    });
  } else {
    const auto row_bytes = part.columns.whole * std::int64_t{sizeof(bf16)};
    device.upload(to, stored.bytes.data() + part.rows.first * row_bytes,
                  part.rows.count * row_bytes);
  }
  model_files::release(stored.bytes);
}

/// Depends on the name alone, so every device and every rank agrees on it.
std::uint64_t seed_of(const tensor_part& part) {
  return kernels::hash_bytes(0, part.name);
}

void invent_part(kernels::backend& device, float* to, const tensor_part& part) {
  upload_window(device, to, part, [&, seed = seed_of(part)](std::int64_t index) {
    return part.mean + part.deviation * kernels::random_weight(seed, index);
  });
}

void invent_part(kernels::backend& device, bf16* to, const tensor_part& part) {
  device.fill_random(
      {.out = {to, part.rows.count, part.columns.count, part.columns.count},
       .seed = seed_of(part),
       .first_index = std::int64_t{part.rows.first} * part.columns.whole + part.columns.first,
       .index_stride = part.columns.whole,
       .deviation = part.deviation});
}

}  // namespace

kernels::memory load_weights(const weight_table& table, kernels::backend& device,
                             const weight_source& source) {
  std::optional<model_files> files;
  if (source.format == load_format::safetensors) {
    check_checkpoint(table, files.emplace(source.folder).tensors(), source.folder);
  }
  check_room(table.device_bytes(), device);
  auto memory = device.allocate(table.device_bytes());
  progress_bar progress("loading weights", table.device_bytes(), source.show_progress);

  // Returns the stack's rows.
  const auto fill = [&](auto* to, const std::vector<tensor_part>& parts) {
    std::int32_t rows = 0;
    for (const auto& part : parts) {
      TROUPE_ENSURE(part.columns.count == parts.front().columns.count);
      if (files) {
        copy_part(device, to, part, find_tensor(files->tensors(), table, part.name)->second);
      } else {
        invent_part(device, to, part);
      }
      to += part.elements();
      rows += part.rows.count;
      progress.advance(part.elements() * std::int64_t{sizeof *to});
    }
    return rows;
  };

  auto* next = memory.get();
  for (const auto& stack : table.entries()) {
    if (stack.is_float()) {
      auto* data = reinterpret_cast<float*>(next);
      fill(data, stack.parts);
      *std::get<const float**>(stack.view) = data;
    } else {
      auto* data = reinterpret_cast<bf16*>(next);
      const auto columns = stack.parts.front().columns.count;
      *std::get<kernels::matrix<const bf16>*>(stack.view) = {data, fill(data, stack.parts), columns,
                                                             columns};
    }
    next += stack.device_bytes();
  }
  device.synchronize();
  return memory;
}

}  // namespace troupe::worker
