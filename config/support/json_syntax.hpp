// Finds the place of a syntax error, which simdjson does not report.
#pragma once

#include <string>
#include <string_view>

namespace troupe::json {

/// Such as "line 13: unexpected 'oops'". Empty if the syntax is right.
std::string describe_syntax_error(std::string_view text);

}  // namespace troupe::json
