#include "troupe/actors/tokenizer/text/tokenizer_json.hpp"

#include <array>
#include <optional>
#include <utility>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/config/support/utf8.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

using simdjson::dom::element;
using field = simdjson::simdjson_result<element>;

/// What `ByteLevel` splits by, unless it is told not to.
constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::size_t max_splits = 64;

[[noreturn]] void refuse(const std::string& fault) {
  throw failure(errc::invalid_model, fault);
}

[[noreturn]] void refuse_unsupported(std::string_view part, std::string_view name) {
  refuse(fmt::format("{} {} is not supported", part, name));
}

template <class Value>
Value require(field given, std::string_view name) {
  Value value{};
  if (given.get(value) != simdjson::SUCCESS) {
    refuse(fmt::format("{} is missing or malformed", name));
  }
  return value;
}

bool is_absent(field given) {
  return given.error() != simdjson::SUCCESS || given.is_null();
}

bool flag_or(element owner, const char* key, bool fallback) {
  return is_absent(owner[key]) ? fallback : require<bool>(owner[key], key);
}

/// Refuses each of `keys` that is neither absent, false, 0 nor empty.
void refuse_if_set(element owner, std::string_view part, std::initializer_list<const char*> keys) {
  for (const auto* key : keys) {
    const auto setting = is_absent(owner[key]) ? "false" : simdjson::minify(owner[key].value());
    if (setting != "false" && setting != "0" && setting != "0.0" && setting != "\"\"") {
      refuse_unsupported(fmt::format("{} with", part), key);
    }
  }
}

struct step {
  std::string_view type;
  element settings;
};

/// A part of the pipeline is null, one step, or a `Sequence` with more under `list_key`.
std::vector<step> steps_of(field part, const char* list_key) {
  if (is_absent(part)) {
    return {};
  }
  const auto type = require<std::string_view>(part["type"], fmt::format("the {}' type", list_key));
  if (type != "Sequence") {
    return {{type, part.value()}};
  }
  std::vector<step> steps;
  for (element inner : require<simdjson::dom::array>(part[list_key], list_key)) {
    const auto more = steps_of(element(inner), list_key);
    steps.insert(steps.end(), more.begin(), more.end());
  }
  return steps;
}

bool read_normalizer(element root) {
  const auto steps = steps_of(root["normalizer"], "normalizers");
  for (const auto& each : steps) {
    if (each.type != "NFC") {
      refuse_unsupported("the normalizer", each.type);
    }
  }
  return !steps.empty();
}

std::string read_split(element split) {
  if (const auto behavior = require<std::string_view>(split["behavior"], "Split's behavior");
      behavior != "Isolated") {
    refuse_unsupported("Split's behavior", behavior);
  }
  if (!is_absent(split["pattern"]["String"])) {
    refuse_unsupported("Split's pattern of the kind", "String");
  }
  // Matches and the text between them are treated alike, so `invert` changes nothing.
  return from_oniguruma(require<std::string_view>(split["pattern"]["Regex"], "Split's pattern"));
}

std::vector<split_pattern> read_pre_tokenizer(element root) {
  const auto steps = steps_of(root["pre_tokenizer"], "pretokenizers");
  if (steps.size() > max_splits) {
    refuse(fmt::format("there are more than {} pre_tokenizers", max_splits));
  }
  std::vector<split_pattern> splits;
  for (const auto& each : steps) {
    if (each.type == "Split") {
      splits.emplace_back(read_split(each.settings));
    } else if (each.type == "Digits") {
      splits.emplace_back(flag_or(each.settings, "individual_digits", false) ? R"(\p{N})"
                                                                             : R"(\p{N}+)");
    } else if (each.type != "ByteLevel") {
      refuse_unsupported("the pre_tokenizer", each.type);
    } else if (&each != &steps.back()) {
      refuse_unsupported("a pre_tokenizer after", each.type);
    } else {
      refuse_if_set(each.settings, "ByteLevel", {"add_prefix_space"});
      if (flag_or(each.settings, "use_regex", true)) {
        splits.emplace_back(from_oniguruma(gpt2_pattern));
      }
      return splits;
    }
  }
  refuse_unsupported("a pre_tokenizer without", "ByteLevel");
}

void check_decoder(element root) {
  for (const auto& each : steps_of(root["decoder"], "decoders")) {
    if (each.type != "ByteLevel") {
      refuse_unsupported("the decoder", each.type);
    }
  }
}

token_id require_id(field given, std::int32_t vocab_size) {
  const auto id = require<std::uint64_t>(given, "a token's id");
  if (std::cmp_greater_equal(id, vocab_size)) {
    refuse(fmt::format("token {} is past the model's vocab_size of {}", id, vocab_size));
  }
  return static_cast<token_id>(id);
}

/// Puts a `TemplateProcessing`'s tokens around those that `steps` has.
void add_frame(element processor, std::int32_t vocab_size, encoding_steps& steps) {
  std::vector<token_id> prefix;
  auto* side = &prefix;
  for (element item : require<simdjson::dom::array>(processor["single"], "the template single")) {
    if (!is_absent(item["Sequence"]) && side == &prefix) {
      side = &steps.suffix;
      continue;
    }
    const auto name = require<std::string_view>(item["SpecialToken"]["id"], "a SpecialToken");
    for (element id :
         require<simdjson::dom::array>(processor["special_tokens"][name]["ids"], name)) {
      side->push_back(require_id(element(id), vocab_size));
    }
  }
  steps.prefix.insert(steps.prefix.begin(), prefix.begin(), prefix.end());
}

