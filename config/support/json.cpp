#include "troupe/config/support/json.hpp"

#include <bit>
#include <cmath>
#include <optional>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/config/support/json_syntax.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::json {

namespace dom = simdjson::dom;

using lookup = simdjson::simdjson_result<dom::element>;

struct value_access {
  static dom::element element(const value& place) {
    return std::bit_cast<dom::element>(place.element_);
  }

  /// The value is absent if `found` holds an error.
  static value make(const lookup& found, std::string path, const std::string* file) {
    value place;
    place.path_ = std::move(path);
    place.file_ = file;
    if (found.error() != simdjson::SUCCESS) {
      return place;
    }
    const auto element = found.value_unsafe();
    place.element_ = std::bit_cast<decltype(place.element_)>(element);
    place.kind_ = element.is_null()     ? kind::absent
                  : element.is_bool()   ? kind::boolean
                  : element.is_string() ? kind::string
                  : element.is_array()  ? kind::array
                  : element.is_object() ? kind::object
                                        : kind::number;
    return place;
  }
};

namespace {

constexpr std::size_t excerpt_bytes = 64;

dom::array array_of(const value& place) {
  place.expect(kind::array);
  return value_access::element(place).get_array().value_unsafe();
}

dom::object object_of(const value& place) {
  place.expect(kind::object);
  return value_access::element(place).get_object().value_unsafe();
}

std::optional<std::int32_t> to_integer(dom::element element) {
  double number = 0;
  if (element.get(number) != simdjson::SUCCESS || number != std::trunc(number) ||
      std::abs(number) > std::numeric_limits<std::int32_t>::max()) {
    return std::nullopt;
  }
  return static_cast<std::int32_t>(number);
}

void check_count(const value& place, std::size_t count, std::int32_t limit) {
  if (count > static_cast<std::size_t>(limit)) {
    place.refuse(fmt::format("has more than the {} entries that are allowed", limit));
  }
}

std::string describe(simdjson::error_code code, std::int32_t max_depth) {
  switch (code) {
    case simdjson::DEPTH_ERROR:
      return fmt::format("the request's JSON nests deeper than {} levels (--max-json-depth)",
                         max_depth);
    case simdjson::NUMBER_ERROR:
      return "the request is not valid JSON: a number is malformed or out of range";
    default:
      return fmt::format("the request is not valid JSON: {}", simdjson::error_message(code));
  }
}

}  // namespace

void value::refuse(std::string_view problem) const {
  const auto* whole = file_ == nullptr ? "the request" : "it";
  const auto message = fmt::format("{} {}", path_.empty() ? whole : path_, problem);
  if (file_ == nullptr) {
    throw failure(errc::invalid_request, message, path_);
  }
  throw failure(errc::invalid_model, file_->empty() ? message : *file_ + ": " + message);
}

void value::expect(json::kind wanted) const {
  constexpr std::array names{"null",     "true or false", "a number",
                             "a string", "a list",        "an object"};
  if (kind_ != wanted) {
    refuse(*this ? fmt::format("must be {}", names.at(static_cast<std::size_t>(wanted)))
                 : "is required");
  }
}

// Of several members with one key the last counts, as in Python.
value value::operator[](std::string_view key) const {
  auto path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  lookup found(simdjson::NO_SUCH_FIELD);
  if (*this) {
    for (const auto member : object_of(*this)) {
      if (member.key == key) {
        found = dom::element(member.value);
      }
    }
  }
  return value_access::make(found, std::move(path), file_);
}

value value::at(std::size_t index) const {
  return value_access::make(
      is(kind::array) ? array_of(*this).at(index) : lookup(simdjson::NO_SUCH_FIELD),
      fmt::format("{}[{}]", path_, index), file_);
}

std::vector<value> value::items(std::int32_t limit) const {
  std::vector<value> found;
  if (*this) {
    for (const dom::element item : array_of(*this)) {
      check_count(*this, found.size() + 1, limit);
      found.push_back(value_access::make(dom::element(item),
                                         fmt::format("{}[{}]", path_, found.size()), file_));
    }
  }
  return found;
}

