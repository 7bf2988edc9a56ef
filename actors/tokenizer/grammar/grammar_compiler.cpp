#include "troupe/actors/tokenizer/grammar/grammar_compiler.hpp"

#include <algorithm>
#include <map>
#include <stdexcept>

#include <xgrammar/xgrammar.h>

#include "troupe/actors/tokenizer/grammar/reply_ebnf.hpp"
#include "troupe/actors/tokenizer/grammar/string_limits.hpp"
#include "troupe/actors/tokenizer/schema/json_syntax_rules.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::tokenizer {
namespace {

/// An error may quote all of a grammar.
constexpr std::size_t max_error_bytes = 400;

bool allows_any(const mask_words& mask) {
  return std::ranges::any_of(mask, [](std::uint32_t word) { return word != 0; });
}

xgrammar::TokenizerInfo describe(const model_tokenizer& model, marker_view view) {
  std::vector<std::string> spellings;
  for (token_id token = 0; token < model.vocab_size(); ++token) {
    const auto& entry = model.words()[token];
    const bool is_sealed =
        entry.kind == token_kind::special || (entry.is_marker() && view == marker_view::sealed);
    spellings.push_back(is_sealed ? "\xFF" + entry.bytes : entry.bytes);  // UTF-8 has no such byte.
  }
  spellings.insert(spellings.end(), schema::length_flags, "\xFF");
  return {spellings, xgrammar::VocabType::RAW, std::ssize(spellings), model.stop_tokens()};
}

xgrammar::Grammar read_notation(const output_grammar& answer,
                                const xgrammar::TokenizerInfo& words) {
  if (answer.kind == grammar_kind::ebnf) {
    return xgrammar::Grammar::FromEBNF(answer.text);
  }
  auto read = xgrammar::Grammar::FromStructuralTag(answer.text, words);
  if (const auto* fault = std::get_if<xgrammar::StructuralTagError>(&read)) {
    throw std::runtime_error(std::visit([](const auto& held) { return held.what(); }, *fault));
  }
  return std::get<xgrammar::Grammar>(std::move(read));
}

class matcher_guide final : public grammar_guide {
public:
  matcher_guide(const model_tokenizer& model, const xgrammar::CompiledGrammar& grammar,
                const string_limits& strings, std::vector<std::int64_t> flagged_limits)
      : model_(model),
        grammar_(grammar),
        strings_(strings),
        flagged_limits_(std::move(flagged_limits)) {}

  std::vector<next_mask> advance(const grammar_work& work) override {
    std::vector<next_mask> masks;
    for (const auto& started : work.started) {
      auto& [rules, samples] = requests_[started.id] = {started};
      for (std::int32_t index = 0; index < started.samples; ++index) {
        samples.push_back(
            {sequence_id(started.id.value() + index), xgrammar::GrammarMatcher(grammar_)});
        masks.push_back(masks_for(samples.back(), rules, {}));
      }
    }
    for (const auto& [id, tokens, drafts] : work.steps) {
      auto& [rules, samples] = std::prev(requests_.upper_bound(request_id(id.value())))->second;
      sample& moved = samples.at(id.value() - rules.id.value());
      for (std::size_t index = 0; index < tokens.size(); ++index) {
        if (index > 0) {
          mask_for(moved, rules);  // Filling a mask is what notes the limits that hold at a place.
        }
        accept(moved, tokens[index]);
      }
      masks.push_back(masks_for(moved, rules, drafts));
    }
    for (const request_id ended : work.ended) {
      requests_.erase(ended);
    }
    return masks;
  }

private:
  struct sample {
    sequence_id id;
    xgrammar::GrammarMatcher matcher;
    std::int32_t generated = 0;
    string_counter string;
  };

  struct request {
    guided_request rules;
    std::vector<sample> samples;
  };

  void accept(sample& moved, token_id token) const {
    TROUPE_ENSURE(moved.matcher.AcceptToken(token));
    moved.string.read(model_.words()[token].bytes);
    ++moved.generated;
  }

  next_mask masks_for(sample& next, const guided_request& rules,
                      std::span<const token_id> drafts) const {
    auto forced = rules.wants_forced_tokens ? forced_tokens(next) : std::vector<token_id>{};
    next_mask masks = mask_for(next, rules);
    masks.forced = std::move(forced);
    masks.after_drafts = walk_drafts(next, rules, masks.allowed, drafts);
    return masks;
  }

  /// Without the last one, which the text after it could lengthen. The build bounds xgrammar's
  /// search.
  std::vector<token_id> forced_tokens(sample& next) const {
    token_buffer encoded;
    model_.encoder().encode_plain(next.matcher.FindJumpForwardString(), encoded);
    encoded.tokens.resize(std::max<std::size_t>(encoded.tokens.size(), 1) - 1);
    return std::move(encoded.tokens);
  }

