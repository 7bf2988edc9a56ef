// Who wrote the bytes of a rendered chat. Only those of the template can spell a marker.
#pragma once

#include <span>
#include <string>

#include "troupe/actors/tokenizer/jinja/traced_text.hpp"
#include "troupe/protocol/ids.hpp"

namespace troupe::tokenizer {

inline constexpr jinja::origin client_origin = 1;
/// Of the text that marks where an open last message ends.
inline constexpr jinja::origin open_end_origin = 2;
/// This one and those above it each belong to one `generated_run`.
inline constexpr jinja::origin first_run_origin = 3;

/// Ordinary tokens that the model wrote one after another, which BPE might not make of their text.
struct generated_run {
  std::string text;
  std::span<const token_id> tokens;
};

}  // namespace troupe::tokenizer
