#include "troupe/actors/worker/weights/safetensors.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/protocol/error.hpp"

namespace troupe::worker {
namespace {

/// The format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;

const std::map<std::string_view, std::int64_t> element_bits{
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},    {"BF16", 16},
    {"U32", 32},        {"I32", 32},    {"F32", 32},    {"U64", 64},    {"I64", 64},
    {"F64", 64},        {"C64", 64}};

class header_reader {
public:
  header_reader(std::string_view contents, std::string_view file_name) : file_name_(file_name) {
    if (contents.starts_with("version https://git-lfs")) {
      reject("is a Git LFS pointer, not the file itself");
    }
    std::uint64_t header_bytes = 0;
    if (contents.size() < sizeof header_bytes) {
      reject("is truncated: it has no header");
    }
    std::memcpy(&header_bytes, contents.data(), sizeof header_bytes);
    contents.remove_prefix(sizeof header_bytes);
    if (header_bytes > max_header_bytes) {
      reject("is not a safetensors file");
    }
    if (header_bytes > contents.size()) {
      reject("is truncated inside its header");
    }
    header_ = contents.substr(0, header_bytes);
    data_ = contents.substr(header_bytes);
  }

  tensor_index read() const {
    simdjson::dom::parser parser;
    simdjson::dom::object entries;
    if (parser.parse(header_.data(), header_.size()).get(entries) != simdjson::SUCCESS) {
      reject("has a header that is not a JSON object");
    }
    tensor_index tensors;
    for (const auto entry : entries) {
      if (entry.key != "__metadata__" &&
          !tensors.emplace(entry.key, read_tensor(entry.key, entry.value)).second) {
        reject(fmt::format("lists {} twice", entry.key));
      }
    }
    const char* end = data_.data();
    for (const auto& [name, tensor] : tensors) {
      end = std::max(end, tensor.bytes.data() + tensor.bytes.size());
    }
    if (const auto extra = data_.data() + data_.size() - end; extra > 0) {
      reject(fmt::format("is damaged: it has {} bytes after its last tensor", extra));
    }
    return tensors;
  }

private:
  stored_tensor read_tensor(std::string_view name, simdjson::dom::element entry) const {
    std::string_view dtype;
    if (entry["dtype"].get(dtype) != simdjson::SUCCESS) {
      reject(fmt::format("gives {} no dtype", name));
    }
    const auto offsets = read_sizes(name, entry, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
      reject(fmt::format("gives {} malformed data_offsets", name));
    }
    if (offsets[1] > std::ssize(data_)) {
      reject(fmt::format("is truncated: {} ends {} bytes after the file does", name,
                         offsets[1] - std::ssize(data_)));
    }
    stored_tensor tensor{std::string(dtype), read_sizes(name, entry, "shape"),
                         data_.substr(offsets[0], offsets[1] - offsets[0])};
    const auto type = element_bits.find(dtype);
    if (type == element_bits.end()) {
      reject(fmt::format("gives {} the unknown dtype {}", name, dtype));
    }
    auto bits = type->second;
    bool overflows = false;
    for (const auto extent : tensor.shape) {
      overflows = __builtin_mul_overflow(bits, extent, &bits) || overflows;
    }
    if (overflows || bits != 8 * std::ssize(tensor.bytes)) {
      reject(fmt::format("gives {} a shape that does not fit its bytes", name));
    }
    return tensor;
  }

  std::vector<std::int64_t> read_sizes(std::string_view name, simdjson::dom::element entry,
                                       std::string_view field) const {
    simdjson::dom::array items;
    if (entry[field].get(items) != simdjson::SUCCESS) {
      reject(fmt::format("gives {} no {}", name, field));
    }
    std::vector<std::int64_t> sizes;
    for (const auto item : items) {
      if (item.get(sizes.emplace_back()) != simdjson::SUCCESS || sizes.back() < 0) {
        reject(fmt::format("gives {} a malformed {}", name, field));
      }
    }
    return sizes;
  }

  [[noreturn]] void reject(std::string_view problem) const {
    throw failure(errc::invalid_model, fmt::format("{} {}", file_name_, problem));
  }

  std::string_view file_name_;
  std::string_view header_;
  std::string_view data_;
};

}  // namespace

tensor_index parse_safetensors(std::string_view contents, std::string_view file_name) {
  return header_reader(contents, file_name).read();
}

}  // namespace troupe::worker
