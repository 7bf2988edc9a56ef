#include "troupe/actors/scheduler/scheduled_sequence.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace troupe::scheduling {
namespace {

std::optional<generation_end> end_of(const scheduled_sequence& sequence) {
  const sequence_spec& spec = *sequence.spec;
  const std::int32_t generated = sequence.known() - sequence.prompt_tokens;
  const token_id last = generated == 0 ? 0 : sequence.generated.back();
  if (generated > spec.min_tokens &&
      std::find(spec.stop_tokens.begin(), spec.stop_tokens.end(), last) != spec.stop_tokens.end()) {
    return generation_end{.reason = finish_reason::stop, .stop_token = last};
  }
  if (generated >= spec.max_tokens) {
    return generation_end{.reason = finish_reason::length};
  }
  return std::nullopt;
}

}  // namespace

scheduled_sequence::scheduled_sequence(sequence_id name,
                                       std::shared_ptr<const sequence_spec> shared,
                                       std::uint64_t own_seed)
    : id(name),
      spec(std::move(shared)),
      seed(own_seed),
      prompt_tokens(static_cast<std::int32_t>(spec->prompt.size())) {}

bool scheduled_sequence::can_depart() const {
  if (leaving == departure_reason::preempted) {
    return steps_in_flight == 0;
  }
  return leaving == departure_reason::failed || planned <= known();
}

arrival scheduled_sequence::make_arrival() const {
  arrival arrived{.id = id,
                  .spec = spec,
                  .seed = seed,
                  .generated = generated,
                  .resumed = cache.preemptions > 0};
  if (spec->logprobs.prompt_after && generated.empty()) {
    arrived.score_from =
        *spec->logprobs.prompt_after + static_cast<std::int32_t>(prompt_scores.size());
  }
  return arrived;
}

std::optional<sequence_output> scheduled_sequence::absorb(sequence_result result,
                                                          std::int32_t end) {
  const bool has_reader = !has_ended();
  if (result.not_finite || leaving == departure_reason::failed) {
    auto output = fail({errc::internal, "the model's logits are not finite for this input"});
    return has_reader ? std::optional(std::move(output)) : std::nullopt;
  }
  TROUPE_ENSURE(result.token.has_value() == (spec->max_tokens > 0 && end >= prefill_tokens));
  if (result.token) {
    TROUPE_ENSURE(end == known());
    generated.push_back(*result.token);
  }
  std::move(result.prompt_scores.begin(), result.prompt_scores.end(),
            std::back_inserter(prompt_scores));
  if (!has_reader || end < prefill_tokens) {
    return std::nullopt;
  }
  sequence_output output{.id = id,
                         .token = result.token,
                         .score = std::move(result.score),
                         .prompt_scores = std::exchange(prompt_scores, {}),
                         .cache = cache,
                         .end = end_of(*this)};
  if (output.end) {
    leaving = departure_reason::ended;
  }
  return output;
}

sequence_output scheduled_sequence::fail(error cause) {
  leaving = departure_reason::failed;
  return {.id = id,
          .cache = cache,
          .end = generation_end{.reason = finish_reason::failed, .error = std::move(cause)}};
}

}  // namespace troupe::scheduling
