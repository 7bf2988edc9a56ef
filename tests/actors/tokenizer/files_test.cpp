// A model's text files as people save them, and as failed downloads leave them.
#include <filesystem>
#include <random>

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/config/support/json_file.hpp"
#include "troupe/config/support/json_syntax.hpp"
#include "troupe/tests/support/model_copy.hpp"

namespace troupe::tokenizer::test {
namespace {

namespace fs = std::filesystem;

constexpr auto byte_order_mark = "\xEF\xBB\xBF";
constexpr auto content = "{{ messages[0].content }}";

/// What a user's "Hi" becomes with these files, or the error.
std::string outcome(const testing::model_copy& copy, const std::string& option = "",
                    chat_prompt chat = {}) {
  chat.messages = {{"user", "Hi"}};
  try {
    const model_tokenizer model({.model_path = copy.folder(),
                                 .chat_template = option.empty() ? "" : copy.folder() / option},
                                {.vocab_size = 1024});
    return decode(model.encode({chat}).tokens, model);
  } catch (const failure& fault) {
    return fault.what();
  }
}

void check_has(const std::string& text, const std::string& part) {
  BOOST_TEST(text.find(part) != std::string::npos, "wanted '" << part << "' in: " << text);
}

std::string as_json_file(const std::string& source) {
  return R"({"chat_template": )" + std::string(jinja::to_json(jinja::value::text(source)).bytes()) +
         "}";
}

std::string with_each(const std::string& text, char old_byte, const std::string& replacement) {
  std::string changed;
  for (const char byte : text) {
    changed += byte == old_byte ? replacement : std::string(1, byte);
  }
  return changed;
}

/// Of ASCII text.
std::string as_utf16(const std::string& text) {
  std::string wide;
  for (const char byte : text) {
    wide += {byte, '\0'};
  }
  return wide;
}

/// Contents that no file of a model should have, and what the error says of each.
std::vector<std::pair<std::string, std::string>> damaged_texts(const std::string& intact) {
  return {{"", " is empty"},
          {byte_order_mark + std::string(" \r\n\t"), " is empty"},
          {"version https://git-lfs.github.com/spec/v1\noid sha256:5e\nsize 9\n", " is a git-lfs"},
          {"\n<!DOCTYPE html>\n<pre>" + intact + "</pre>", " is a web page"},
          {"{\\rtf1\\ansi " + intact + "}", " is rich text"},
          {"```\n" + intact + "\n```\n", " starts with a Markdown fence"},
          {as_utf16(intact), " is not UTF-8 text in line 1"}};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(files)

BOOST_AUTO_TEST_CASE(the_first_template_that_exists_is_used) {
  const testing::model_copy copy;
  copy.write("own.jinja", "{{ bos_token }}" + std::string(content));
  copy.write("own.json", as_json_file("option " + std::string(content)));
  copy.write("chat_template.jinja", "jinja " + std::string(content));
  copy.write("chat_template.json", as_json_file("json " + std::string(content)));
  const auto config = copy.read("tokenizer_config.json");
  copy.replace(
      "tokenizer_config.json", "{",
      R"({"chat_template": [{"name": "default", "template": "config {{ messages[0].content }}"}],)");
  BOOST_TEST(outcome(copy, "own.jinja") == "[BOS]Hi");
  BOOST_TEST(outcome(copy, "own.json") == "option Hi");
  check_has(outcome(copy, "chatml"), "chatml is missing");
  check_has(outcome(copy, "config.json"), "config.json: chat_template is missing");
  BOOST_TEST(outcome(copy) == "jinja Hi");
  fs::remove(copy.folder() / "chat_template.jinja");
  BOOST_TEST(outcome(copy) == "config Hi");
  copy.write("tokenizer_config.json", config);
  BOOST_TEST(outcome(copy) == "json Hi");
  fs::remove(copy.folder() / "chat_template.json");
  check_has(outcome(copy), "this model has no chat template");
}

BOOST_AUTO_TEST_CASE(what_is_no_template_is_refused_wherever_it_lies) {
  auto sources = damaged_texts(content);
  sources.insert(sources.end(), {{"Entry not found", ": it is no chat template"},
                                 {"{% for turn in messages %}{{ turn.role }}{% endfor %}",
                                  ": it is no chat template"},
                                 {as_json_file(content), ": it holds JSON"},
                                 {"\n{{ 1 | wordwrap }}", ": line 2: the filter wordwrap"}});
  const testing::model_copy copy(qwen_like_folder);
  for (const auto& [source, fault] : sources) {
    copy.write("own.jinja", source);
    check_has(outcome(copy, "own.jinja"), "own.jinja" + fault);
    copy.write("chat_template.jinja", source);
    check_has(outcome(copy), "chat_template.jinja" + fault);
    fs::remove(copy.folder() / "chat_template.jinja");
    for (const std::string name : {"tokenizer_config.json", "chat_template.json"}) {
      copy.write(name, as_json_file(source));
      check_has(outcome(copy), name + ": chat_template" + fault);
      fs::remove(copy.folder() / name);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_template_may_need_more_than_a_question) {
  const testing::model_copy copy;
  copy.write("own.jinja", "{{ mood or raise_exception('no mood') }}" + std::string(content));
  check_has(outcome(copy, "own.jinja"), "no mood");
  BOOST_TEST(outcome(copy, "own.jinja", {.template_arguments = R"({"mood": "!"})"}) == "!Hi");
}

BOOST_AUTO_TEST_CASE(tools_need_a_place_in_the_template_and_a_known_format) {
  const testing::model_copy copy;
  for (const auto& [source, fault] :
       {std::pair{"", "has no place for tools"},
        {"{{ tools or '' }}", "format for tool calls is not supported"}}) {
    copy.write("chat_template.jinja", source + std::string(content));
    check_has(outcome(copy, "", {.tools = weather_tools}), fault);
    BOOST_TEST(outcome(copy, "", {.tools = weather_tools, .choice = tool_choice::none}) == "Hi");
  }
}

BOOST_AUTO_TEST_CASE(each_file_reads_as_windows_saves_it_or_is_named) {
  for (const auto& [folder, name] :
       {std::pair<const char*, std::string>{testing::demo_model, "tiktoken.model"},
        {testing::demo_model, "tokenizer_config.json"},
        {testing::demo_model, "chat_template.jinja"},
        {qwen_like_folder, "tokenizer.json"}}) {
    const testing::model_copy copy(folder);
    const auto intact = copy.read(name);
    const auto prompt = outcome(copy);
    check_has(prompt, "Hi<|im_end|>");
    copy.write(name, byte_order_mark + with_each(intact, '\n', " \r\n"));
    BOOST_TEST(outcome(copy) == prompt, name);
    for (const auto& [contents, fault] : damaged_texts(intact)) {
      copy.write(name, contents);
      check_has(outcome(copy), name + fault);
    }
    copy.write(name, "\n\ncaf\xE9 " + intact);
    check_has(outcome(copy), name + " is not UTF-8 text in line 3");
  }
}

BOOST_AUTO_TEST_CASE(a_syntax_error_names_its_file_and_line) {
  const testing::model_copy copy(qwen_like_folder);
  for (const auto& [text, place] : std::vector<std::pair<std::string, std::string>>{
           {"{\n\"a\": oops 1\n}", "line 2: unexpected 'oops'"},
           {"{\r\n\"a\": [1, {}],\r\n}", "line 3: unexpected '}'"},
           {"{\"a\": 1\n\"b\": 2}", "line 2: unexpected '\"b\"'"},
           {"{\n\"a\": \"open,\n\"b\": 2}", "line 2: unexpected '\"open,'"},
           {"{\"a\": 1000000000000000000000000000000,\n// b\n}", "line 2: unexpected '//'"},
           {"{\n'a': True}", "line 2: unexpected ''a''"},
           {"{}\n\n{}", "line 3: unexpected '{'"},
           {"{\"a\": [\n1,\n", "line 2: the text ends too soon"}}) {
    const auto fault = ".json: it is not a valid JSON object: " + place;
    copy.write("config.json", text);
    check_has(failure_of([&] { json_file(copy.folder() / "config.json").has("a"); }).message,
              "config" + fault);
    copy.write("tokenizer.json", text);
    check_has(outcome(copy), "tokenizer" + fault);
  }
}

BOOST_AUTO_TEST_CASE(a_syntax_error_is_found_wherever_the_parser_sees_one) {
  const std::vector<std::string> words = {"{", "}",     "[",      "]",  "]",  ":",
                                          ",", "\"a\"", "\"a\":", "1 ", "\"", "x"};
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text = trial % 2 == 0 ? "[" : "{\"a\":";
    while (random() % 4 != 0) {
      text += words[random() % words.size()];
    }
    text += trial % 2 == 0 ? "]" : "}";
    BOOST_REQUIRE_MESSAGE(
        json::describe_syntax_error(text).empty() == jinja::from_json(text, 0).has_value(), text);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
