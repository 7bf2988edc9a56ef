#include "troupe/actors/tokenizer/stream/sample_decoder.hpp"

#include <algorithm>
#include <utility>

#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {

decoding_rules::decoding_rules(const generate_request& request, const encoded_prompt& prompt)
    : stop(request.stop),
      owner{request.tenant, request.cache_salt},
      skip_special_tokens(request.skip_special_tokens),
      reply(prompt.reply) {
  if (prompt.grammar && prompt.grammar->answer) {
    stop.strings.clear();
    stop.shared_strings = nullptr;
    stop.keep_stop_text = false;
  }
}

sample_decoder::sample_decoder(const model_tokenizer& model, const decoding_rules& rules)
    : model_(model),
      rules_(rules),
      parser_(model.markup().make_parser(rules.reply)),
      stops_(rules.stop) {}

void sample_decoder::read(const sequence_output& output, generation_delta& delta) {
  TROUPE_ENSURE(!ended_);
  delta.cache = cache_ = output.cache;
  if (output.end && output.end->reason == finish_reason::failed) {
    finish(*output.end, delta);
    return;
  }
  for (const auto& score : output.prompt_scores) {
    delta.prompt_scores.push_back(model_.spell(score));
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
  if (end.reason == finish_reason::stop && !written_.tool_calls.empty() &&
      std::ranges::all_of(written_.tool_calls, json::is_object, &tool_call::arguments)) {
    end.reason = finish_reason::tool_calls;
    if (!end.stop_string) {  // Or the tokens would say more than the client has seen.
      model_.written_calls().remember(rules_.owner, rules_.reply.tools, std::move(written_));
    }
  }
  delta.cache = cache_;
  delta.end = std::move(end);
}

void sample_decoder::read_token(token_id token, bool is_stop_token, generation_delta& delta) {
  delta.tokens.push_back(token);
  ++token_count_;
  const bool was_reasoning = parser_ && parser_->is_reasoning();
  if (rules_.reply.parse_tool_calls && !is_stop_token) {
    written_.generated_tokens.push_back(token);
  }
  const bool is_hidden = is_stop_token && !rules_.stop.keep_stop_text;
  if (parser_ && parser_->is_marker(token) && !is_hidden) {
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
  if (!rules_.reply.parse_tool_calls) {
    return;
  }
  written_.reasoning += parsed.reasoning;
  written_.content += parsed.text;
  for (const auto& call : parsed.tool_calls) {
    if (!call.id.empty()) {
      written_.tool_calls.push_back({call.id, call.name});
    }
    written_.tool_calls.back().arguments += call.arguments;
  }
}

}  // namespace troupe::tokenizer
