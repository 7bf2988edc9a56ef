#include "troupe/server/options/config_file.hpp"

#include <regex>
#include <sstream>
#include <utility>

#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include "troupe/protocol/error.hpp"

namespace troupe::server {
namespace {

using YAML::anchor_t;
using YAML::Mark;
using style = YAML::EmitterStyle::value;

void expect(bool holds, const Mark& where, std::string_view problem) {
  if (!holds) {
    throw failure(errc::invalid_options, fmt::format("line {} {}", where.line + 1, problem));
  }
}

constexpr std::string_view not_flat =
    "is not of the form 'key: value', with a space after the colon";
constexpr std::string_view needs_quotes =
    "has a value that starts with &, * or !; put it in quotes";

/// Takes the parser's events and not its tree, which drops anchors: `&a b` would pass as `b`.
class config_reader final : public YAML::EventHandler {
public:
  explicit config_reader(std::string text) : text_(std::move(text)) {
    std::erase(text_, '\0');  // So that values are found in UTF-16 too.
  }

  std::vector<config_entry> entries;

private:
  enum class place : std::uint8_t { outside, key, value, list };

  void OnScalar(const Mark& at, const std::string& tag, anchor_t anchor,
                const std::string& text) override {
    expect(anchor == 0 && tag.size() == 1, at, needs_quotes);
    if (place_ == place::outside || place_ == place::key) {
      // Anything but a name may be an API key, which an error must not repeat.
      expect(place_ == place::key && std::regex_match(text, std::regex(R"([\w-]{1,64})")), at,
             not_flat);
      entries.push_back({.key = text, .line = at.line + 1});
      place_ = place::value;
      return;
    }
    // An open quote would otherwise swallow the lines after it, and any API key among them.
    expect(text_.find(text) != std::string::npos, at,
           "has an open quote, an escape, or a value that goes on in the next line");
    entries.back().values.push_back(text);
    place_ = place_ == place::list ? place::list : place::key;
  }

  void OnNull(const Mark& at, anchor_t anchor) override {
    expect(anchor == 0, at, needs_quotes);
    expect(place_ != place::key, at, not_flat);
    expect(place_ != place::list, at, "follows or has an empty item of a list");
    place_ = place_ == place::value ? place::key : place_;
  }

  void OnSequenceStart(const Mark& at, const std::string&, anchor_t, style) override {
    expect(std::exchange(place_, place::list) == place::value, at, not_flat);
  }
  void OnMapStart(const Mark& at, const std::string&, anchor_t, style) override {
    expect(std::exchange(place_, place::key) == place::outside, at, "is nested below a key");
  }
  void OnSequenceEnd() override { place_ = place::key; }
  void OnMapEnd() override { place_ = place::outside; }
  void OnAlias(const Mark& at, anchor_t) override { expect(false, at, needs_quotes); }
  /// At a stray comma, yaml-cpp starts empty documents without end.
  void OnDocumentStart(const Mark& at) override {
    expect(std::exchange(document_start_, at.pos) != at.pos, at, not_flat);
  }
  void OnDocumentEnd() override {}

  std::string text_;
  place place_ = place::outside;
  int document_start_ = -1;
};

}  // namespace

std::vector<config_entry> parse_config(const std::string& text) {
  // yaml-cpp 0.7 does not end a line, or a comment, at a lone carriage return.
  std::istringstream input(std::regex_replace(text, std::regex(R"(\r(?!\0?\n))"), "\n"));
  config_reader reader(input.str());
  try {
    for (YAML::Parser parser(input); parser.HandleNextDocument(reader);) {
    }
  } catch (const YAML::Exception& fault) {
    // What follows a colon in its message is quoted from the file.
    expect(false, fault.mark, "is not valid YAML: " + fault.msg.substr(0, fault.msg.find(':')));
  }
  return std::move(reader.entries);
}

}  // namespace troupe::server
