#include "troupe/actors/tokenizer/stream/request_stream.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

namespace troupe::tokenizer {

request_stream::request_stream(request_id id, sequence_id first_sequence,
                               const generate_request& request, const encoded_prompt& prompt,
                               const model_tokenizer& model, std::int32_t max_unread_tokens)
    : id_(id),
      first_sequence_(first_sequence),
      rules_(request, prompt),
      window_(request.window),
      token_weight_(1 + request.logprobs.top / 8),
      max_unread_tokens_(max_unread_tokens),
      unsent_ends_(request.samples) {
  samples_.reserve(request.samples);
  for (std::int32_t index = 0; index < request.samples; ++index) {
    samples_.push_back({sample_decoder(model, rules_)});
  }
}

bool request_stream::owns(sequence_id sequence) const {
  return sequence >= first_sequence_ &&
         sequence.value() - first_sequence_.value() < samples_.size();
}

void request_stream::read(const sequence_output& output, stream_effects& effects) {
  const auto index = output.id.value() - first_sequence_.value();
  auto& decoder = samples_.at(index).decoder;
  if (decoder.ended()) {
    return;
  }
  auto& delta = unsent_delta(index);
  const auto held = std::ssize(delta.tokens);
  decoder.read(output, delta);
  unread_tokens_ += std::ssize(delta.tokens) - held;
  if (decoder.ended() && !output.end) {
    effects.dropped.push_back(output.id);
  }
  if (output.end && output.end->error && output.end->error->code == errc::worker_failed) {
    abort(*output.end, effects);  // Each other sample would cost as many restarts.
    return;
  }
  send_while_window_is_open(effects);
  if (unread_tokens_ * token_weight_ > max_unread_tokens_) {
    const auto message = fmt::format("the client left more than {} tokens unread",
                                     max_unread_tokens_ / token_weight_);
    abort({.reason = finish_reason::failed, .error = error{errc::slow_reader, message}}, effects);
  }
}

void request_stream::acknowledge(std::int32_t count, stream_effects& effects) {
  unacknowledged_ -= std::clamp<std::int64_t>(count, 0, unacknowledged_);
  send_while_window_is_open(effects);
}

void request_stream::abort(const generation_end& end, stream_effects& effects) {
  for (std::size_t index = 0; index < samples_.size(); ++index) {
    if (auto& decoder = samples_[index].decoder; !decoder.ended()) {
      decoder.finish(end, unsent_delta(index));
      effects.dropped.emplace_back(first_sequence_.value() + index);
    }
  }
  window_.reset();
  send_while_window_is_open(effects);
}

generation_delta& request_stream::unsent_delta(std::size_t index) {
  auto& unsent = samples_[index].unsent;
  if (!unsent) {
    unsent = {.request = id_, .sample = static_cast<std::int32_t>(index)};
    waiting_.push_back(index);
  }
  return *unsent;
}

void request_stream::send_while_window_is_open(stream_effects& effects) {
  while (!waiting_.empty() && (!window_ || unacknowledged_ < *window_)) {
    auto delta = *std::exchange(samples_[waiting_.front()].unsent, std::nullopt);
    waiting_.pop_front();
    ++unacknowledged_;
    unread_tokens_ -= std::ssize(delta.tokens);
    unsent_ends_ -= delta.end ? 1 : 0;
    effects.deltas.push_back(std::move(delta));
  }
}

}  // namespace troupe::tokenizer
