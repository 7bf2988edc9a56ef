// The ways in which OpenAI, Anthropic, SGLang and vLLM ask for an answer of some form.
#pragma once

#include <memory>
#include <string>

#include "troupe/config/support/json.hpp"
#include "troupe/protocol/generation.hpp"

namespace troupe::server {

struct named_grammar {
  std::shared_ptr<const output_grammar> grammar;  ///< Null if none is asked for.
  std::string field;                              ///< That asks for it.
};

/// Reads every such field of a request, or of SGLang's `sampling_params`. Refuses more than one.
named_grammar read_grammar(const json::value& fields);

}  // namespace troupe::server
