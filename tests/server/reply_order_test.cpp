// Reasoning, text and calls reach a client in the model's order, however deltas are cut or merged.
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/openai/responses.hpp"

namespace troupe::server {
namespace {

/// A reply as one string: each letter follows its kind, as in `r:a t:b c0:c c0:d`.
std::string spell(const std::string& kind, std::string_view letters) {
  std::string spelled;
  for (const char letter : letters) {
    spelled += kind + ":" + letter + " ";
  }
  return spelled;
}

struct script {
  std::vector<generation_delta> deltas;
  std::string spelled;
};

/// Draws a reply one letter at a time, and merges each into the last delta `merges` times in 4.
script draw_reply(std::mt19937& random, unsigned merges) {
  script drawn{.deltas = {{}}};
  std::int32_t calls = 0;
  for (char letter = 'a'; letter < 'q';) {
    const auto kind = static_cast<part_kind>(random() % 3);
    const bool is_call = kind == part_kind::call;
    tool_call_delta call{calls, "id", "c" + std::to_string(calls)};
    const auto name = is_call ? call.name : kind == part_kind::text ? "t" : "r";
    calls += is_call ? 1 : 0;
    for (auto count = 1 + random() % 3; count > 0; --count) {
      call.arguments = {letter++};
      generation_delta step;
      add_part(step, {kind, call.arguments, &call});
      drawn.spelled += spell(name, call.arguments);
      merge(random() % 4 < merges ? drawn.deltas.back() : drawn.deltas.emplace_back(), step);
      call = {call.index};
    }
  }
  drawn.deltas.back().end = generation_end{};
  return drawn;
}

event_list stream(reply& dialect, const script& drawn) {
  dialect.accept({{}}, 1);
  event_list events;
  for (const auto& delta : drawn.deltas) {
    const auto more = dialect.stream({{0, delta}});
    events.insert(events.end(), more.begin(), more.end());
  }
  return events;
}

std::string read_chunks(const event_list& events) {
  std::string spelled;
  for (const auto& each : events) {
    const json::document chunk(each.data == "[DONE]" ? "{}" : each.data, 16);
    const auto delta = chunk.root()["choices"].front()["delta"];
    spelled += spell("r", delta["reasoning_content"].string_or(""));
    spelled += spell("t", delta["content"].string_or(""));
    for (const auto& call : delta["tool_calls"].items(16)) {
      spelled += spell("c" + call["index"].dump(), call["function"]["arguments"].string());
    }
  }
  return spelled;
}

std::string read_response(const std::string& object) {
  const json::document response(object, 16);
  std::string spelled;
  for (const auto& item : response.root()["output"].items(32)) {
    const auto type = item["type"].string();
    spelled += type == "function_call"
                   ? spell(std::string(item["name"].string()), item["arguments"].string())
                   : spell(type == "message" ? "t" : "r", item["content"].front()["text"].string());
  }
  return spelled;
}

BOOST_AUTO_TEST_CASE(no_cut_or_merge_changes_the_order_of_a_reply) {
  const server_options options;
  const model_info model;
  const parse_context context{options, model};
  std::mt19937 random(1);
  for (unsigned trial = 0; trial < 200; ++trial) {
    const auto drawn = draw_reply(random, trial % 5);
    const auto chat = parse_chat_completion(R"({"messages":[{"role":"tool"}]})", context);
    BOOST_REQUIRE_EQUAL(read_chunks(stream(*chat.reply, drawn)), drawn.spelled);

    const auto response = parse_response_request(R"({"input":"q"})", context);
    stream(*response.call.reply, drawn);
    BOOST_REQUIRE_EQUAL(read_response(response.result->object), drawn.spelled);
  }
}

}  // namespace
}  // namespace troupe::server
