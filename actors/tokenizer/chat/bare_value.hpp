// An argument that a model writes without quotes, so that only its schema tells 12 from "12".
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace troupe::tokenizer {

std::string as_json_string(std::string_view text);

/// Templates print values as Python does, so models have learnt to. JSON stays as it is.
std::string respell_python(std::string_view text);

/// `types` are JSON Schema's, and empty if they are unknown. The value is a string unless it spells
/// something else in JSON or Python, which must be among `types` if a string is.
std::string bare_value_as_json(std::string_view text, std::span<const std::string> types);

}  // namespace troupe::tokenizer
