// Turns a checked request and its encoded prompt into what the scheduler runs.
#pragma once

#include <cstdint>

#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/protocol/inner/sequence.hpp"

namespace troupe::tokenizer {

/// How far a prompt is encoded. Some way past the context length, so that a client whose history
/// has just outgrown it learns by exactly how much.
constexpr std::int64_t encoding_limit(std::int32_t context_length) {
  return std::int64_t{2} * context_length + 65536;
}

/// Throws `failure` if the prompt is empty or leaves no room for the output that is asked for.
/// Returns the most tokens that a sample may have.
std::int32_t fit_to_context(const stop_conditions& stop, std::int32_t context_length,
                            const encoded_prompt& prompt);

/// One sequence for each sample, with ids from `first_id` on. The request's seed must be set: a
/// sample's own depends on that and its index alone.
submit_sequences make_submission(const generate_request& request, const encoded_prompt& prompt,
                                 std::int32_t max_tokens, sequence_id first_id,
                                 const model_tokenizer& model);

}  // namespace troupe::tokenizer
