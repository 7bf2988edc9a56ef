// The input is `schema`, `regex` or `tool`, a line end, and a grammar of that kind. xgrammar must
// take the rules that are written for it, and a walk through them must never get stuck. Under a
// schema it must end in JSON.
#include <random>
#include <string>

#include "demo_tokenizer.hpp"
#include "fuzz_target.hpp"
#include "troupe/actors/tokenizer/grammar/grammar_compiler.hpp"
#include "troupe/actors/tokenizer/grammar/reply_ebnf.hpp"
#include "troupe/config/support/json_syntax.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::fuzz {
namespace {

using namespace tokenizer;

/// Beyond this xgrammar would take up the fuzzer's time.
constexpr std::size_t most_compiled_bytes = 30000;

/// Unset if it has not ended after some tokens.
std::optional<std::string> walk(grammar_guide& guide, std::size_t seed) {
  const auto& model = demo_tokenizer();
  std::minstd_rand random(seed + 1);
  std::string text;
  auto mask = guide.advance({.started = {{}}}).at(0);
  for (int step = 0; step < 60 && !mask.may_stop; ++step) {
    TROUPE_ENSURE(!mask.allowed.empty());
    auto token = static_cast<token_id>(random() % (step % 2 == 0 ? 128 : model.vocab_size()));
    while ((mask.allowed[token / 32] >> token % 32 & 1U) == 0) {
      token = (token + 1) % model.vocab_size();
    }
    text += model.shown_bytes(token, false);
    mask = guide.advance({.steps = {{.tokens = {token}}}}).at(0);
  }
  return mask.may_stop ? std::optional(text) : std::nullopt;
}

void check_grammar(std::string_view input) {
  const auto kind = take_until('\n', input);
  const auto text = to_valid_utf8(input);
  reply_grammar wanted;
  if (kind == "tool") {
    wanted = {.calls = call_rule::required,
              .tools = R"([{"function": {"name": "f", "parameters": )" + text + "}}]"};
  } else {
    wanted.answer = std::make_shared<output_grammar>(
        output_grammar{kind == "regex" ? grammar_kind::regex : grammar_kind::json_schema, text});
  }
  const auto ebnf = unless_refused([&] {
    return write_reply_ebnf(wanted, demo_tokenizer().markup(), demo_tokenizer().vocab_size());
  });
  if (!ebnf || ebnf->answer.size() + ebnf->calls.size() > most_compiled_bytes) {
    return;
  }
  static grammar_compiler compiler(demo_tokenizer(), marker_view::sealed);
  const auto reply = walk(*compiler.compile(wanted), input.size());
  TROUPE_ENSURE(!reply || kind != "schema" ||
                json::describe_syntax_error(json::standard_json(*reply)).empty());
}

}  // namespace
}  // namespace troupe::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  troupe::fuzz::check_grammar(troupe::fuzz::as_text(data, size));
  return 0;
}
