// How each kind of value is read, shown and published. flags.cpp lists the flags themselves.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/option_ranges.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/protocol/error.hpp"
#include "troupe/server/options/flags.hpp"

namespace troupe::server::flag_kinds {

using name_list = std::vector<std::string_view>;

inline constexpr double longest_timeout = 1e7;

[[noreturn]] inline void refuse(std::string_view expected, std::string_view given) {
  throw failure(errc::invalid_options, fmt::format("must be {}, not '{}'", expected, given));
}

template <class Number>
Number parse_number(std::string_view text, Number lowest, Number highest) {
  Number number{};
  const auto [end, failed] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failed != std::errc() || end != text.data() + text.size() ||
      !(number >= lowest && number <= highest)) {
    refuse(fmt::format("{} from {} to {}", std::is_integral_v<Number> ? "an integer" : "a number",
                       lowest, highest),
           text);
  }
  return number;
}

/// A flag for `target`, which JSON can hold as it is.
template <class Value, class Parse>
flag value_flag(name_list names, std::string value_name, Value& target, std::string_view help,
                Parse parse) {
  const auto publish = [&target](json::writer& out) { out.value(target); };
  const auto show = [publish] {
    json::writer out;
    publish(out);
    auto text = out.take();
    std::erase(text, '"');
    return text == "null" || text == "false" || text == "[]" ? "" : text;
  };
  const auto set = [&target, parse](std::string_view text) { target = parse(text); };
  return {std::move(names), std::move(value_name), help, set, show, publish};
}

inline flag toggle(name_list names, bool& target, std::string_view help) {
  return value_flag(std::move(names), "", target, help, parse_switch);
}

inline flag text(name_list names, std::string value_name, std::string& target,
                 std::string_view help) {
  return value_flag(std::move(names), std::move(value_name), target, help,
                    [](std::string_view given) { return std::string(given); });
}

/// A header loses the white space around it, so a key could never match with any.
inline std::string parse_key(std::string_view given) {
  constexpr std::string_view spaces = " \t\r\n";
  given.remove_prefix(std::min(given.find_first_not_of(spaces), given.size()));
  given = given.substr(0, given.find_last_not_of(spaces) + 1);
  // An unset shell variable must not leave the server open.
  if (given.empty()) {
    throw failure(errc::invalid_options, "must not be empty");
  }
  if (given.find_first_of("\r\n") != std::string_view::npos) {
    throw failure(errc::invalid_options,
                  "has a line break; for several keys, give a list or use TROUPE_API_KEYS");
  }
  return std::string(given);
}

inline flag secret(name_list names, std::string& target, std::string_view help) {
  return {std::move(names), "KEY", help,
          [&target](std::string_view given) { target = parse_key(given); }};
}

inline flag secrets(name_list names, std::vector<std::string>& target, std::string_view help) {
  const auto add = [&target](std::string_view given) {
    if (auto key = parse_key(given); std::count(target.begin(), target.end(), key) == 0) {
      target.push_back(std::move(key));
    }
  };
  return {.names = std::move(names),
          .value_name = "KEY",
          .help = help,
          .set = add,
          .lists = list_use::repeated,
          .clear = [&target] { target.clear(); }};
}

/// Also as SGLang and vLLM take counts: 300.0, 4k for 4,000, and 4K for 4,096.
inline std::int32_t parse_count(std::string_view given, option_range range) {
  double number = 0;
  const auto [end, failed] = std::from_chars(given.data(), given.data() + given.size(), number);
  const auto suffix = given.substr(end - given.data());
  for (const auto& [name, factor] :
       {std::pair{"", 1}, {"k", 1000}, {"K", 1 << 10}, {"m", 1000000}, {"M", 1 << 20}}) {
    if (const double value = number * factor; failed == std::errc() && suffix == name &&
                                              value == std::trunc(value) && value >= range.least &&
                                              value <= range.most) {
      return static_cast<std::int32_t>(value);
    }
  }
  refuse(fmt::format("an integer from {} to {}", range.least, range.most), given);
}

/// The engine's own counts take their ranges from its table.
template <class Count>
flag count(name_list names, Count& target, std::string_view help,
           std::optional<option_range> own = {}) {
  const auto range = own.value_or(range_of(names.front()));
  return value_flag(std::move(names), "N", target, help,
                    [=](std::string_view given) { return parse_count(given, range); });
}

template <class Bytes>
flag size(name_list names, Bytes& target, std::string_view help,
          std::int64_t highest = std::int64_t{1} << 50) {
  auto made = value_flag(std::move(names), "SIZE", target, help, [highest](std::string_view given) {
    const auto bytes = parse_byte_size(given);
    if (bytes < 1 || bytes > highest) {
      refuse("above 0 and at most " + format_byte_size(highest), given);
    }
    return bytes;
  });
  made.show = [&target] {
    const std::optional<std::int64_t> bytes = target;
    return bytes ? format_byte_size(*bytes) : "";
  };
  return made;
}

inline flag duration(name_list names, seconds& target, std::string_view help,
                     double lowest = 0.001) {
  return {std::move(names),
          "SECONDS",
          help,
          [&target, lowest](std::string_view given) {
            target = seconds(parse_number(given, lowest, longest_timeout));
          },
          [&target] { return fmt::format("{}", target.count()); },
          [&target](json::writer& out) { out.value(target.count()); }};
}

template <class Value>
flag choice(name_list names, Value& target,
            const std::vector<std::pair<std::string_view, Value>>& choices, std::string_view help) {
  std::string all;
  for (const auto& each : choices) {
    all.append(all.empty() ? "" : "|").append(each.first);
  }
  const auto set = [&target, choices, all](std::string_view given) {
    std::string name(given);
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char letter) {
      return static_cast<char>(letter == '_' ? '-' : std::tolower(letter));
    });
    const auto found = std::find_if(choices.begin(), choices.end(),
                                    [&](const auto& each) { return each.first == name; });
    if (found == choices.end()) {
      refuse("one of " + all, given);
    }
    target = found->second;
  };
  const auto show = [&target, choices] {
    return std::string(std::find_if(choices.begin(), choices.end(), [&](const auto& each) {
                         return each.second == target;
                       })->first);
  };
  return {std::move(names), all, help, set, show, [show](json::writer& out) { out.value(show()); }};
}

inline flag origins(name_list names, std::vector<std::string>& target, std::string_view help) {
  auto made =
      value_flag(std::move(names), "ORIGIN", target, help, [&target](std::string_view given) {
        const auto origin = given.substr(0, given.find_last_not_of('/') + 1);
        const auto scheme_end = origin.find("://");
        if (origin != "*" && (scheme_end == std::string_view::npos ||
                              origin.find('/', scheme_end + 3) != std::string_view::npos)) {
          refuse("an origin such as https://example.com:8443, or *", given);
        }
        auto extended = target;
        extended.emplace_back(origin);
        return extended;
      });
  made.lists = list_use::repeated;
  made.clear = [&target] { target.clear(); };
  return made;
}

}  // namespace troupe::server::flag_kinds
