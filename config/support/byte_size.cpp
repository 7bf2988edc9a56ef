#include "troupe/config/support/byte_size.hpp"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include <fmt/core.h>

#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

std::optional<double> bytes_in_unit(std::string_view written) {
  std::string unit;
  for (const char letter : written) {
    if (letter != ' ') {
      unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
  }
  if (unit.empty() || unit == "b") {
    return 1;
  }
  const auto prefix = std::string_view("kmgt").find(unit.front());
  const auto suffix = unit.substr(1);
  if (prefix == std::string_view::npos || !(suffix.empty() || suffix == "b" || suffix == "ib")) {
    return std::nullopt;
  }
  return std::pow(suffix == "b" ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
}

}  // namespace

std::int64_t parse_byte_size(std::string_view text) {
  constexpr double limit = 0x1p62;
  const char* end = text.data() + text.size();
  double count = 0;
  const auto [rest, status] = std::from_chars(text.data(), end, count, std::chars_format::fixed);
  const auto unit = bytes_in_unit({rest, end});
  if (status != std::errc{} || !unit || !(count >= 0 && count * *unit < limit)) {
    throw failure(errc::invalid_options,
                  fmt::format("'{}' is not a size; write it like 512MiB or 8GiB", text));
  }
  return std::llround(count * *unit);
}

std::string format_byte_size(std::int64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto count = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; std::abs(count) >= 1024 && unit + 1 < units.size(); ++unit) {
    count /= 1024;
  }
  return fmt::format("{:.{}f} {}", count, unit == 0 ? 0 : 1, units[unit]);
}

}  // namespace troupe