std::vector<std::pair<std::string_view, value>> value::members(std::int32_t limit) const {
  std::vector<std::pair<std::string_view, value>> found;
  if (*this) {
    for (const auto member : object_of(*this)) {
      check_count(*this, found.size() + 1, limit);
      auto path = fmt::format("{}.{}", path_, member.key.substr(0, excerpt_bytes));
      found.emplace_back(member.key,
                         value_access::make(dom::element(member.value), std::move(path), file_));
    }
  }
  return found;
}

bool value::is_empty() const {
  switch (kind_) {
    case kind::boolean:
      return !boolean();
    case kind::number:
      return value_access::element(*this).get_double().value_unsafe() == 0;
    case kind::string:
      return string().empty();
    case kind::array:
      return array_of(*this).size() == 0;
    case kind::object:
      return object_of(*this).size() == 0;
    default:
      return true;
  }
}

bool value::boolean() const {
  expect(kind::boolean);
  return value_access::element(*this).get_bool().value_unsafe();
}

std::string_view value::string() const {
  expect(kind::string);
  return value_access::element(*this).get_string().value_unsafe();
}

std::int32_t value::integer() const {
  expect(kind::number);
  const auto number = to_integer(value_access::element(*this));
  if (!number) {
    refuse("must be an integer of at most 32 bits");
  }
  return *number;
}

std::uint64_t value::bits() const {
  expect(kind::number);
  const auto element = value_access::element(*this);
  if (element.is_uint64()) {
    return element.get_uint64().value_unsafe();
  }
  return static_cast<std::uint64_t>(element.is_int64() ? element.get_int64().value_unsafe()
                                                       : integer());
}

float value::real() const {
  expect(kind::number);
  const double number = value_access::element(*this).get_double().value_unsafe();
  if (std::abs(number) > std::numeric_limits<float>::max()) {
    refuse("is out of range");
  }
  return static_cast<float>(number);
}

std::vector<token_id> value::token_ids() const {
  const auto list = array_of(*this);
  std::vector<token_id> ids;
  ids.reserve(list.size());
  for (const dom::element item : list) {
    const auto id = to_integer(item);
    if (!id) {
      refuse(fmt::format("must hold token ids, and entry {} is not one", ids.size()));
    }
    ids.push_back(*id);
  }
  return ids;
}

std::string value::dump() const {
  return *this ? simdjson::minify(value_access::element(*this)) : "null";
}

struct document::parser : dom::parser {
  lookup read(std::string_view text) {
    auto root = parse(text.data(), text.size());
    return root.error() == simdjson::STRING_ERROR || root.error() == simdjson::NUMBER_ERROR
               ? parse(without_lone_surrogates(standard_json(text)))
               : root;
  }
};

document::document(std::string_view body, std::int32_t max_depth)
    : parser_(std::make_unique<parser>()) {
  body = body.empty() ? "{}" : body;
  // simdjson's limit counts the document itself as a level.
  const auto code = parser_->allocate(body.size(), static_cast<std::size_t>(max_depth) + 1);
  const auto root = code == simdjson::SUCCESS ? parser_->read(body) : lookup(code);
  root_ = value_access::make(root, "", nullptr);
  if (root.error() != simdjson::SUCCESS) {
    throw failure(errc::invalid_request, describe(root.error(), max_depth));
  }
  if (!root_.is(kind::object)) {
    root_.refuse("must be a JSON object");
  }
}

document::document(std::string_view text, std::string file)
    : parser_(std::make_unique<parser>()), file_(std::move(file)) {
  root_ = value_access::make(parser_->read(text), "", &file_);
  if (!root_.is(kind::object)) {
    const auto place = describe_syntax_error(without_lone_surrogates(standard_json(text)));
    root_.refuse("is not a valid JSON object" + (place.empty() ? "" : ": " + place));
  }
}

document::~document() = default;

std::string excerpt(std::string_view text) {
  return fmt::format("'{}{}'", text.substr(0, excerpt_bytes),
                     text.size() > excerpt_bytes ? "..." : "");
}

}  // namespace troupe::json
