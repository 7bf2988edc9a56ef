#include "troupe/protocol/inner/reply_parts.hpp"

#include <utility>

namespace troupe {
namespace {

bool ends_with(const generation_delta& delta, part_kind kind) {
  return !delta.parts.empty() && delta.parts.back().kind == kind;
}

}  // namespace

std::vector<part_view> parts_of(const generation_delta& delta) {
  std::vector<part_view> views;
  std::string_view reasoning = delta.reasoning;
  std::string_view text = delta.text;
  std::size_t calls = 0;
  for (const auto& [kind, bytes] : delta.parts) {
    if (kind == part_kind::call) {
      const auto& call = delta.tool_calls.at(calls++);
      views.push_back({kind, call.arguments, &call});
    } else {
      auto& rest = kind == part_kind::text ? text : reasoning;
      views.push_back({kind, rest.substr(0, bytes)});
      rest = rest.substr(bytes);
    }
  }
  TROUPE_ENSURE(reasoning.empty() && text.empty() && calls == delta.tool_calls.size());
  return views;
}

void add_reasoning(generation_delta& delta, std::string_view text) {
  add_part(delta, {part_kind::reasoning, text});
}

void add_text(generation_delta& delta, std::string_view text) {
  add_part(delta, {part_kind::text, text});
}

void add_call(generation_delta& delta, tool_call_delta call) {
  if (ends_with(delta, part_kind::call) && delta.tool_calls.back().index == call.index) {
    delta.tool_calls.back().arguments += call.arguments;
  } else if (!call.id.empty() || !call.arguments.empty()) {
    delta.tool_calls.push_back(std::move(call));
    delta.parts.push_back({part_kind::call});
  }
}

void add_part(generation_delta& delta, const part_view& part) {
  if (part.kind == part_kind::call) {
    add_call(delta, *part.call);
  } else if (!part.text.empty()) {
    if (!ends_with(delta, part.kind)) {
      delta.parts.push_back({part.kind});
    }
    delta.parts.back().bytes += part.text.size();
    (part.kind == part_kind::text ? delta.text : delta.reasoning) += part.text;
  }
}

}  // namespace troupe
