// Kimi's way of cutting text, and its released files against what tiktoken and Jinja2 make of them.
// Those are not ours to ship: they are read from kimi-linear-48b in the folder TROUPE_TEST_DATA.
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <set>

#include <boost/test/unit_test.hpp>
#include <simdjson.h>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"

namespace troupe::tokenizer::test {
namespace {

using simdjson::dom::array;
using simdjson::dom::element;

/// Empty if the variable is not set.
std::filesystem::path data_folder() {
  const char* root = std::getenv("TROUPE_TEST_DATA");  // NOLINT(concurrency-mt-unsafe)
  return root == nullptr ? "" : std::filesystem::path(root) / "kimi-linear-48b";
}

boost::test_tools::assertion_result has_data(boost::unit_test::test_unit_id /*test*/) {
  if (data_folder().empty()) {
    std::cout << "skipped: TROUPE_TEST_DATA names no folder with Kimi's released tokenizer\n";
  }
  return !data_folder().empty();
}

/// The pieces of a text, joined by "|". Every substring is a token, so each piece becomes one.
std::string pieces_of(const std::string& text) {
  std::set<std::string> spellings;
  for (int byte = 0; byte < 256; ++byte) {
    spellings.emplace(1, static_cast<char>(byte));
  }
  for (std::size_t start = 0; start < text.size(); ++start) {
    for (std::size_t size = 2; start + size <= text.size(); ++size) {
      spellings.insert(text.substr(start, size));
    }
  }
  std::vector<vocabulary_entry> entries;
  entries.reserve(spellings.size());
  for (const auto& spelling : spellings) {
    entries.push_back({spelling});
  }
  const auto marker = static_cast<token_id>(entries.size());
  const auto encoder = make_kimi_encoder(
      entries, {.added_tokens = {{marker, {"[EOS]", token_kind::special}}}}, marker + 1);
  token_buffer output;
  encoder.encode_plain(text, output);
  std::string joined;
  for (const auto token : output.tokens) {
    joined += (joined.empty() ? "" : "|") + entries.at(token).bytes;
  }
  return joined;
}

std::string text_or_empty(simdjson::simdjson_result<element> value) {
  return value.is_string() ? std::string(std::string_view(value)) : std::string();
}

tokens read_ids(element vector) {
  tokens ids;
  for (const std::int64_t id : array(vector["ids"])) {
    ids.push_back(static_cast<token_id>(id));
  }
  return ids;
}

/// The server writes arguments that come as an object; the vectors hold only flat ones.
std::string read_arguments(element arguments) {
  if (arguments.is_string()) {
    return std::string(std::string_view(arguments));
  }
  std::string json;
  for (const auto [key, value] : simdjson::dom::object(arguments)) {
    json += (json.empty() ? "{\"" : ", \"") + std::string(key) + "\": " + simdjson::minify(value);
  }
  return json + "}";
}

chat_message read_message(element given) {
  chat_message message{.role = text_or_empty(given["role"]),
                       .content = text_or_empty(given["content"]),
                       .name = text_or_empty(given["name"]),
                       .tool_call_id = text_or_empty(given["tool_call_id"])};
  if (given["content"].is_array()) {
    for (const element part : array(given["content"])) {
      message.content += text_or_empty(part["text"]);
    }
  }
  if (given["tool_calls"].is_array()) {
    for (const element call : array(given["tool_calls"])) {
      message.tool_calls.push_back({text_or_empty(call["id"]),
                                    text_or_empty(call["function"]["name"]),
                                    read_arguments(call["function"]["arguments"])});
    }
  }
  return message;
}

}  // namespace

// The pieces are those that Python's `regex` finds with the released pattern.
BOOST_AUTO_TEST_CASE(text_is_cut_as_kimis_pattern_cuts_it) {
  for (const std::string pieces :
       {"Hello|,| |世界|abc|世|!", "get|HTTPServer| I'LL| don't", "123|45| +| x|2",
        "a| | b| \n\n| | c|\t|\td| \r\n", "f|();\n\n| e\u0301|Été", "ひらがな|漢字| 한글| 🎉🎉",
        "a|\u3000|\u3000b|\u00a0 "}) {
    auto text = pieces;
    std::erase(text, '|');
    BOOST_TEST(pieces_of(text) == pieces);
  }
}

BOOST_AUTO_TEST_CASE(kimi_vectors, *boost::unit_test::precondition(has_data)) {
  const model_tokenizer kimi({.model_path = data_folder()}, {.vocab_size = 163840});
  simdjson::dom::parser parser;
  const element vectors = parser.load((data_folder() / "tokenizer-vectors.json").string());

  for (const element vector : array(vectors["text"])) {
    const auto text = text_or_empty(vector["text"]);
    BOOST_TEST(encode(text, kimi) == read_ids(vector), text);
    BOOST_TEST(decode(read_ids(vector), kimi) == text);
  }
  for (const element vector : array(vectors["chat"])) {
    chat_prompt chat{.tools = vector["tools"].is_null() ? "" : simdjson::minify(vector["tools"]),
                     .add_generation_prompt = bool(vector["add_generation_prompt"])};
    for (const element message : array(vector["messages"])) {
      chat.messages.push_back(read_message(message));
    }
    const auto ids = kimi.encode({chat}).tokens;
    BOOST_TEST(decode(ids, kimi) == text_or_empty(vector["rendered"]));
    BOOST_TEST(ids == read_ids(vector), text_or_empty(vector["name"]));
  }
}

}  // namespace troupe::tokenizer::test
