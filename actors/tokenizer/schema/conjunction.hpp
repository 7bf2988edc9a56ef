// What several JSON schemas ask of one value together.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/jinja/value.hpp"
#include "troupe/actors/tokenizer/schema/regex_syntax.hpp"

namespace troupe::schema {

using jinja::value;

enum class json_type : std::uint8_t { null, boolean, integer, fraction, string, array, object };

class type_set {
public:
  static constexpr std::size_t size = 7;

  static type_set all() { return type_set((1U << size) - 1); }
  static type_set of(json_type type) { return type_set(1U << static_cast<unsigned>(type)); }
  /// By JSON Schema's name, in which `number` is two of ours. Empty if there is no such name.
  static type_set named(std::string_view name);

  type_set() = default;

  bool empty() const { return bits_ == 0; }
  bool has(json_type type) const { return !(*this & of(type)).empty(); }
  bool operator==(const type_set&) const = default;
  type_set operator&(type_set other) const { return type_set(bits_ & other.bits_); }
  type_set operator|(type_set other) const { return type_set(bits_ | other.bits_); }

private:
  explicit type_set(unsigned bits) : bits_(bits) {}

  unsigned bits_ = 0;
};

json_type type_of(const value& constant);
/// Exact for every integer of 64 bits.
long double number_of(const value& constant);

struct number_bound {
  long double limit = 0;
  bool is_exclusive = false;
};

struct number_range {
  std::optional<number_bound> lower;
  std::optional<number_bound> upper;

  bool contains(long double number) const;
};

/// The queries read each schema's own keywords. They do not look into `$ref`, `allOf` and the like,
/// which `schema_document::alternatives` has resolved. A keyword of the wrong type counts as
/// absent.
struct conjunction {
  std::vector<value> schemas;  ///< Of one document.

  /// Equal for the same schemas of a document, in the same order.
  std::vector<const void*> identity() const;

  value::list all(std::string_view keyword) const;
  type_set types() const;
  /// The types that its keywords speak of, such as objects for `properties`.
  type_set implied_types() const;
  /// The values that `const` and `enum` leave. Unset if it has neither.
  std::optional<value::list> constants() const;
  /// Whether `const` and `enum` leave this value.
  bool lists(const value& constant) const;
  number_range bounds() const;
  count_range counts(std::string_view least_keyword, std::string_view most_keyword) const;

  std::vector<std::string_view> required_names() const;
  /// Those under `properties`, and then any others that are required.
  std::vector<std::string_view> property_names() const;

  /// How many items have schemas of their own.
  std::size_t tuple_size() const;
  conjunction item(std::size_t index) const;
};

/// Whether a schema has a keyword that `conjunction` or its users read.
bool constrains_by_itself(const value& schema);

bool is_false(const value& schema);

}  // namespace troupe::schema
