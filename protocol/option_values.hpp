// The values of those engine options that name one choice of several.
#pragma once

#include <cstdint>

namespace troupe {

enum class device_kind : std::uint8_t { automatic, cpu, cuda };
enum class mla_path : std::uint8_t { automatic, absorbed, one_shot, chunked_prefix };
enum class load_format : std::uint8_t { safetensors, dummy };
/// `suffix` includes text that a grammar forces, and `head` is the MTP head alone.
enum class draft_source : std::uint8_t { automatic, suffix, head };
enum class quantization : std::uint8_t { none, fp8 };

}  // namespace troupe
