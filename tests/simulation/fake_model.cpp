#include "troupe/tests/simulation/fake_model.hpp"

#include <algorithm>
#include <utility>

namespace troupe::simulation {
namespace {

bool contains(const std::vector<token_id>& tokens, token_id token) {
  return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
}

bool same_score(const token_score& left, const token_score& right) {
  return left.actual.token == right.actual.token && left.actual.logprob == right.actual.logprob;
}

sequence_output failed(sequence_id id) {
  return {.id = id, .end = generation_end{.reason = finish_reason::failed}};
}

}  // namespace

token_score score_of(word logits, token_id token) {
  return {.actual = {token, -static_cast<float>(mix(logits, token) >> 40U)}};
}

std::uint32_t mask_at(std::int32_t position) {
  return static_cast<std::uint32_t>(mix(position, 0)) | 0b111U;  // More than can be banned.
}

next_mask fake_mask(sequence_id id, std::int64_t prompt_tokens, std::size_t generated,
                    std::span<const token_id> drafts) {
  auto position = static_cast<std::int32_t>(prompt_tokens + generated);
  next_mask mask{.id = id,
                 .generated = static_cast<std::int32_t>(generated),
                 .allowed = {mask_at(position)},
                 .may_stop = true};
  for (const token_id draft : drafts) {
    if (draft >= vocabulary || (mask_at(position) >> draft & 1U) == 0) {
      break;
    }
    mask.after_drafts.push_back({draft, {mask_at(++position)}, true});
  }
  return mask;
}

bool fake_sampler::is_stop(token_id token) const {
  return contains(setup_.stop_tokens, token);
}

fake_sampler::fake_sampler(seat_setup setup) : setup_(std::move(setup)) {
  for (const token_id token : setup_.history) {
    penalties_ = mix(penalties_, token);
  }
}

token_id fake_sampler::sample(word logits, std::int32_t position, std::uint32_t allowed) {
  const word random = mix(setup_.sampling.seed.value_or(0), position);
  const word penalties =
      setup_.sampling.has_penalties() ? mix(penalties_, setup_.prompt_tokens) : 0;
  auto token = static_cast<token_id>((mix(mix(logits, random), penalties) >> 32U) % vocabulary);
  while ((allowed >> token & 1U) == 0 ||
         (position < setup_.banned_until && contains(setup_.stop_tokens, token))) {
    token = (token + 1) % vocabulary;
  }
  penalties_ = mix(penalties_, token);
  last_ = token;
  return token;
}

std::vector<sequence_output> run_cold(sequence_id id, const sequence_spec& spec, bool has_state) {
  const auto prompt_tokens = static_cast<std::int32_t>(spec.prompt.size());
  fake_pass pass{.has_state = has_state};
  sequence_output next{.id = id};
  for (const token_id token : spec.prompt) {
    if (pass.position > spec.logprobs.prompt_after.value_or(prompt_tokens)) {
      if (!pass.has_finite_logits) {
        return {failed(id)};
      }
      next.prompt_scores.push_back(score_of(pass.logits(), token));
    }
    pass.consume(token);
  }
  if (spec.max_tokens == 0) {
    next.end = {.reason = finish_reason::length};
    return {next};
  }

  fake_sampler sampler({.sampling = spec.sampling,
                        .banned_until = prompt_tokens + spec.min_tokens,
                        .stop_tokens = spec.stop_tokens,
                        .history = spec.prompt,
                        .prompt_tokens = prompt_tokens});
  std::vector<sequence_output> outputs;
  while (outputs.empty() || !outputs.back().end) {
    if (!pass.has_finite_logits) {
      outputs.push_back(failed(id));
      break;
    }
    const token_id token =
        sampler.sample(pass.logits(), pass.position, spec.masked ? mask_at(pass.position) : ~0U);
    next.tokens = {token};
    if (spec.logprobs.output) {
      next.scores = {score_of(pass.logits(), token)};
    }
    if (contains(spec.stop_tokens, token)) {
      next.end = {.reason = finish_reason::stop, .stop_token = token};
    } else if (std::ssize(outputs) + 1 == spec.max_tokens) {
      next.end = {.reason = finish_reason::length};
    }
    outputs.push_back(std::exchange(next, {.id = id}));
    pass.consume(token);
  }
  return outputs;
}

bool same_output(const sequence_output& left, const sequence_output& right) {
  const bool same_end = left.end && right.end ? left.end->reason == right.end->reason &&
                                                    left.end->stop_token == right.end->stop_token
                                              : !left.end && !right.end;
  return left.id == right.id && left.tokens == right.tokens && same_end &&
         std::ranges::equal(left.scores, right.scores, same_score) &&
         std::ranges::equal(left.prompt_scores, right.prompt_scores, same_score);
}

}  // namespace troupe::simulation