  /// Goes along the drafts for as long as the grammar allows them, and comes back.
  std::vector<draft_mask> walk_drafts(sample& next, const guided_request& rules,
                                      const mask_words& first,
                                      std::span<const token_id> drafts) const {
    const auto is_stop = [&](token_id token) {
      return std::ranges::count(model_.stop_tokens(), token) +
                 std::ranges::count(rules.stop_tokens, token) >
             0;
    };
    const string_counter string = next.string;
    std::vector<draft_mask> masks;
    for (const token_id draft : drafts) {
      const mask_words& allowed = masks.empty() ? first : masks.back().allowed;
      if (allowed.empty() || !is_allowed(allowed, draft) || is_stop(draft)) {
        break;
      }
      accept(next, draft);
      next_mask after = mask_for(next, rules);
      masks.push_back({draft, std::move(after.allowed), after.may_stop});
    }
    if (const auto walked = static_cast<std::int32_t>(masks.size()); walked > 0) {
      next.matcher.Rollback(walked);
      next.generated -= walked;
      next.string = string;
      mask_for(next, rules);  // A rollback forgets the limits that this place's mask had noted.
    }
    std::erase_if(masks, [](const draft_mask& mask) { return mask.allowed.empty(); });  // The last.
    return masks;
  }

  /// The grammar wins: nothing stops a reply that is not whole, and one that can only stop does.
  next_mask mask_for(sample& next, const guided_request& rules) const {
    const token_id size = model_.vocab_size();
    mask_words allowed(xgrammar::GetBitmaskSize(size + schema::length_flags));
    auto words = std::ssize(allowed);
    DLTensor tensor{allowed.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words};
    next.matcher.FillNextTokenBitmask(&tensor);
    strings_.restrict(allowed, flagged_limits_, next.string);
    for (token_id flag = size; flag % 32 != 0; ++flag) {
      set_allowed(allowed, flag, false);
    }
    allowed.resize(xgrammar::GetBitmaskSize(size));
    for (const token_id token : model_.stop_tokens()) {
      set_allowed(allowed, token, false);
    }
    const bool must_stop = !allows_any(allowed);
    const bool may_stop =
        next.matcher.IsCompleted() && (must_stop || next.generated >= rules.min_tokens);
    if (may_stop) {
      for (const token_id token : model_.stop_tokens()) {
        set_allowed(allowed, token, must_stop || !rules.ignore_eos);
      }
      for (const token_id token : rules.stop_tokens) {
        set_allowed(allowed, token, true);
      }
    }
    if (!allows_any(allowed)) {
      allowed.clear();
    }
    return {next.id, next.generated, std::move(allowed), may_stop};
  }

  const model_tokenizer& model_;
  xgrammar::CompiledGrammar grammar_;
  const string_limits& strings_;
  std::vector<std::int64_t> flagged_limits_;
  std::map<request_id, request> requests_;
};

}  // namespace

marker_view view_for(const reply_grammar& wanted) {
  return wanted.answer && is_in_xgrammars_notation(*wanted.answer) ? marker_view::spelled
                                                                   : marker_view::sealed;
}

struct grammar_compiler::library {
  xgrammar::TokenizerInfo words;
  string_limits strings;
  /// It works out the mask for a place in a grammar when a sequence first gets there. Doing that
  /// for all places ahead can take minutes. Grammars with a rule in common share its masks.
  xgrammar::GrammarCompiler compiler{words, /*max_threads=*/1, /*cache_enabled=*/true,
                                     /*max_memory_bytes=*/-1, /*enable_dynamic_compilation=*/true};
};

grammar_compiler::grammar_compiler(const model_tokenizer& model, marker_view view)
    : model_(model),
      library_(new library{describe(model, view), {model.words(), model.vocab_size()}}) {
  // The inside of a JSON string is the dearest place, and nearly every schema has it.
  const output_grammar any_string{.text = R"({"type": "string"})"};
  compile({std::make_shared<output_grammar>(any_string)})
      ->advance(
          {.started = {{}}, .steps = {{.tokens = {model.words().find_ordinary("\"").value()}}}});
}

grammar_compiler::~grammar_compiler() = default;

std::unique_ptr<grammar_guide> grammar_compiler::compile(const reply_grammar& wanted) {
  using xgrammar::Grammar;
  const auto ebnf = write_reply_ebnf(wanted, model_.markup(), model_.vocab_size());
  try {
    std::vector<Grammar> bodies;
    if (view_for(wanted) == marker_view::spelled) {
      bodies.push_back(read_notation(*wanted.answer, library_->words));
    }
    if (!ebnf.answer.empty()) {
      bodies.push_back(Grammar::FromEBNF(ebnf.answer));
    }
    if (wanted.answer && !ebnf.answer_header.empty()) {
      bodies.back() = Grammar::Concat({Grammar::FromEBNF(ebnf.answer_header), bodies.back()});
    }
    if (!ebnf.calls.empty()) {
      bodies.push_back(Grammar::FromEBNF(ebnf.calls));
    }
    auto whole = bodies.size() == 1 ? bodies.front() : Grammar::Union(bodies);
    if (!ebnf.thinking.empty()) {
      whole = Grammar::Concat({Grammar::FromEBNF(ebnf.thinking), whole});
    }
    auto guide = std::make_unique<matcher_guide>(model_, library_->compiler.CompileGrammar(whole),
                                                 library_->strings, ebnf.flagged_limits);
    if (guide->advance({.started = {{}}, .ended = {{}}}).front().allowed.empty()) {
      throw std::runtime_error("no answer fits it");
    }
    return guide;
  } catch (const std::runtime_error& fault) {
    const auto reason = to_valid_utf8(std::string_view(fault.what()).substr(0, max_error_bytes));
    throw failure(errc::invalid_request, "the grammar is not valid: " + reason, field_of(wanted));
  }
}

}  // namespace troupe::tokenizer
