#include "troupe/actors/tokenizer/stream/sample_decoder.hpp"

#include <algorithm>
#include <utility>

#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {
namespace {

bool is_json_object(std::string_view text) {
  return trim_start(text).starts_with('{') &&
         json::describe_syntax_error(json::without_lone_surrogates(json::standard_json(text)))
             .empty();
}

}  // namespace

decoding_rules::decoding_rules(const generate_request& request, const encoded_prompt& prompt)
    : stop(request.stop),
      skip_special_tokens(request.skip_special_tokens),
      scores_output(request.logprobs.output),
      prompt_tokens(static_cast<std::int32_t>(prompt.tokens.size())),
      reply(prompt.reply) {}

sample_decoder::sample_decoder(const model_tokenizer& model, const decoding_rules& rules)
    : model_(model), rules_(rules), parser_(model.make_parser(rules.reply)), stops_(rules.stop) {}

void sample_decoder::read(const sequence_output& output, generation_delta& delta) {
  TROUPE_ENSURE(!ended_);
  // To the scheduler the forced tokens are prompt; to the client they are output.
  cache_ = {std::min(output.cache.cached_tokens, rules_.prompt_tokens),
            std::min(output.cache.matched_tokens, rules_.prompt_tokens), output.cache.preemptions};
  delta.cache = cache_;
  if (output.end && output.end->reason == finish_reason::failed) {
    finish(*output.end, delta);
    return;
  }
  if (!std::exchange(started_, true)) {
    read_prompt(output, delta);
  }
  // A stop string may end the sample before the step's last token.
  std::size_t index = 0;
  for (; index < output.tokens.size() && (index == 0 || !stops_.found()); ++index) {
    const bool is_last = index + 1 == output.tokens.size();
    read_token(output.tokens[index], is_last && output.end && output.end->stop_token, delta);
    if (!output.scores.empty()) {
      delta.scores.push_back(model_.spell(output.scores[index]));
    }
  }
  if (output.end && index == output.tokens.size()) {
    finish(*output.end, delta);
  } else if (stops_.found()) {
    finish({}, delta);
  }
}

void sample_decoder::finish(generation_end end, generation_delta& delta) {
  TROUPE_ENSURE(!std::exchange(ended_, true));
  read_text(characters_.flush(), delta);
  if (parser_) {
    generation_delta parsed;
    end.reason == finish_reason::stop ? parser_->read_end(parsed) : parser_->read_cut(parsed);
    add_parsed(parsed, delta);
  }
  add_text(delta, stops_.flush());
  if (stops_.found()) {
    end = {
        .reason = finish_reason::stop, .stop_token = end.stop_token, .stop_string = stops_.found()};
  }
  // This reason tells a client to run the calls.
  if (end.reason == finish_reason::stop && !arguments_.empty() &&
      std::ranges::all_of(arguments_, is_json_object)) {
    end.reason = finish_reason::tool_calls;
  }
  delta.cache = cache_;
  delta.end = std::move(end);
}

void sample_decoder::read_prompt(const sequence_output& output, generation_delta& delta) {
  const auto& forced = rules_.reply.forced_tokens;
  for (const auto token : forced) {
    read_token(token, false, delta);
  }
  const auto& scores = output.prompt_scores;
  const auto first_forced = scores.size() - std::min(scores.size(), forced.size());
  for (std::size_t index = 0; index < scores.size(); ++index) {
    if (index < first_forced) {
      delta.prompt_scores.push_back(model_.spell(scores[index]));
    } else if (rules_.scores_output) {
      delta.scores.push_back(model_.spell(scores[index]));
    }
  }
}

void sample_decoder::read_token(token_id token, bool is_stop_token, generation_delta& delta) {
  delta.tokens.push_back(token);
  ++token_count_;
  const bool was_reasoning = parser_ && parser_->is_reasoning();
  // The marker that ends a reply after one call is part of that call.
  const bool is_hidden = is_stop_token && !rules_.stop.keep_stop_text;
  if (parser_ && parser_->is_marker(token) &&
      (!is_hidden || std::ranges::count(rules_.reply.stop_tokens, token) > 0)) {
    read_text(characters_.flush(), delta);
    generation_delta parsed;
    parser_->read_marker(token, parsed);
    add_parsed(parsed, delta);
    add_text(delta, stops_.flush());
  } else if (!is_hidden) {
    read_text(characters_.push(model_.shown_bytes(token, rules_.skip_special_tokens)), delta);
  }
  delta.reasoning_tokens += was_reasoning || (parser_ && parser_->is_reasoning()) ? 1 : 0;
}

void sample_decoder::read_text(std::string_view text, generation_delta& delta) {
  generation_delta parsed;
  parser_ ? parser_->read_text(text, parsed) : add_text(parsed, text);
  add_parsed(parsed, delta);
}

void sample_decoder::add_parsed(const generation_delta& parsed, generation_delta& delta) {
  for (const auto& part : parts_of(parsed)) {
    if (part.kind == part_kind::text) {
      add_text(delta, stops_.push(part.text, token_count_ >= rules_.stop.min_tokens));
    } else {
      add_part(delta, part);
    }
  }
  for (const auto& call : parsed.tool_calls) {
    arguments_.resize(call.index + 1);
    arguments_.back() += call.arguments;
  }
}

}  // namespace troupe::tokenizer
