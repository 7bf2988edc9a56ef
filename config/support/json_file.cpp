#include "troupe/config/support/json_file.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/config/support/python_json.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

using simdjson::dom::element;

// Each returns what the value should have been, or nothing if it is that.
using mismatch = std::optional<std::string_view>;

mismatch convert(element value, bool& into) {
  return value.get(into) == simdjson::SUCCESS ? mismatch{} : "true or false";
}

mismatch convert(element value, std::int32_t& into) {
  std::int64_t wide = 0;
  const bool fits = value.get(wide) == simdjson::SUCCESS && std::in_range<std::int32_t>(wide);
  into = static_cast<std::int32_t>(wide);
  return fits ? mismatch{} : "a 32-bit integer";
}

mismatch convert(element value, float& into) {
  double wide = 0;
  if (value.get(wide) != simdjson::SUCCESS || std::abs(wide) > std::numeric_limits<float>::max()) {
    return "a number";
  }
  into = static_cast<float>(wide);
  return {};
}

mismatch convert(element value, std::string& into) {
  std::string_view text;
  const bool is_text = value.get(text) == simdjson::SUCCESS;
  into = text;
  return is_text ? mismatch{} : "a string";
}

template <class T>
mismatch convert(element value, std::vector<T>& into) {
  simdjson::dom::array items;
  if (value.get(items) != simdjson::SUCCESS) {
    return convert(value, into.emplace_back());
  }
  for (const element item : items) {
    if (const auto wanted = convert(item, into.emplace_back())) {
      return wanted;
    }
  }
  return {};
}

}  // namespace

struct json_file::document {
  simdjson::dom::parser parser;
  element root;
  std::string prefix;  ///< Of every field's path.

  std::optional<element> at(std::string_view field) const {
    std::string pointer = fmt::format("/{}{}", prefix, field);
    std::replace(pointer.begin(), pointer.end(), '.', '/');
    element value;
    if (root.at_pointer(pointer).get(value) != simdjson::SUCCESS || value.is_null()) {
      return std::nullopt;
    }
    return value;
  }
};

json_file::json_file(const std::filesystem::path& path, std::string_view section)
    : path_(path), document_(std::make_unique<document>()) {
  document_->prefix = section.empty() ? "" : fmt::format("{}.", section);
  simdjson::padded_string file;
  if (!std::filesystem::is_regular_file(path) ||
      simdjson::padded_string::load(path.string()).get(file) != simdjson::SUCCESS) {
    throw failure(errc::invalid_model, fmt::format("{} is missing or unreadable", path.string()));
  }
  const auto status = document_->parser.parse(standard_json(file)).get(document_->root);
  if (status != simdjson::SUCCESS || !document_->root.is_object()) {
    throw failure(errc::invalid_model, fmt::format("{} is not a valid JSON object", path.string()));
  }
}

json_file::~json_file() = default;

bool json_file::has(std::string_view field) const {
  return document_->at(field).has_value();
}

template <class T>
std::optional<T> json_file::find(names field) const {
  for (const auto name : field) {
    if (const auto value = document_->at(name)) {
      T converted{};
      if (const auto wanted = convert(*value, converted)) {
        reject(name, fmt::format("must be {}", *wanted));
      }
      return converted;
    }
  }
  return std::nullopt;
}

std::int32_t json_file::get_between(names field, std::int32_t least, std::int32_t most) const {
  const auto value = get<std::int32_t>(field);
  if (value < least || value > most) {
    reject(*field.begin(), fmt::format("is {}, but must be from {} to {}", value, least, most));
  }
  return value;
}

template <class T>
void json_file::expect(names field, const T& implemented) const {
  for (const auto name : field) {
    if (const auto value = find<T>({name}); value && *value != implemented) {
      reject(name, fmt::format("is {}, but only {} is supported", *value, implemented));
    }
  }
}

void json_file::reject(std::string_view field, std::string_view problem) const {
  throw failure(errc::invalid_model,
                fmt::format("{}: {}{} {}", path_.string(), document_->prefix, field, problem));
}

template std::optional<bool> json_file::find(names) const;
template std::optional<std::int32_t> json_file::find(names) const;
template std::optional<float> json_file::find(names) const;
template std::optional<std::string> json_file::find(names) const;
template std::optional<std::vector<std::int32_t>> json_file::find(names) const;
template std::optional<std::vector<std::string>> json_file::find(names) const;
template void json_file::expect(names, const bool&) const;
template void json_file::expect(names, const std::int32_t&) const;
template void json_file::expect(names, const std::string&) const;

}  // namespace troupe
