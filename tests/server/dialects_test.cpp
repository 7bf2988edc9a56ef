// What the parsers hand to the engine. The replies' shapes are tested end to end.

#include <boost/test/unit_test.hpp>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/call.hpp"
#include "troupe/server/dialects/openai/responses.hpp"

namespace troupe::server {
namespace {

struct fixture {
  generate_request chat(const std::string& fields) const {
    const auto body = R"({"messages":[{"role":"user","content":"hi"}])" + fields + "}";
    return parse_chat_completion(body, context).prompts.at(0);
  }

  server_options options;
  model_info model{.default_sampling = {.temperature = 0.5F, .top_k = 20}};
  parse_context context{options, model};
};

BOOST_FIXTURE_TEST_SUITE(dialects, fixture)

BOOST_AUTO_TEST_CASE(each_route_has_its_own_defaults) {
  BOOST_TEST(!chat("").stop.max_tokens);
  BOOST_TEST(chat("").sampling.temperature == 0.5F);
  BOOST_TEST(chat(R"(,"top_k":-1)").sampling.top_k == 0);
  const auto completion = parse_completion(R"({"prompt":"p"})", context).prompts.at(0);
  BOOST_TEST(completion.stop.max_tokens.value() == 16);
  BOOST_TEST(completion.sampling.temperature == 1.F);
  BOOST_TEST(parse_generate(R"({"text":"p"})", context).prompts[0].stop.max_tokens.value() == 128);
  options.use_model_sampling_defaults = false;
  BOOST_TEST(chat("").sampling.temperature == 1.F);
}

BOOST_AUTO_TEST_CASE(every_sampling_field_reaches_the_engine) {
  const auto asked = chat(R"(,"temperature":2,"top_k":3,"top_p":0.5,"min_p":0.25,"seed":-1,
      "frequency_penalty":1,"presence_penalty":-1,"repetition_penalty":1.5,"logit_bias":{"7":-4},
      "max_tokens":1,"max_completion_tokens":9,"min_tokens":2,"stop":"s","stop_token_ids":[5],
      "ignore_eos":true,"no_stop_trim":true,"skip_special_tokens":false,"n":4)");
  const auto& sampling = asked.sampling;
  BOOST_TEST((sampling.temperature == 2 && sampling.top_k == 3 && sampling.top_p == 0.5F));
  BOOST_TEST((sampling.min_p == 0.25F && sampling.seed == ~std::uint64_t{0}));
  BOOST_TEST((sampling.frequency_penalty == 1 && sampling.presence_penalty == -1));
  BOOST_TEST(sampling.repetition_penalty == 1.5F);
  BOOST_TEST((sampling.logit_biases.at(0).token == 7 && sampling.logit_biases[0].bias == -4));
  BOOST_TEST((asked.stop.max_tokens == 9 && asked.stop.min_tokens == 2));
  BOOST_TEST((asked.stop.shared_strings->at(0) == "s" && asked.stop.tokens.at(0) == 5));
  BOOST_TEST((asked.stop.ignore_eos && asked.stop.keep_stop_text));
  BOOST_TEST((!asked.skip_special_tokens && asked.samples == 4));
}

BOOST_AUTO_TEST_CASE(a_salt_and_an_extra_key_never_collide) {
  BOOST_TEST(chat(R"(,"cache_salt":"ab","extra_key":"c")").cache_salt !=
             chat(R"(,"cache_salt":"a","extra_key":"bc")").cache_salt);
  BOOST_TEST(chat(R"(,"cache_salt":"a")").cache_salt != chat(R"(,"extra_key":"a")").cache_salt);
}

BOOST_AUTO_TEST_CASE(the_items_of_one_answer_become_one_message) {
  const auto parsed = parse_response_request(R"({"instructions":"i","input":[
      {"role":"user","content":[{"type":"input_text","text":"q"}]},
      {"type":"reasoning","content":[{"type":"reasoning_text","text":"r"}]},
      {"type":"message","role":"assistant","content":[{"type":"output_text","text":"a"}]},
      {"type":"function_call","call_id":"1","name":"f","arguments":"{ }"},
      {"type":"function_call","call_id":"2","name":"f","arguments":{"x": 1}},
      {"type":"function_call_output","call_id":"1","output":"o"}]})",
                                             context);
  const auto& messages = std::get<chat_prompt>(parsed.call.prompts.at(0).prompt).messages;
  BOOST_REQUIRE(messages.size() == 4U);
  BOOST_TEST(messages[2].reasoning + messages[2].content == "ra");
  BOOST_TEST(messages[2].tool_calls.at(0).arguments == "{ }");
  BOOST_TEST(messages[2].tool_calls.at(1).arguments == R"({"x":1})");
  BOOST_TEST(messages[3].role + messages[3].tool_call_id == "tool1");
}

BOOST_AUTO_TEST_CASE(a_response_keeps_its_tokens_without_the_stop) {
  const auto parsed = parse_response_request(R"({"input":"q"})", context);
  auto& reply = *parsed.call.reply;
  reply.accept({{.prompt_tokens = 3}}, 1);
  reply.stream({{0, {.tokens = {1, 2}}}});
  reply.stream({{0, {.tokens = {3, 9}, .end = generation_end{.stop_token = 9}}}});
  BOOST_TEST((parsed.result->answer.value().generated_tokens == std::vector<token_id>{1, 2, 3}));
}

BOOST_AUTO_TEST_CASE(a_stream_that_repeats_its_output_grows_in_proportion) {
  const auto stream = [&](int tokens) {
    const auto call = parse_generate(R"({"text":"p","stream":true})", context);
    call.reply->accept({{}}, 1);
    event_list events;
    for (int token = 1; token <= tokens; ++token) {
      generation_delta delta{.tokens = {1}};
      add_text(delta, std::string(200, 'a'));
      delta.end = token == tokens ? std::optional(generation_end{}) : std::nullopt;
      const auto more = call.reply->stream({{0, delta}});
      events.insert(events.end(), more.begin(), more.end());
    }
    const json::document last(events.at(events.size() - 2).data, 16);
    BOOST_TEST(std::ssize(last.root()["text"].string()) == 200 * tokens);
    return events;
  };
  BOOST_TEST(stream(50).size() == 51U);
  std::size_t bytes = 0;
  for (const auto& each : stream(1000)) {
    bytes += each.data.size();
  }
  BOOST_TEST(bytes < 1000U * 17000);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
