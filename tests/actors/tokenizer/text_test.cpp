#include <filesystem>
#include <map>
#include <random>

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/config/support/utf8.hpp"
#include "troupe/tests/support/model_copy.hpp"

namespace troupe::tokenizer::test {
namespace {

/// BPE as it is defined: merge the adjacent pair that spells the lowest id, until none does.
tokens merge_by_definition(const std::string& piece, const std::map<std::string, token_id>& ids) {
  std::vector<std::string> parts;
  for (const char byte : piece) {
    parts.push_back({byte});
  }
  while (true) {
    auto best = std::pair(first_marker, parts.end());
    for (auto left = parts.begin(); left + 1 != parts.end(); ++left) {
      if (const auto merged = ids.find(left[0] + left[1]); merged != ids.end()) {
        best = std::min(best, std::pair(merged->second, left));
      }
    }
    if (best.second == parts.end()) {
      break;
    }
    *best.second += best.second[1];
    parts.erase(best.second + 1);
  }
  tokens result;
  for (const auto& part : parts) {
    result.push_back(ids.at(part));
  }
  return result;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(text)

BOOST_AUTO_TEST_CASE(invalid_utf8_is_replaced_as_python_does) {
  BOOST_TEST(to_valid_utf8("\xE2\x9C\x85\x85ok") == "✅�ok");
  BOOST_TEST(to_valid_utf8("\xF0\x9F\x8Ex\xE2") == "�x�");
  BOOST_TEST(to_valid_utf8("\xC0\x80") == "��");
  BOOST_TEST(to_valid_utf8("\xE0\x9F\xBF") == "���");
  BOOST_TEST(to_valid_utf8("\xED\xA0\x80") == "���");
  BOOST_TEST(to_valid_utf8("\xF4\x90\x80\x80") == "����");
  BOOST_TEST(to_valid_utf8("\xF4\x8F\xBF\xBF") == "\U0010FFFF");
}

BOOST_AUTO_TEST_CASE(any_bytes_come_back_as_their_valid_text) {
  const std::vector<std::string> parts = {
      "the",  " Oslo", "'LL",  "  ",   "\r\n", "\t", "12345", "你好",  "🎉",          "é",
      "\xCC", "\x81",  "\xED", "\xFF", {'\0'}, "<|", "|>",    "[EOS]", "<|im_end|>", "\u3000"};
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes;
    while (random() % 12 != 0) {
      bytes += parts[random() % parts.size()];
    }
    const auto valid = to_valid_utf8(bytes);
    BOOST_TEST(is_valid_utf8(bytes) == (valid == bytes));
    BOOST_TEST(decode(encode(bytes)) == valid);
  }
}

BOOST_AUTO_TEST_CASE(merging_follows_the_definition) {
  std::map<std::string, token_id> ids;
  std::vector<std::string> lower_case;
  for (token_id token = 0; token < first_marker; ++token) {
    const auto bytes = demo().spell(token).bytes;
    ids[bytes] = token;
    if (bytes.find_first_not_of("abcdefghijklmnopqrstuvwxyz") == std::string::npos) {
      lower_case.push_back(bytes);
    }
  }
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    std::string word;
    do {
      word += repeat(lower_case[random() % lower_case.size()], 1 + random() % 3);
    } while (random() % 6 != 0);
    BOOST_TEST(encode(word) == merge_by_definition(word, ids), word);
  }
}

BOOST_AUTO_TEST_CASE(long_runs_round_trip) {
  for (const auto* unit : {"Z", "z", " ", "中", "\n", "7", "<", "\u0301", "ʰA", " \t"}) {
    const auto run = repeat(unit, 131072) + "x";
    BOOST_TEST((decode(encode(run)) == run), "a run of " << unit);
  }
  const auto several_windows = repeat("中", max_piece_bytes / 2);
  BOOST_TEST((decode(encode(several_windows)) == several_windows));
}

BOOST_AUTO_TEST_CASE(encoding_gives_up_past_the_limit) {
  for (const auto* unit : {"word ", "Z", " ", "[EOS]"}) {
    const auto encoded = demo().encode({text_prompt{repeat(repeat(unit, 1000), 3000)}, 100});
    BOOST_TEST(!encoded.complete);
    BOOST_TEST(encoded.tokens.size() > 100U);
    BOOST_TEST(encoded.tokens.size() <= 100 + max_piece_bytes);
  }
  BOOST_TEST(demo().encode({text_prompt{"[EOS][EOS]"}, 2}).complete);
}

BOOST_AUTO_TEST_CASE(raw_text_names_markers) {
  BOOST_TEST(encode("[EOS]<|im_end|><|reserved_token_800|>") == tokens({eos, im_end, 800}));
  BOOST_TEST(encode("<|im_en").back() < first_marker);
  BOOST_TEST(demo().decode({{im_end, call_end}, true}) == "<|tool_call_end|>");
  BOOST_TEST(demo().stop_tokens() == tokens({eos, im_end}));
  BOOST_TEST(failure_of([] { decode({1024}); }).field == "tokens");
}

BOOST_AUTO_TEST_CASE(a_damaged_rank_file_names_its_line) {
  BOOST_TEST(parse_tiktoken_model("Yg== 1\r\n\nYw== 2\rYQ== 0").front().bytes == "a");
  for (const auto* second : {"Yg==", "1234", "Yg== x", "Yg== -1", "Yg= 1", "Y*== 1", "Y=g= 1",
                             "Y=== 1", " 1", "Yg== 0", "Yg== 2", "Yg== 1 1", "Yg== 99999999999"}) {
    const auto fault = failure_of([&] { parse_tiktoken_model(std::string("YQ== 0\n") + second); });
    BOOST_TEST(mentions(fault, "line 2"), second << ": " << fault.message);
  }
}

BOOST_AUTO_TEST_CASE(damaged_files_are_named) {
  const testing::model_copy copy;
  const auto load = [&](load_format format = load_format::safetensors) {
    return failure_of([&] {
      const model_tokenizer model({.model_path = copy.folder(), .load_format = format},
                                  demo_config());
    });
  };
  BOOST_TEST(load().message == "no failure");

  copy.write("tiktoken.model", "IQ== 0\n");
  BOOST_TEST(mentions(load(), "1 ordinary tokens, but the added tokens start at 768"));

  copy.write("tokenizer_config.json", R"({"added_tokens_decoder": {)");
  BOOST_TEST(
      mentions(load(load_format::dummy), "tokenizer_config.json: it is not a valid JSON object"));

  std::filesystem::remove(copy.folder() / "tiktoken.model");
  BOOST_TEST(mentions(load(), "has neither tokenizer.json nor tiktoken.model"));
  BOOST_TEST((load().code == errc::invalid_model));
  BOOST_TEST(load(load_format::dummy).message == "no failure");
}

BOOST_AUTO_TEST_CASE(a_vocabulary_larger_than_the_models_is_refused) {
  const auto fault =
      failure_of([] { const model_tokenizer model(demo_options(), {.vocab_size = 1000}); });
  BOOST_TEST(mentions(fault, "vocab_size of 1000"));
}

BOOST_AUTO_TEST_CASE(without_files_only_ids_are_served) {
  const model_tokenizer model(
      {.model_path = "config/models/kimi-linear-48b", .load_format = load_format::dummy},
      demo_config());
  BOOST_TEST(!model.has_vocabulary());
  BOOST_TEST(model.encode({token_prompt{{1, 2}}}).tokens == tokens({1, 2}));
  BOOST_TEST(model.spell(5).bytes.empty());
  BOOST_TEST(mentions(failure_of([&] { encode("hi", model); }), "no tokenizer files"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
