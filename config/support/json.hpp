// Typed access to the JSON of a request or of a model's file. Every refusal is a `failure` that
// names the field.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/protocol/ids.hpp"

namespace troupe::json {

inline constexpr std::int32_t no_limit = std::numeric_limits<std::int32_t>::max();

/// For JSON that stands inside a string of a request.
inline constexpr std::int32_t usual_max_depth = 128;

enum class kind : std::uint8_t { absent, boolean, number, string, array, object };

/// A place in a `document`, which must outlive it. Null and a missing key are both `absent`.
class value {
public:
  json::kind kind() const { return kind_; }
  bool is(json::kind wanted) const { return kind_ == wanted; }
  explicit operator bool() const { return kind_ != kind::absent; }
  /// Such as "messages[2].content".
  const std::string& path() const { return path_; }

  /// Throws "`path` `problem`".
  [[noreturn]] void refuse(std::string_view problem) const;
  void expect(json::kind wanted) const;

  /// A member of an object. Every member of an absent value is absent.
  value operator[](std::string_view key) const;
  /// An element of a list, or an absent value.
  value at(std::size_t index) const;
  value front() const { return at(0); }
  /// The elements of a list, or none if it is absent.
  std::vector<value> items(std::int32_t limit = no_limit) const;
  std::vector<std::pair<std::string_view, value>> members(std::int32_t limit = no_limit) const;
  /// Whether it is absent, false, 0, "", [] or {}.
  bool is_empty() const;

  bool boolean() const;
  std::string_view string() const;
  /// A number without a fraction, such as 3 or 3.0.
  std::int32_t integer() const;
  /// Any 64-bit integer, signed or not, as its bits.
  std::uint64_t bits() const;
  float real() const;
  std::vector<token_id> token_ids() const;
  /// The value as compact JSON text.
  std::string dump() const;

  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  std::string_view string_or(std::string_view fallback) const {
    return *this ? string() : fallback;
  }
  std::int32_t integer_or(std::int32_t fallback) const { return *this ? integer() : fallback; }
  float real_or(float fallback) const { return *this ? real() : fallback; }

private:
  friend struct value_access;

  std::array<std::uintptr_t, 2> element_{};  ///< simdjson's, kept out of this header.
  json::kind kind_ = kind::absent;
  std::string path_;
  const std::string* file_ = nullptr;  ///< The document's; null in a request.
};

/// A JSON object. An escaped lone surrogate, which JavaScript writes when it cuts a string inside
/// an emoji, becomes U+FFFD. An integer beyond 64 bits becomes a real.
class document {
public:
  /// A request's body, whose errors are `invalid_request`. An empty one counts as `{}`.
  document(std::string_view body, std::int32_t max_depth);
  /// A model's file, whose errors are `invalid_model`. They start with `file`, unless it is empty.
  explicit document(std::string_view text, std::string file = {});
  ~document();

  const value& root() const { return root_; }

private:
  struct parser;

  std::unique_ptr<parser> parser_;
  std::string file_;
  value root_;
};

/// A user's text, cut short and quoted for an error message.
std::string excerpt(std::string_view text);

}  // namespace troupe::json
