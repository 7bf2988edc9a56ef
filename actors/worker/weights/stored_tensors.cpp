#include "troupe/actors/worker/weights/stored_tensors.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "troupe/protocol/error.hpp"

namespace troupe::worker {

const stored_tensor* stored_tensors::find(const std::string& name) const {
  const auto& all = files_.tensors();
  auto found = all.find(name);
  for (const auto& [usual, other] : table_.respellings) {
    if (const auto at = name.find(usual); found == all.end() && at != std::string::npos) {
      found = all.find(std::string(name).replace(at, usual.size(), other));
    }
  }
  return found == all.end() ? nullptr : &found->second;
}

const stored_tensor& stored_tensors::take(const std::string& name,
                                          std::vector<std::string_view> dtypes,
                                          std::vector<std::int64_t> shape) {
  const auto* tensor = find(name);
  if (tensor == nullptr) {
    reject(name, "is missing");
  }
  if (std::count(dtypes.begin(), dtypes.end(), tensor->dtype) == 0) {
    reject(name, fmt::format("is {}, but must be {}", tensor->dtype, fmt::join(dtypes, " or ")));
  }
  auto found = tensor->shape;
  std::erase(found, 1);
  std::erase(shape, 1);
  if (found != shape) {
    reject(name, fmt::format("has the shape [{}], but config.json implies [{}]",
                             fmt::join(tensor->shape, ", "), fmt::join(shape, ", ")));
  }
  taken_.insert(tensor);
  return *tensor;
}

void stored_tensors::check_rest() const {
  const auto& unused = table_.unused_prefixes;
  for (const auto& entry : files_.tensors()) {
    const auto& [name, tensor] = entry;
    const auto is_prefix = [&](const auto& prefix) { return entry.first.starts_with(prefix); };
    if (const auto copy = table_.copies.find(name); copy != table_.copies.end()) {
      if (tensor.bytes != find(copy->second)->bytes) {
        reject(name, fmt::format("differs from {}, but tie_word_embeddings is true", copy->second));
      }
      model_files::release(tensor.bytes);
    } else if (!taken_.contains(&tensor) && std::none_of(unused.begin(), unused.end(), is_prefix)) {
      reject(name, "has no place in the model that config.json describes");
    }
  }
}

void stored_tensors::reject(std::string_view name, std::string_view problem) const {
  throw failure(errc::invalid_model, fmt::format("{}: the tensor {} {}", folder_, name, problem));
}

}  // namespace troupe::worker
