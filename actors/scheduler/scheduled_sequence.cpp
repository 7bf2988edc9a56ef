#include "troupe/actors/scheduler/scheduled_sequence.hpp"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

namespace troupe::scheduling {
namespace {

std::optional<generation_end> end_of(const sequence_spec& spec, std::span<const token_id> output,
                                     bool may_stop) {
  const auto& stops = spec.stop_tokens;
  if (may_stop && std::ssize(output) > spec.min_tokens &&
      std::find(stops.begin(), stops.end(), output.back()) != stops.end()) {
    return generation_end{.reason = finish_reason::stop, .stop_token = output.back()};
  }
  if (std::ssize(output) >= spec.max_tokens) {
    return generation_end{.reason = finish_reason::length};
  }
  return std::nullopt;
}

}  // namespace

scheduled_sequence::scheduled_sequence(sequence_id name, std::shared_ptr<submission> shared,
                                       std::uint64_t own_seed)
    : id(name),
      request(std::move(shared)),
      seed(own_seed),
      prompt_tokens(static_cast<std::int32_t>(spec().prompt.size())) {}

bool scheduled_sequence::can_depart() const {
  if (!has_ended()) {
    return steps_in_flight == 0;
  }
  return leaving == departure_reason::failed || planned <= known();
}

arrival scheduled_sequence::make_arrival() const {
  arrival arrived{.id = id,
                  .spec = request->spec,
                  .seed = seed,
                  .generated = generated,
                  .resumed = cache.preemptions > 0};
  if (spec().logprobs.prompt_after && generated.empty()) {
    arrived.score_from =
        *spec().logprobs.prompt_after + static_cast<std::int32_t>(prompt_scores.size());
  }
  return arrived;
}

std::optional<sequence_output> scheduled_sequence::absorb(sequence_result result,
                                                          std::int32_t end) {
  if (leaving == departure_reason::abandoned) {
    return std::nullopt;
  }
  const bool has_reader = !has_ended();
  if (result.not_finite || leaving == departure_reason::failed) {
    auto output = fail({errc::internal, "the model's logits are not finite for this input"});
    return has_reader ? std::optional(std::move(output)) : std::nullopt;
  }
  TROUPE_ENSURE(result.tokens.empty() != (spec().max_tokens > 0 && end >= prefill_tokens));
  std::move(result.prompt_scores.begin(), result.prompt_scores.end(),
            std::back_inserter(prompt_scores));
  if (end < prefill_tokens) {
    return std::nullopt;
  }
  sequence_output output{.id = id,
                         .tokens = std::move(result.tokens),
                         .scores = std::move(result.scores),
                         .prompt_scores = std::exchange(prompt_scores, {}),
                         .cache = cache};
  // Also past the end, since the cache must know all that the state has consumed.
  generated.insert(generated.end(), output.tokens.begin(), output.tokens.end());
  if (!has_reader) {
    return std::nullopt;
  }
  // A worker ends a chain at a stop token, and no chain passes `max_tokens`.
  const std::size_t drafts = std::max<std::size_t>(output.tokens.size(), 1) - 1;
  const bool may_stop =
      !mask || (drafts == 0 ? mask->may_stop : mask->after_drafts.at(drafts - 1).may_stop);
  output.end = end_of(spec(), generated, may_stop);
  mask.reset();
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
