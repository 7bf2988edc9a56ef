#include "troupe/actors/worker/weights/weight_table.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "troupe/protocol/error.hpp"

namespace troupe::worker {

tensor_part tensor_part::row_run(std::int32_t first, std::int32_t count) const {
  auto part = *this;
  part.rows = {rows.whole, rows.first + first, count};
  return part;
}

tensor_part tensor_part::row_shard(std::int32_t index, std::int32_t shares) const {
  auto part = *this;
  part.rows = rows.share(index, shares);
  return part;
}

tensor_part tensor_part::column_shard(std::int32_t index, std::int32_t shares) const {
  auto part = *this;
  part.columns = columns.share(index, shares);
  return part;
}

tensor_part linear_tensor(const std::string& layer, std::int32_t outputs, std::int32_t inputs,
                          float gain) {
  return {.name = layer + ".weight",
          .rows = {outputs},
          .columns = {inputs},
          .deviation = gain / std::sqrt(static_cast<float>(inputs))};
}

tensor_part norm_tensor(const std::string& layer, std::int32_t size) {
  return {.name = layer + ".weight", .rows = {size}, .mean = 1, .deviation = 0.1F};
}

tensor_part::range vocabulary_share(std::int32_t vocabulary, model_shard shard) {
  const auto run =
      kernels::round_up(kernels::ceil_div(vocabulary, shard.ranks), kernels::row_alignment);
  if (run * (shard.ranks - 1) >= vocabulary) {
    throw failure(errc::invalid_options, "the vocabulary is too small for this tp-size");
  }
  return {vocabulary, run * shard.rank, std::min(run, vocabulary - run * shard.rank)};
}

std::int64_t weight_table::entry::device_bytes() const {
  constexpr std::int64_t alignment = 256;
  std::int64_t elements = 0;
  for (const auto& part : parts) {
    elements += part.elements();
  }
  return kernels::round_up(elements * (is_float() ? 4 : 2), alignment);
}

void weight_table::add(kernels::matrix<const kernels::bf16>& view, std::vector<tensor_part> parts) {
  entries_.push_back({&view, std::move(parts)});
}

void weight_table::add(const float*& view, std::vector<tensor_part> parts) {
  entries_.push_back({&view, std::move(parts)});
}

bool weight_table::allows_unused(std::string_view name) const {
  return std::any_of(unused_prefixes_.begin(), unused_prefixes_.end(),
                     [&](const std::string& prefix) { return name.starts_with(prefix); });
}

void weight_table::allow_prefix(std::string usual, std::string other) {
  usual_prefix_ = std::move(usual);
  other_prefix_ = std::move(other);
}

std::string weight_table::other_spelling(const std::string& name) const {
  return name.starts_with(usual_prefix_) ? other_prefix_ + name.substr(usual_prefix_.size()) : name;
}

std::int64_t weight_table::device_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& stack : entries_) {
    bytes += stack.device_bytes();
  }
  return bytes;
}

weight_table::totals weight_table::released_totals() const {
  totals sum;
  std::unordered_set<std::string_view> seen;
  for (const auto& stack : entries_) {
    for (const auto& part : stack.parts) {
      if (seen.insert(part.name).second) {
        ++sum.tensors;
        sum.bytes +=
            std::int64_t{part.rows.whole} * part.columns.whole * (part.released_as_float ? 4 : 2);
      }
    }
  }
  return sum;
}

}  // namespace troupe::worker
