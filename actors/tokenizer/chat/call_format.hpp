// How a model family writes tool calls. Its template renders past ones; this is the rest.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/chat/reply_parser.hpp"
#include "troupe/actors/tokenizer/schema/rule_set.hpp"
#include "troupe/actors/tokenizer/text/vocabulary.hpp"
#include "troupe/protocol/inner/encoding.hpp"

namespace troupe::schema {
class schema_rules;
}

namespace troupe::tokenizer {

inline constexpr std::string_view think_begin = "<think>";
inline constexpr std::string_view think_end = "</think>";

struct marker_pair {
  token_id begin = 0;
  token_id end = 0;

  bool are_tokens() const { return begin >= 0; }
};

/// Stands for the markers of thinking in a vocabulary that spells them with ordinary tokens.
inline constexpr marker_pair spelled_think_markers{-1, -2};

struct callable_tool {
  std::string name;
  schema::rule arguments;
};

struct call_demand {
  bool may_talk = false;  ///< Text may stand around the calls, or in their place.
  bool is_one_call = false;
};

/// It may be used from several threads.
class call_format {
public:
  virtual ~call_format() = default;

  /// Whether the template takes tools with their keys sorted, calls with native ids, and arguments
  /// as JSON text. Otherwise tools and ids stay as they are, and arguments are a dict.
  virtual bool has_kimi_conventions() const { return false; }

  /// The markers around one call, and then those around several. There may be none.
  virtual std::vector<marker_pair> brackets() const = 0;

  /// The markers without which no call is read. There may be none.
  virtual std::vector<token_id> openers() const = 0;

  // Grammars. With `reply_rules::has_exact_calls`, the parser reads just what the first two admit.

  /// By default they are a JSON object.
  virtual schema::rule write_arguments(schema::rule_set& rules, schema::schema_rules& parameters,
                                       const tool_signature& tool) const;
  virtual schema::rule write_calls(schema::rule_set& rules, std::span<const callable_tool> tools,
                                   call_demand demand) const = 0;
  /// Any reply that ends with its first call. Only for a format that has `openers`. By default
  /// that is at the first closing marker.
  virtual schema::rule write_one_free_call(schema::rule_set& rules) const;

  /// `rules` outlive the parser.
  virtual std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const = 0;
};

/// What gives a model's replies their structure.
struct reply_markup {
  std::unique_ptr<const call_format> calls;  ///< Null if the format is unknown.
  std::optional<marker_pair> think;          ///< Unset if the model does not reason.

  /// Null if the reply is plain text. `rules` outlive the parser.
  std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const;
};

/// What a template writes, with this vocabulary. Throws `failure` if that lacks a marker for it.
reply_markup find_markup(std::string_view template_source, const vocabulary& words,
                         bool assumes_reasoning);

std::unique_ptr<const call_format> make_kimi_format(const vocabulary& words);
std::unique_ptr<const call_format> make_qwen_format(marker_pair call);
std::unique_ptr<const call_format> make_hermes_format(marker_pair call);
std::unique_ptr<const call_format> make_llama_format(token_id python_tag);

/// Under a grammar, at most this stands between the thinking and the answer.
inline constexpr std::string_view answer_separator = "\n\n";

/// `answer` reads what follows the reasoning. Null leaves that as text.
std::unique_ptr<reply_parser> make_reasoning_parser(marker_pair think, const reply_rules& rules,
                                                    std::unique_ptr<reply_parser> answer);

}  // namespace troupe::tokenizer
