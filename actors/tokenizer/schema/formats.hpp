#pragma once

#include <string>
#include <string_view>

namespace troupe::schema {

/// A regular expression for the strings of a JSON Schema `format`, or for the usual ones among
/// them. Empty for a format that the standard does not define, which then only describes.
std::string format_pattern(std::string_view format);

}  // namespace troupe::schema
