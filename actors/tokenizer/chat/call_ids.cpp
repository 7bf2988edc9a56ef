#include "troupe/actors/tokenizer/chat/call_ids.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"

namespace troupe::tokenizer {
namespace {

constexpr std::string_view id_prefix = "functions.";
/// Leaves room in an int32 for all the calls that can follow.
constexpr std::size_t max_number_digits = 9;
/// Any number of results may name one call, and each repeats its id. OpenAI's names have up to 64
/// bytes; an id with a longer one is written for the call's first result only.
constexpr std::size_t max_repeated_id_bytes = 96;

}  // namespace

std::string format_call_id(std::string_view name, std::int32_t number) {
  return fmt::format("{}{}:{}", id_prefix, name, number);
}

call_id_parts parse_call_id(std::string_view id) {
  id = trim_end(trim_start(id));
  if (id.starts_with(id_prefix)) {
    id.remove_prefix(id_prefix.size());
  }
  const auto colon = id.find_last_not_of("0123456789");
  if (colon == std::string_view::npos || id[colon] != ':') {
    return {id};
  }
  call_id_parts parts{id.substr(0, colon)};
  if (const auto digits = id.substr(colon + 1);
      !digits.empty() && digits.size() <= max_number_digits) {
    parts.number = std::stoi(std::string(digits));
  }
  return parts;
}

std::vector<std::string> call_numbering::number_calls(std::span<const tool_call> calls) {
  for (const auto& call : calls) {
    native_ids_.erase(call.id);
  }
  std::vector<std::string> ids;
  for (const auto& call : calls) {
    const auto given = parse_call_id(call.id).number;
    const bool is_native = given && call.id == format_call_id(call.name, *given);
    const auto number = is_native ? *given : next_number_;
    next_number_ = std::max(next_number_, number) + 1;
    ids.push_back(format_call_id(call.name, number));
    native_ids_[call.id].push_back(ids.back());
  }
  return ids;
}

std::string call_numbering::id_for_result(const std::string& given_id) {
  const auto known = native_ids_.find(given_id);
  if (known == native_ids_.end() || known->second.empty()) {
    return given_id;
  }
  auto& unanswered = known->second;
  auto id = unanswered.front();
  if (unanswered.size() > 1 || id.size() > max_repeated_id_bytes) {
    unanswered.pop_front();
  }
  return id;
}

}  // namespace troupe::tokenizer
