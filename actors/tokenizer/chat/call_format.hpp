// How a model family writes tool calls. Its template renders past ones; this is the rest.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/chat/prompt_encoding.hpp"
#include "troupe/actors/tokenizer/chat/reply_parser.hpp"
#include "troupe/actors/tokenizer/text/vocabulary.hpp"
#include "troupe/protocol/inner/encoding.hpp"

namespace troupe::tokenizer {

struct marker_pair {
  token_id begin = 0;
  token_id end = 0;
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

  /// How a reply starts that calls `name` or, if that is empty, any function.
  virtual jinja::traced_text opening(std::string_view name, std::int32_t number) const = 0;

  /// `rules` outlive the parser.
  virtual std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const = 0;
};

/// Throws `failure` if the vocabulary lacks one of its markers.
std::unique_ptr<const call_format> make_kimi_format(const vocabulary& words);
std::unique_ptr<const call_format> make_qwen_format(marker_pair call);
std::unique_ptr<const call_format> make_llama_format(token_id python_tag);

/// `answer` reads what follows the reasoning. Null leaves that as text.
std::unique_ptr<reply_parser> make_reasoning_parser(marker_pair think, bool is_open,
                                                    std::unique_ptr<reply_parser> answer);

}  // namespace troupe::tokenizer
