// The input is tiktoken.model, tokenizer_config.json and a text, with a form feed between them.
// Any vocabulary that is accepted must encode the text and decode it again.
#include <string>
#include <utility>
#include <vector>

#include "fuzz_target.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::fuzz {
namespace {

using namespace tokenizer;

constexpr std::int32_t vocab_size = 288;

/// The 256 single bytes go before the file's tokens, so that a short input can be valid.
text_encoder read_encoder(std::string_view ranks, std::string_view config) {
  std::vector<vocabulary_entry> entries;
  for (int byte = 0; byte < 256; ++byte) {
    entries.push_back({std::string(1, static_cast<char>(byte))});
  }
  for (auto& entry : parse_tiktoken_model(ranks)) {
    entries.push_back(std::move(entry));
  }
  return make_kimi_encoder(std::move(entries), parse_tokenizer_config(config), vocab_size);
}

void check_round_trip(std::string_view input) {
  const auto ranks = take_until('\f', input);
  const auto config = take_until('\f', input);
  const auto encoder = unless_refused([&] { return read_encoder(ranks, config); });
  if (!encoder) {
    return;
  }
  token_buffer raw;
  encoder->encode_raw(input, raw);
  TROUPE_ENSURE(encoder->words().decode(raw.tokens, false) == to_valid_utf8(input));

  token_buffer plain;
  encoder->encode_plain(input, plain);
  TROUPE_ENSURE(encoder->words().decode(plain.tokens, false) == to_valid_utf8(input));
  for (const auto token : plain.tokens) {
    TROUPE_ENSURE(encoder->words()[token].kind == token_kind::ordinary);
  }
}

}  // namespace
}  // namespace troupe::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  troupe::fuzz::check_round_trip(troupe::fuzz::as_text(data, size));
  return 0;
}
