// Leads replies through their grammars, in this process.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <random>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/grammar/grammar_compiler.hpp"

namespace troupe::tokenizer::test {

inline bool allows(const next_mask& mask, token_id token) {
  return !mask.allowed.empty() && (mask.allowed[token / 32] >> token % 32 & 1U) != 0;
}

inline reply_grammar answer_of(grammar_kind kind, std::string text, bool strict = true) {
  return {std::make_shared<output_grammar>(output_grammar{kind, std::move(text), strict})};
}

class grammar_walk {
public:
  explicit grammar_walk(const reply_grammar& wanted, const model_tokenizer& model = demo())
      : model_(model) {
    static std::map<std::pair<const model_tokenizer*, marker_view>, grammar_compiler> compilers;
    const auto view = view_for(wanted);
    guide_ = compilers.try_emplace({&model, view}, model, view).first->second.compile(wanted);
  }

  /// The mask after `script`, unless a mask forbids one of its tokens.
  std::optional<next_mask> after(const tokens& script, const guided_request& rules = {}) {
    auto mask = guide_->advance({.started = {rules}}).at(0);
    for (const token_id token : script) {
      if (!allows(mask, token)) {
        return std::nullopt;
      }
      mask = guide_->advance({.steps = {{.tokens = {token}}}}).at(0);
    }
    return mask;
  }

  grammar_guide& guide() { return *guide_; }

  bool admits(std::string_view reply) {
    const auto mask = after(encode(reply, model_));
    return mask && mask->may_stop;
  }

  /// A whole reply of random tokens. Half of them are among `favourites`, where one is allowed.
  std::optional<tokens> random_reply(std::mt19937& random, const tokens& favourites) {
    tokens reply;
    for (auto mask = guide_->advance({.started = {{}}}).at(0); reply.size() < 400;) {
      tokens options;
      for (token_id token = 0; token < model_.vocab_size(); ++token) {
        options.insert(options.end(), allows(mask, token) ? 1 : 0, token);
      }
      TROUPE_ENSURE(!options.empty());
      auto liked = favourites;
      std::erase_if(liked, [&](token_id token) { return !allows(mask, token); });
      const auto& from = liked.empty() || random() % 2 == 0 ? options : liked;
      const token_id token = from[random() % from.size()];
      if (std::ranges::count(model_.stop_tokens(), token) > 0) {
        return reply;
      }
      reply.push_back(token);
      mask = guide_->advance({.steps = {{.tokens = {token}}}}).at(0);
    }
    return std::nullopt;
  }

private:
  const model_tokenizer& model_;
  std::unique_ptr<grammar_guide> guide_;
};

}  // namespace troupe::tokenizer::test
