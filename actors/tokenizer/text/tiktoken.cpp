#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>
#include <openssl/evp.h>

#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

/// Kimi's pattern, in PCRE2's terms. It has no class intersection, so "these letters, but not Han"
/// is written as the complement of all else. Every repetition is then of one class, which PCRE2
/// backs out of without a stack.
std::string kimi_split_pattern() {
  return fmt::format(R"({han}+)"
                     R"(|[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{contraction})"
                     R"(|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{contraction})"
                     R"(|\p{{N}}{{1,3}})"
                     R"(| ?[^{space}\p{{L}}\p{{N}}]+[\r\n]*)"
                     R"(|[{space}]*[\r\n]+)"
                     R"(|[{space}]+(?![^{space}]))"
                     R"(|[{space}]+)",
                     fmt::arg("han", R"(\p{sc:Han})"),
                     fmt::arg("upper", R"([^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{sc:Han}])"),
                     fmt::arg("lower", R"([^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{sc:Han}])"),
                     fmt::arg("contraction", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
                     fmt::arg("space", R"(\t-\r\x{85}\p{Z})"));
}

[[noreturn]] void refuse(const std::string& fault) {
  throw failure(errc::invalid_model, fault);
}

std::optional<std::string> decode_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()),
                                   static_cast<int>(text.size()));
  // OpenSSL takes "=" anywhere, and makes a byte of each.
  const auto padding = text.substr(std::min(text.find('='), text.size()));
  if (size <= 0 || !std::string_view("==").starts_with(padding)) {
    return std::nullopt;
  }
  return bytes.substr(0, size - padding.size());
}

/// The lines that are not blank, with their numbers, and without the white space at their ends.
std::vector<std::pair<std::size_t, std::string_view>> numbered_lines(std::string_view text) {
  std::vector<std::pair<std::size_t, std::string_view>> lines;
  for (std::size_t number = 1; !text.empty(); ++number) {
    auto line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (!line.empty()) {
      lines.emplace_back(number, line);
    }
  }
  return lines;
}

/// tiktoken merges any two tokens that together spell a third, and ranks the merge by its id.
std::vector<merge_rule> implied_merges(const vocabulary& words) {
  std::vector<merge_rule> rules;
  for (token_id token = 0; token < words.size(); ++token) {
    if (words[token].kind != token_kind::ordinary) {
      continue;
    }
    const std::string_view bytes = words[token].bytes;
    for (std::size_t cut = 1; cut < bytes.size(); ++cut) {
      const auto left = words.find_ordinary(bytes.substr(0, cut));
      if (const auto right = left ? words.find_ordinary(bytes.substr(cut)) : std::nullopt) {
        rules.push_back({*left, *right, token, token});
      }
    }
  }
  return rules;
}

}  // namespace

std::vector<vocabulary_entry> parse_tiktoken_model(std::string_view contents) {
  const auto lines = numbered_lines(contents);
  std::vector<vocabulary_entry> entries;
  std::vector<token_id> ranks;
  for (const auto& [number, line] : lines) {
    const auto space = line.find(' ');
    auto bytes = decode_base64(line.substr(0, space));
    const auto rank = parse_token_id(line.substr(space + 1));
    if (space == std::string_view::npos || !bytes || bytes->empty() || !rank) {
      refuse(fmt::format("line {} is not a token in base64 followed by its rank", number));
    }
    if (bytes->size() > max_token_bytes) {
      refuse(fmt::format("line {} has a token of more than {} bytes", number, max_token_bytes));
    }
    entries.push_back({std::move(*bytes)});
    ranks.push_back(*rank);
  }
  std::vector<vocabulary_entry> by_rank(entries.size());
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const auto rank = static_cast<std::size_t>(ranks[index]);
    if (rank >= by_rank.size() || !by_rank[rank].bytes.empty()) {
      refuse(fmt::format("line {} has rank {}, but {} tokens need each rank below that once",
                         lines[index].first, rank, by_rank.size()));
    }
    by_rank[rank] = std::move(entries[index]);
  }
  return by_rank;
}

text_encoder make_kimi_encoder(std::vector<vocabulary_entry> entries,
                               const tokenizer_config& config, std::int32_t vocab_size) {
  const auto& added = config.added_tokens;
  if (added.empty()) {
    refuse("added_tokens_decoder is missing or empty");
  }
  // Nothing else shows that the file was cut at the end of a line.
  if (const auto first = added.begin()->first; std::cmp_not_equal(entries.size(), first)) {
    refuse(fmt::format("there are {} ordinary tokens, but the added tokens start at {}",
                       entries.size(), first));
  }
  if (const auto last = added.rbegin()->first; last >= vocab_size) {
    refuse(fmt::format("token {} is past the model's vocab_size of {}", last, vocab_size));
  }
  for (auto token = added.begin()->first; token < vocab_size; ++token) {
    entries.push_back(
        added.contains(token)
            ? added.at(token)
            : vocabulary_entry{fmt::format("<|reserved_token_{}|>", token), token_kind::special});
  }
  vocabulary words(std::move(entries));
  if (const auto byte = words.first_byte_without_token()) {
    refuse(fmt::format("the byte {:#04x} has no token", *byte));
  }
  const auto rules = implied_merges(words);
  return {std::move(words),
          rules,
          {.splits = {split_pattern(kimi_split_pattern())}, .prefers_whole_pieces = true}};
}

}  // namespace troupe::tokenizer
