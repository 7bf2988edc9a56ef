// The tokenizer.json of Hugging Face's `tokenizers`, where it describes byte-level BPE.
#pragma once

#include <cstdint>
#include <string_view>

#include "troupe/actors/tokenizer/text/text_encoder.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_config.hpp"

namespace troupe::tokenizer {

/// `config` may add tokens that the file lacks. Other ids below `vocab_size` spell nothing. Throws
/// `failure` naming the part that is malformed or not supported; the caller knows the file's name.
text_encoder parse_tokenizer_json(std::string_view text, const tokenizer_config& config,
                                  std::int32_t vocab_size);

}  // namespace troupe::tokenizer