void read_post_processor(element root, std::int32_t vocab_size, encoding_steps& steps) {
  for (const auto& each : steps_of(root["post_processor"], "processors")) {
    if (each.type == "TemplateProcessing") {
      add_frame(each.settings, vocab_size, steps);
    } else if (each.type != "ByteLevel") {  // That one only changes offsets.
      refuse_unsupported("the post_processor", each.type);
    }
  }
}

/// The file spells a printable byte of Latin-1 as that character, and the others in their order
/// from U+0100 on. Nothing is returned for a spelling with any other character.
std::optional<std::string> bytes_of(std::string_view spelling) {
  static constexpr auto byte_of_character = [] {
    std::array<int, 0x144> bytes{};
    std::size_t next_stand_in = 0x100;
    for (int byte = 0; byte < 0x100; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      bytes[byte] = printable ? byte : -1;
      if (!printable) {
        bytes[next_stand_in++] = byte;
      }
    }
    return bytes;
  }();
  std::string bytes;
  while (!spelling.empty()) {
    const auto character = take_character(spelling);
    if (character >= byte_of_character.size() || byte_of_character[character] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(byte_of_character[character]);
  }
  return bytes;
}

void read_added_tokens(element root, bool normalizes, std::vector<vocabulary_entry>& entries) {
  if (is_absent(root["added_tokens"])) {
    return;
  }
  for (element token : require<simdjson::dom::array>(root["added_tokens"], "added_tokens")) {
    const auto name = require<std::string_view>(token["content"], "an added token's content");
    const auto part = fmt::format("the added token {}", name);
    refuse_if_set(token, part, {"single_word", "lstrip", "rstrip"});
    if (normalizes) {
      refuse_if_set(token, part, {"normalized"});
    }
    entries[require_id(token["id"], static_cast<std::int32_t>(entries.size()))] = {
        std::string(name),
        flag_or(token, "special", false) ? token_kind::special : token_kind::marker};
  }
}

vocabulary read_vocabulary(element root, const tokenizer_config& config, bool normalizes,
                           std::int32_t vocab_size) {
  std::vector<vocabulary_entry> entries(vocab_size, {.kind = token_kind::unused});
  read_added_tokens(root, normalizes, entries);
  for (const auto [spelling, id] :
       require<simdjson::dom::object>(root["model"]["vocab"], "vocab")) {
    auto& entry = entries[require_id(element(id), vocab_size)];
    if (entry.kind == token_kind::ordinary) {
      refuse(fmt::format("vocab has the id {} twice", &entry - entries.data()));
    }
    if (entry.kind == token_kind::unused) {
      auto bytes = bytes_of(spelling);
      if (!bytes) {
        refuse(fmt::format("the token {} is not spelled in ByteLevel's alphabet", spelling));
      }
      entry = {std::move(*bytes)};
    }
  }
  for (const auto& [id, entry] : config.added_tokens) {
    if (id < vocab_size && entries[id].kind == token_kind::unused) {
      entries[id] = entry;
    }
  }
  return vocabulary(std::move(entries));
}

/// A merge is written `"left right"` or `["left", "right"]`.
std::array<std::string_view, 2> read_merge(element merge) {
  if (merge.is_array()) {
    return {require<std::string_view>(merge.at(0), "a merge"),
            require<std::string_view>(merge.at(1), "a merge")};
  }
  const auto both = require<std::string_view>(element(merge), "a merge");
  const auto space = both.find(' ');
  return {both.substr(0, space), space == std::string_view::npos ? "" : both.substr(space + 1)};
}

std::vector<merge_rule> read_merges(element model, const vocabulary& words) {
  std::vector<merge_rule> rules;
  std::int32_t rank = 0;
  for (element merge : require<simdjson::dom::array>(model["merges"], "merges")) {
    const auto spellings = read_merge(merge);
    const auto left = bytes_of(spellings[0]).value_or("");
    const auto right = bytes_of(spellings[1]).value_or("");
    const auto find = [&](const std::string& bytes) {
      const auto token = words.find_ordinary(bytes);
      if (!token && !words.find_marker(bytes)) {
        refuse(fmt::format("merge {} has a token that is not in vocab", rank));
      }
      return token;
    };
    // Text never merges into a marker, even one that was an ordinary token first.
    if (const std::array tokens{find(left), find(right), find(left + right)};
        tokens[0] && tokens[1] && tokens[2]) {
      rules.push_back({*tokens[0], *tokens[1], *tokens[2], rank});
    }
    ++rank;
  }
  return rules;
}

}  // namespace

text_encoder parse_tokenizer_json(std::string_view json, const tokenizer_config& config,
                                  std::int32_t vocab_size) {
  simdjson::dom::parser parser;
  const simdjson::padded_string padded(json);
  element root;
  if (const auto fault = parser.parse(padded).get(root)) {
    refuse(fmt::format("it is not JSON ({})", simdjson::error_message(fault)));
  }
  const auto model = require<element>(root["model"], "model");
  // Old files leave out the type, and only BPE has merges.
  if (std::string_view type; model["type"].get(type) == simdjson::SUCCESS && type != "BPE") {
    refuse_unsupported("the model", type);
  }
  refuse_if_set(model, "BPE",
                {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"});
  encoding_steps steps{.normalizes_to_nfc = read_normalizer(root),
                       .splits = read_pre_tokenizer(root),
                       .prefers_whole_pieces = flag_or(model, "ignore_merges", false)};
  read_post_processor(root, vocab_size, steps);
  check_decoder(root);

  auto words = read_vocabulary(root, config, steps.normalizes_to_nfc, vocab_size);
  if (words.first_byte_without_token()) {
    refuse_if_set(model, "a BPE that lacks some bytes and comes", {"unk_token"});
  }
  const auto rules = read_merges(model, words);
  return {std::move(words), rules, std::move(steps)};
}

}  // namespace troupe::tokenizer
