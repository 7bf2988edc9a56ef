#include "troupe/actors/tokenizer/chat/call_memory.hpp"

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"

namespace troupe::tokenizer::test {
namespace {

chat_message reply(const std::string& arguments, const char* id = "functions.f:0") {
  return {.role = "assistant",
          .content = "So.",
          .reasoning = "Hm.",
          .tool_calls = {{id, "f", arguments}}};
}

struct remembered {
  remembered() {
    remember({"a"}, R"({ "path" :"caf\u00e9", "line": 7.0, "list": [{"x": 1, "y": 2}]})", {1, 2});
  }

  void remember(const cache_namespace& owner, const std::string& arguments, tokens written) {
    auto message = reply(arguments);
    message.generated_tokens = std::move(written);
    memory.remember(owner, tools, std::move(message));
  }

  tokens recall(const chat_message& message, const cache_namespace& owner = {"a"}) {
    const auto chat = memory.recall(owner, tools, {.messages = {message}});
    return chat ? chat->messages.at(0).generated_tokens : tokens();
  }

  const std::string same = R"({"list":[{"y":2,"x":1}],"line":7,"path":"café"})";
  const std::vector<tool_signature> tools{{"f", {{.name = "all", .default_value = "false"}}}};
  call_memory memory{8000};
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(written_calls, remembered)

BOOST_AUTO_TEST_CASE(a_call_that_means_the_same_gets_its_first_spelling) {
  remember({"a"}, same, {3});
  BOOST_TEST(recall(reply(same)) == tokens({1, 2}));
  BOOST_TEST(recall(reply(R"({"all": false, )" + same.substr(1), "toolu_1")) == tokens({1, 2}));
  auto spaced = reply(same);
  spaced.content += "\n\n";
  BOOST_TEST(recall(spaced) == tokens({1, 2}));
}

BOOST_AUTO_TEST_CASE(any_change_of_meaning_is_read_as_sent) {
  std::vector changed(6, reply(same));
  changed[0].tool_calls[0].arguments = R"({"all": true, )" + same.substr(1);
  changed[1].tool_calls[0].arguments.insert(same.size() - 2, " ");
  changed[2].tool_calls[0].id = "functions.f:1";
  changed[3].tool_calls.push_back(changed[3].tool_calls[0]);
  changed[4].content.clear();
  changed[5].reasoning.clear();
  for (const auto& message : changed) {
    BOOST_TEST(recall(message).empty());
  }
}

BOOST_AUTO_TEST_CASE(tenants_and_salts_share_nothing_and_cannot_displace_a_small_holder) {
  BOOST_TEST(recall(reply(same), {"b"}).empty());
  BOOST_TEST(recall(reply(same), {"a", "salt"}).empty());
  for (int number = 0; number < 100; ++number) {
    remember({"b"}, "{\"n\": " + std::to_string(number) + "}", tokens(100, 1));
  }
  BOOST_TEST(recall(reply(R"({"n": 0})"), {"b"}).empty());
  BOOST_TEST(recall(reply(R"({"n": 99})"), {"b"}).size() == 100U);
  BOOST_TEST(recall(reply(same)) == tokens({1, 2}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
