#include "troupe/actors/tokenizer/request/sequence_specs.hpp"

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include <fmt/core.h>

namespace troupe::tokenizer {
namespace {

std::uint64_t sample_seed(std::uint64_t request_seed, std::uint64_t sample) {
  // The standard fixes this algorithm, so a seed means the same in every build.
  std::seed_seq mixer{request_seed & 0xffffffffU, request_seed >> 32U, sample};
  std::array<std::uint32_t, 2> halves{};
  mixer.generate(halves.begin(), halves.end());
  return std::uint64_t{halves[0]} << 32U | halves[1];
}

/// A reply whose grammar admits nothing more must be able to stop, even with `ignore_eos`.
std::vector<token_id> all_stop_tokens(const stop_conditions& stop, bool is_masked,
                                      const model_tokenizer& model) {
  std::set<token_id> tokens(stop.tokens.begin(), stop.tokens.end());
  if (!stop.ignore_eos || is_masked) {
    tokens.insert(model.stop_tokens().begin(), model.stop_tokens().end());
  }
  // Validation bounds the request's own; a worker has room for as many again.
  if (tokens.size() > 2 * std::size_t{max_stop_tokens}) {
    throw failure(errc::invalid_request,
                  fmt::format("stop_token_ids and the model's own may come to at most {}, not {}",
                              2 * max_stop_tokens, tokens.size()),
                  "stop_token_ids");
  }
  return {tokens.begin(), tokens.end()};
}

logprob_options scored_positions(logprob_options options, const encoded_prompt& prompt) {
  const auto last = static_cast<std::int32_t>(prompt.tokens.size()) - 1;
  if (options.prompt_after) {
    options.prompt_after = std::min(*options.prompt_after, last);
  }
  return options;
}

}  // namespace

std::int32_t fit_to_context(const stop_conditions& stop, std::int32_t context_length,
                            const encoded_prompt& prompt) {
  const auto length = std::ssize(prompt.tokens);
  if (length == 0) {
    throw failure(errc::invalid_request, "the prompt is empty", "prompt");
  }
  // Agents look for these phrases, each for its own, and shorten their history when they find one.
  const auto too_long = [&](std::int32_t most) {
    return fmt::format("The prompt is too long: {} tokens > {} maximum. ", length, most);
  };
  if (length > context_length) {
    throw failure(errc::context_overflow,
                  fmt::format("{}The input ({}{} tokens) is longer than the model's context length "
                              "({} tokens).",
                              too_long(context_length), prompt.complete ? "" : "at least ", length,
                              context_length),
                  "prompt");
  }
  const auto room = static_cast<std::int32_t>(context_length - length);
  auto max_tokens = stop.max_tokens;
  if (stop.fit_max_tokens && max_tokens > room) {
    max_tokens.reset();
  }
  if (const auto needed = max_tokens.value_or(std::max(stop.min_tokens, 1)); needed > room) {
    throw failure(errc::context_overflow,
                  fmt::format("{}This model's maximum context length is {} tokens, but the request "
                              "needs {}: {} for the input and {} for the output.",
                              room == 0 ? too_long(context_length - 1) : "", context_length,
                              length + needed, length, needed),
                  room == 0    ? "prompt"
                  : max_tokens ? "max_tokens"
                               : "min_tokens");
  }
  return max_tokens.value_or(room);
}

submit_sequences make_submission(const generate_request& request, const encoded_prompt& prompt,
                                 std::int32_t max_tokens, sequence_id first_id,
                                 const model_tokenizer& model) {
  const bool is_masked = prompt.grammar != nullptr;
  sequence_spec common{
      .prompt = prompt.tokens,
      .boundaries = prompt.boundaries,
      .owner = {request.tenant, request.cache_salt},
      .group = request.group,
      .sampling = request.sampling,
      .logprobs = scored_positions(request.logprobs, prompt),
      .max_tokens = max_tokens,
      .min_tokens = is_masked ? 0 : request.stop.min_tokens,  // The masks see to it.
      .stop_tokens = all_stop_tokens(request.stop, is_masked, model),
      .masked = is_masked};
  if (common.sampling.top_k >= model.vocab_size()) {
    common.sampling.top_k = 0;
  }
  if (common.sampling.top_p == 0) {  // It keeps the likeliest token alone.
    common.sampling.top_p = 1;
    common.sampling.temperature = 0;
  }

  submit_sequences submission{.spec = std::move(common), .first_id = first_id};
  for (std::int32_t sample = 0; sample < request.samples; ++sample) {
    submission.seeds.push_back(sample_seed(request.sampling.seed.value(), sample));
  }
  return submission;
}

}  // namespace troupe::tokenizer
