// OpenAI's /v1/completions.

#include <algorithm>
#include <set>

#include "troupe/server/dialects/fields.hpp"
#include "troupe/server/dialects/openai/openai.hpp"

namespace troupe::server {
namespace {

constexpr std::int32_t default_max_tokens = 16;

/// The four parallel lists of a completion's `logprobs`.
class logprob_lists {
public:
  /// `offset` counts the characters of the choice's earlier tokens, and is kept up to date.
  explicit logprob_lists(std::int64_t& offset) : offset_(offset) {}

  void add_unscored(const spelled_token& token) {
    add_token(token);
    logprobs_.null();
    alternatives_.null();
  }

  void add(const std::vector<spelled_score>& scores) {
    for (const auto& score : scores) {
      add_token(score.actual.token);
      logprobs_.value(score.actual.logprob);
      alternatives_.begin_object();
      std::set<std::string> written;  // Of two tokens with one text, the likelier comes first.
      for (const auto& alternative : score.top) {
        if (const auto [text, is_new] = written.insert(token_text(alternative.token)); is_new) {
          alternatives_.field(*text, alternative.logprob);
        }
      }
      alternatives_.end_object();
    }
  }

  void write(json::writer& out) const {
    out.begin_object();
    out.key("tokens").begin_array().raw(tokens_.text()).end_array();
    out.key("token_logprobs").begin_array().raw(logprobs_.text()).end_array();
    out.key("top_logprobs").begin_array().raw(alternatives_.text()).end_array();
    out.key("text_offset").begin_array().raw(offsets_.text()).end_array();
    out.end_object();
  }

private:
  void add_token(const spelled_token& token) {
    tokens_.value(token_text(token));
    offsets_.value(offset_);
    offset_ += std::count_if(token.bytes.begin(), token.bytes.end(),
                             [](unsigned char byte) { return (byte & 0xC0U) != 0x80; });
  }

  std::int64_t& offset_;
  json::writer tokens_;
  json::writer logprobs_;
  json::writer alternatives_;
  json::writer offsets_;
};

class completion_reply final : public openai_reply {
public:
  completion_reply(const json::value& request, const parse_context& context, generation_call& call)
      : openai_reply({"cmpl-", "text_completion", "text_completion"}, request, context, call),
        echo_(request["echo"].boolean_or(false)),
        logprobs_(call.prompts.front().logprobs.output) {}

private:
  void write_delta(std::size_t choice, const generation_delta& delta, event_list& out) override {
    if (!progress(choice).begun || !delta.text.empty() || !delta.scores.empty() || delta.end ||
        returns_token_ids()) {
      auto chunk = begin_chunk(choice);
      write_choice(chunk, choice, delta);
      write_token_ids(chunk, choice, delta);
      out.push_back(end_chunk(chunk, delta.end));
    }
  }

  void write_choice(json::writer& out, std::size_t choice, const generation_delta& delta) override {
    const auto& prompt = prompt_of(choice).prompt;
    const bool with_prompt = echo_ && !progress(choice).begun && !prompt.empty();
    std::string text;
    for (std::size_t index = 0; with_prompt && index < prompt.size(); ++index) {
      text += prompt[index].bytes;
    }
    out.field("text", text.append(delta.text)).key("logprobs");
    if (!logprobs_) {
      out.null();
      return;
    }
    logprob_lists lists(offsets_[choice]);
    if (with_prompt) {
      lists.add_unscored(prompt.front());
    }
    lists.add(delta.prompt_scores);
    lists.add(delta.scores);
    lists.write(out);
  }

  bool echo_;
  bool logprobs_;
  std::map<std::size_t, std::int64_t> offsets_;
};

}  // namespace

generation_call parse_completion(std::string_view body, const parse_context& context) {
  const json::document document(body, context.options.requests.max_json_depth);
  const auto& request = document.root();
  refuse_unsupported(request, {"suffix", "prompt_embeds"});

  generation_call call;
  auto settings = read_openai_sampling(request, {}, context, call);
  if (const auto best_of = request["best_of"];
      best_of.integer_or(1) != 1 && best_of.integer() != settings.samples) {
    best_of.refuse("is not supported unless it is 1 or equals n");
  }
  settings.stop.max_tokens = request["max_tokens"].integer_or(default_max_tokens);
  settings.echo_prompt = request["echo"].boolean_or(false);
  if (const auto logprobs = request["logprobs"]) {
    settings.logprobs = {.output = true, .top = logprobs.integer()};
    if (settings.echo_prompt) {
      settings.logprobs.prompt_after = 0;
    }
  }

  const bool add_special_tokens = request["add_special_tokens"].boolean_or(true);
  for (auto& each : read_prompts(request["prompt"], context).items) {
    if (auto* text = std::get_if<text_prompt>(&each)) {
      text->add_special_tokens = add_special_tokens;
    }
    call.prompts.emplace_back(settings).prompt = std::move(each);
  }
  call.field_names["top_logprobs"] = "logprobs";
  call.reply = std::make_unique<completion_reply>(request, context, call);
  return call;
}

}  // namespace troupe::server
