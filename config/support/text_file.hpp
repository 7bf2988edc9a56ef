// Reads a model's text files as people save them, and says what is wrong with those that are not
// what their name promises. Every error is a `failure` with `errc::invalid_model`.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace troupe {

/// Returns `contents` without a byte order mark. Throws if it is blank, is not UTF-8, or is what a
/// failed download leaves behind, such as a git-lfs pointer. The error starts with `name`.
std::string_view plain_text(std::string_view contents, std::string_view name);

/// The `plain_text` of a file.
std::string read_text_file(const std::filesystem::path& path);

/// The number, from 1, of the line that holds the byte at `offset`.
std::size_t line_at(std::string_view text, std::size_t offset);

}  // namespace troupe
