// Values as text, the way Python writes them, and from JSON.
#pragma once

#include <optional>
#include <string_view>

#include "troupe/actors/tokenizer/jinja/value.hpp"

namespace troupe::jinja {

/// Appends `str(item)`. An undefined value is nothing.
void write_text(const value& item, traced_text& output);

/// `item` if it is a string, and otherwise `str(item)`.
value to_text(const value& item);

class budget;

/// The arguments of `json.dumps`.
struct json_style {
  bool ensure_ascii = false;
  std::optional<traced_text> indent;
  traced_text item_separator{", "};
  traced_text key_separator{": "};
  bool sort_keys = false;
  budget* work = nullptr;  ///< If set, pays for indentation before it is written.
};

traced_text to_json(const value& item, const json_style& style = {});

/// The memory that the values of one `json_reader` may take, which can be 80 times their text's.
/// It is enough for 300,000 strings, keys, lists and dicts, or for 1.5 million numbers.
inline constexpr std::size_t max_json_memory = std::size_t{48} << 20U;

/// Reads JSON texts into values, within one bound for all of them.
class json_reader {
public:
  /// Every string and key gets `source` as its origin.
  explicit json_reader(origin source) : source_(source) {}

  /// Nothing is returned if `json` is malformed. Throws `fault` past `max_json_memory`.
  std::optional<value> read(std::string_view json, bool sorts_keys = false);

private:
  origin source_;
  std::size_t memory_ = 0;
};

inline std::optional<value> from_json(std::string_view json, origin source) {
  return json_reader(source).read(json);
}

}  // namespace troupe::jinja
