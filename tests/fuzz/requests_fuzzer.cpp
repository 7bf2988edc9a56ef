// The input is a route, a line end, and a body. A request that is accepted goes on through the
// tokenizer and gets a short reply from its own prompt; all that a client would receive must be
// JSON.
#include <string>
#include <utility>
#include <vector>

#include <simdjson.h>

#include "demo_tokenizer.hpp"
#include "fuzz_target.hpp"
#include "troupe/actors/tokenizer/request/sequence_specs.hpp"
#include "troupe/actors/tokenizer/request/validation.hpp"
#include "troupe/actors/tokenizer/stream/request_stream.hpp"
#include "troupe/server/dialects/anthropic/messages.hpp"
#include "troupe/server/dialects/openai/responses.hpp"
#include "troupe/server/dialects/sglang/control.hpp"

namespace troupe::fuzz {
namespace {

using namespace server;
using namespace tokenizer;

constexpr std::int32_t context_length = 512;
constexpr std::int32_t most_reply_tokens = 4;

/// Small batches keep each run short.
const parse_context& context() {
  static const server_options options{.engine = {.max_samples = 3},
                                      .requests = {.max_batch_size = 3}};
  static const model_info model{.vocab_size = demo_tokenizer().vocab_size(),
                                .context_length = context_length,
                                .has_tokenizer = true};
  static const parse_context both{options, model};
  return both;
}

void check_json(const std::string& text) {
  static simdjson::dom::parser parser;
  TROUPE_ENSURE(text == "[DONE]" || parser.parse(text).error() == simdjson::SUCCESS);
}

/// Plays the scheduler: the reply repeats the prompt.
void run_sequence(sequence_id id, const sequence_spec& spec, request_stream& stream,
                  stream_effects& effects) {
  const auto length = std::ssize(spec.prompt);
  TROUPE_ENSURE(length > 0 && spec.max_tokens >= 0 && length + spec.max_tokens <= context_length);
  const auto score = [&](token_id token) {
    return token_score{{token, -1}, {std::min<std::size_t>(spec.logprobs.top, 2), {token, -2}}};
  };
  sequence_output output{id};
  for (auto index = spec.logprobs.prompt_after.value_or(length - 1) + 1; index < length; ++index) {
    output.prompt_scores.push_back(score(spec.prompt[index]));
  }
  for (std::int32_t index = 0; index < std::min(spec.max_tokens, most_reply_tokens); ++index) {
    output.tokens = {spec.prompt[index % length]};
    if (spec.logprobs.output) {
      output.scores = {score(output.tokens.front())};
    }
    stream.read(std::exchange(output, {id}), effects);
  }
  output.end = generation_end{finish_reason::length};
  stream.read(output, effects);
}

/// Plays the tokenizer actor.
generation_accepted run_request(generate_request& request, stream_effects& effects) {
  const auto& model = demo_tokenizer();
  const auto& limits = context().options.engine;
  check_parameters(request, limits, model.vocab_size(), true);
  request.sampling.seed = 0;
  auto prompt = model.encode({request.prompt, encoding_limit(context_length), request.grammar});
  const auto max_tokens = fit_to_context(request.stop, context_length, prompt);
  request_stream stream({}, {}, request, prompt, model, limits.max_unread_tokens);
  const auto submission = make_submission(request, prompt, max_tokens, {}, model);
  for (std::size_t sample = 0; sample < submission.seeds.size(); ++sample) {
    run_sequence(sequence_id{sample}, submission.spec, stream, effects);
  }
  stream.abort({finish_reason::cancelled}, effects);
  generation_accepted accepted{.prompt_tokens = static_cast<std::int32_t>(prompt.tokens.size())};
  if (request.echo_prompt) {
    for (const auto token : prompt.tokens) {
      accepted.prompt.push_back(model.spell(token));
    }
  }
  return accepted;
}

void answer(generation_call call) {
  const auto samples = call.prompts.at(0).samples;
  std::vector<generation_accepted> accepted;
  std::vector<std::pair<std::size_t, generation_delta>> deltas;
  for (auto& request : call.prompts) {
    TROUPE_ENSURE(request.samples == samples);
    stream_effects effects;
    accepted.push_back(run_request(request, effects));
    for (auto& delta : effects.deltas) {
      deltas.emplace_back((accepted.size() - 1) * samples + delta.sample, std::move(delta));
    }
  }
  call.reply->accept(std::move(accepted), samples);
  choice_deltas finished;
  for (const auto& [choice, delta] : deltas) {
    merge(finished[choice], delta);
    for (const auto& each : call.stream ? call.reply->stream({{choice, delta}}) : event_list()) {
      check_json(each.data);
    }
  }
  if (!call.stream) {
    check_json(call.reply->whole(finished));
  }
}

void serve(std::string_view route, std::string_view body) {
  if (route == "chat") {
    answer(parse_chat_completion(body, context()));
  } else if (route == "completions") {
    answer(parse_completion(body, context()));
  } else if (route == "generate") {
    answer(parse_generate(body, context()));
  } else if (route == "responses") {
    answer(parse_response_request(body, context()).call);
  } else if (route == "messages") {
    answer(parse_message(body, context()));
  } else if (route == "count_tokens") {
    demo_tokenizer().encode({parse_token_count(body, context()).items.at(0).prompt});
  } else if (route == "socket") {
    auto message = parse_socket_message(body, context());
    if (auto* request = std::get_if<response_request>(&message.content)) {
      answer(std::move(request->call));
    } else if (const auto* refusal = std::get_if<api_error>(&message.content)) {
      check_json(socket_error_event(*refusal, message.stream_id));
    }
  } else if (route == "tokenize") {
    for (const auto& item : parse_tokenize(body, context()).items) {
      demo_tokenizer().encode({item.prompt});
    }
  } else if (route == "detokenize") {
    for (const auto& item : parse_detokenize(body, context()).items) {
      demo_tokenizer().decode(item);
    }
  } else if (route == "abort") {
    parse_abort(body, context());
  }
}

void check_request(std::string_view input) {
  const auto route = take_until('\n', input);
  try {
    serve(route, input);
  } catch (const failure& refusal) {
    const auto reported = to_api_error(refusal.to_error());
    if (reported.status >= 500) {
      throw;
    }
    check_json(error_body(reported));
    check_json(anthropic_error_body(reported));
  }
}

}  // namespace
}  // namespace troupe::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  troupe::fuzz::check_request(troupe::fuzz::as_text(data, size));
  return 0;
}
