#include "troupe/config/support/text_file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <sstream>

#include <fmt/core.h>

#include "troupe/config/support/utf8.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

struct wrong_format {
  std::string_view start;  ///< In lower case.
  std::string_view fault;
};

constexpr std::array<wrong_format, 5> wrong_formats{{
    {"version https://git-lfs", "is a git-lfs pointer; `git lfs pull` fetches the file itself"},
    {"<!doctype html", "is a web page; download the raw file"},
    {"<html", "is a web page; download the raw file"},
    {"{\\rtf", "is rich text; save it as plain text"},
    {"```", "starts with a Markdown fence; remove it"},
}};

[[noreturn]] void refuse(std::string_view name, std::string_view fault) {
  throw failure(errc::invalid_model, fmt::format("{} {}", name, fault));
}

/// The offset of the first byte that is not UTF-8 text, or the size. A zero byte counts as one:
/// UTF-16 is full of them, and is otherwise often valid UTF-8.
std::size_t end_of_utf8(std::string_view bytes) {
  bytes = bytes.substr(0, bytes.find('\0'));
  const auto repaired = to_valid_utf8(bytes);
  return std::ranges::mismatch(bytes, repaired).in1 - bytes.begin();
}

}  // namespace

std::string_view plain_text(std::string_view contents, std::string_view name) {
  while (contents.starts_with(byte_order_mark)) {
    contents.remove_prefix(byte_order_mark.size());
  }
  const auto first = contents.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) {
    refuse(name, "is empty");
  }
  for (const auto& [start, fault] : wrong_formats) {
    const auto lower = [](unsigned char byte) { return std::tolower(byte); };
    if (std::ranges::equal(contents.substr(first, start.size()), start, {}, lower)) {
      refuse(name, fault);
    }
  }
  if (const auto end = end_of_utf8(contents); end < contents.size()) {
    refuse(name,
           fmt::format("is not UTF-8 text in line {}; save it as UTF-8", line_at(contents, end)));
  }
  return contents;
}

std::string read_text_file(const std::filesystem::path& path) {
  std::error_code ignored;
  std::ifstream file;
  if (std::filesystem::is_regular_file(path, ignored)) {
    file.open(path, std::ios::binary);
  }
  if (!file.is_open()) {
    refuse(path.string(), "is missing or unreadable");
  }
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::string(plain_text(contents.view(), path.string()));
}

std::size_t line_at(std::string_view text, std::size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

}  // namespace troupe
