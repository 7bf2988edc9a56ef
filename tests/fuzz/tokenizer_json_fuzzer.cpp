// The input is tokenizer.json, tokenizer_config.json and a text, with a form feed between them.
// Any tokenizer that is accepted must encode the text, and as plain text to ordinary tokens only.
#include "fuzz_target.hpp"
#include "troupe/actors/tokenizer/text/normal_form.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::fuzz {
namespace {

using namespace tokenizer;

constexpr std::int32_t vocab_size = 16;

void check_encoding(std::string_view input) {
  const auto pipeline = take_until('\f', input);
  const auto config = take_until('\f', input);
  const auto normal = to_nfc(to_valid_utf8(input));
  TROUPE_ENSURE(is_valid_utf8(normal) && to_nfc(normal) == normal);
  unless_refused([&] {
    const auto encoder = parse_tokenizer_json(pipeline, parse_tokenizer_config(config), vocab_size);
    token_buffer raw;
    encoder.encode_framed(input, raw);
    TROUPE_ENSURE(is_valid_utf8(encoder.words().decode(raw.tokens, false)));
    token_buffer plain;
    encoder.encode_plain(input, plain);
    for (const auto token : plain.tokens) {
      TROUPE_ENSURE(encoder.words()[token].kind == token_kind::ordinary);
    }
    return true;
  });
}

}  // namespace
}  // namespace troupe::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  troupe::fuzz::check_encoding(troupe::fuzz::as_text(data, size));
  return 0;
}
