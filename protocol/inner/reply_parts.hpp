// Writes and reads the reasoning, text and calls of a delta in the order of its `parts`.
#pragma once

#include <string_view>
#include <vector>

#include "troupe/protocol/generation.hpp"

namespace troupe {

/// One part of a delta, which must outlive it.
struct part_view {
  part_kind kind = part_kind::text;
  std::string_view text;                  ///< Of a call, its arguments.
  const tool_call_delta* call = nullptr;  ///< Set for a call.
};

std::vector<part_view> parts_of(const generation_delta& delta);

// Each of these appends to a delta, and extends its last part where that is possible. The parts
// of a reply are therefore the same however it was cut into deltas.
void add_reasoning(generation_delta& delta, std::string_view text);
void add_text(generation_delta& delta, std::string_view text);
void add_call(generation_delta& delta, tool_call_delta call);
void add_part(generation_delta& delta, const part_view& part);

}  // namespace troupe
