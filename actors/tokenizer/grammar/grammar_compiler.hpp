// Troupe's use of xgrammar: from a reply's grammar to the masks of its tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/protocol/inner/grammar.hpp"

namespace troupe::tokenizer {

/// Whether a token that was added to the vocabulary by name, such as `<tool_call>`, counts as the
/// text that it spells. Special tokens never do, since a reply does not show them.
enum class marker_view : std::uint8_t {
  sealed,   ///< Only a rule that names its id admits it, so it cannot stand inside a JSON string.
  spelled,  ///< For a client's own EBNF or structural tag, which names markers by their text.
};

marker_view view_for(const reply_grammar& wanted);

/// The request's field to blame for a grammar.
inline const char* field_of(const reply_grammar& wanted) {
  return wanted.answer ? "grammar" : "tools";
}

/// The sequences that follow one grammar, each at its own place in it.
class grammar_guide {
public:
  virtual ~grammar_guide() = default;

  /// Ignores `work.compile`. Throws if a token was not in its mask.
  virtual std::vector<next_mask> advance(const grammar_work& work) = 0;
};

/// Neither its time nor its memory has a bound, so a client's grammar belongs in a
/// `grammar_process`.
class grammar_compiler {
public:
  /// `model` has a vocabulary, and outlives this and its guides.
  grammar_compiler(const model_tokenizer& model, marker_view view);
  ~grammar_compiler();

  /// Throws `failure` for a grammar that is malformed, admits nothing, or cannot be enforced.
  std::unique_ptr<grammar_guide> compile(const reply_grammar& wanted);

private:
  struct library;

  const model_tokenizer& model_;
  std::unique_ptr<library> library_;
};

}  // namespace troupe::tokenizer
