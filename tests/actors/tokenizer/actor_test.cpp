// The actor between a scheduler and a client, both played by the test.
#include <chrono>
#include <set>

#include <boost/test/unit_test.hpp>
#include <caf/scoped_actor.hpp>
#include <malloc.h>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/tokenizer_actor.hpp"

namespace troupe::tokenizer::test {
namespace {

using namespace std::chrono_literals;

/// Bounds a hang; no test waits for it.
constexpr auto patience = 60s;

template <class Message>
Message next_message(caf::scoped_actor& mailbox) {
  Message received;
  mailbox->receive([&](Message& message) { received = std::move(message); },
                   caf::after(patience) >> [] { BOOST_FAIL("no message came"); });
  return received;
}

struct configuration : caf::actor_system_config {
  configuration() {
    register_types(*this);
    compat::use_sleeping_scheduler(*this, 1);
  }
};

struct stage {
  stage() { ask<tokenizer_opened>(open_tokenizer{1 << 30}); }
  ~stage() { caf::anon_send_exit(tokenizer, caf::exit_reason::user_shutdown); }

  template <class... Elements>
  auto request(Elements... elements) {
    return compat::request(client.ptr(), tokenizer, std::move(elements)...);
  }

  template <class Result, class Pending>
  static Result result_of(Pending&& pending) {
    Result result;
    pending.receive([&](Result& answer) { result = std::move(answer); },
                    [](const caf::error& cause) { BOOST_FAIL(from_caf_error(cause).message); });
    return result;
  }

  template <class Result = generation_accepted, class Pending>
  static error error_of(Pending&& pending) {
    error fault{errc::internal, "no failure"};
    pending.receive([](Result&) {},
                    [&](const caf::error& cause) { fault = from_caf_error(cause); });
    return fault;
  }

  template <class Result, class Message>
  Result ask(Message message) {
    return result_of<Result>(request(std::move(message)));
  }

  /// Returns once the tokenizer has handled all that the client has sent.
  void catch_up() { ask<detokenized>(detokenize_request{}); }

  /// Takes the next submission as the scheduler, and gives `answer`.
  submit_sequences queue(const caf::result<sequences_queued>& answer = sequences_queued{}) {
    submit_sequences taken;
    scheduler->receive(
        [&](submit_sequences& submission, const step_output_sink&) {
          taken = std::move(submission);
          return answer;
        },
        caf::after(patience) >> [] { BOOST_FAIL("nothing was submitted"); });
    return taken;
  }

  /// Returns the id of the request's first sequence too.
  std::pair<generation_accepted, sequence_id> start(generate_request asked, const stream_sink& to) {
    auto pending = request(std::move(asked), to);
    const auto first = queue().first_id;
    return {result_of<generation_accepted>(pending), first};
  }

  void emit(std::vector<sequence_output> outputs) {
    compat::send(scheduler.ptr(), tokenizer, step_output{std::move(outputs)});
  }

  configuration config;
  caf::actor_system system{config};
  caf::scoped_actor scheduler{system};
  caf::scoped_actor client{system};
  stream_sink sink = caf::actor_cast<stream_sink>(client);
  tokenizer_actor tokenizer = spawn_tokenizer(system, demo_options(), demo_config(),
                                              caf::actor_cast<scheduler_actor>(scheduler));
};

generate_request hello(std::int32_t samples = 1) {
  return {.prompt = text_prompt{"Hello"}, .samples = samples};
}

/// Takes a helper some tenths of a second.
text_prompt huge_text() {
  return {repeat(repeat("Z", 1000), 4000)};
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(actor, stage)

BOOST_AUTO_TEST_CASE(a_request_streams_to_its_end) {
  auto asked = hello(2);
  asked.echo_prompt = true;
  asked.stop.strings = {"!"};
  const auto [accepted, first] = start(asked, sink);
  BOOST_TEST(accepted.prompt_tokens == std::ssize(encode("Hello")));
  BOOST_TEST(accepted.prompt.at(0).id == encode("Hello").front());

  const sequence_id second(first.value() + 1);
  emit({{first, byte_tokens("!")}, {second, byte_tokens("a")}});
  emit({{first, {1}}, {.id = second, .end = generation_end{finish_reason::length}}});
  BOOST_TEST(next_message<generation_delta>(client).end.value().stop_string.value() == "!");
  BOOST_TEST(next_message<generation_delta>(client).text == "a");
  const auto last = next_message<generation_delta>(client);
  BOOST_TEST((last.request == accepted.request && last.sample == 1 && last.end));
  BOOST_TEST((next_message<drop_sequences>(scheduler).sequences == std::vector{first}));
}

BOOST_AUTO_TEST_CASE(refusals_reach_the_client) {
  BOOST_TEST(error_of(request(hello(0), sink)).field == "n");
  BOOST_TEST(error_of(request(generate_request{token_prompt{tokens(5000, -1)}}, sink)).field ==
             "prompt");
  BOOST_TEST((error_of(request(hello(), stream_sink())).code == errc::invalid_request));

  auto pending = request(hello(), sink);
  queue(to_caf_error({errc::overloaded, "full"}));
  BOOST_TEST((error_of(pending).code == errc::overloaded));

  ask<tokenizer_opened>(open_tokenizer{100});
  BOOST_TEST(
      (error_of(request(generate_request{huge_text()}, sink)).code == errc::context_overflow));
}

BOOST_AUTO_TEST_CASE(unseeded_requests_differ) {
  std::set<std::uint64_t> seeds;
  for (int index = 0; index < 2; ++index) {
    auto pending = request(hello(), sink);
    seeds.insert(queue().seeds.at(0));
    result_of<generation_accepted>(pending);
  }
  BOOST_TEST(seeds.size() == 2U);
}

BOOST_AUTO_TEST_CASE(acknowledgement_and_cancellation) {
  auto asked = hello();
  asked.window = 1;
  const auto [accepted, sequence] = start(asked, sink);
  emit({{sequence, {1}}, {sequence, {2}}, {sequence, {3}}});
  BOOST_TEST(next_message<generation_delta>(client).tokens == tokens({1}));
  compat::send(client.ptr(), tokenizer, acknowledge_deltas{accepted.request});
  BOOST_TEST(next_message<generation_delta>(client).tokens == tokens({2, 3}));

  compat::send(client.ptr(), tokenizer, cancel_request{accepted.request});
  compat::send(client.ptr(), tokenizer, cancel_request{accepted.request});
  emit({{sequence, {4}}});
  BOOST_TEST(
      (next_message<generation_delta>(client).end.value().reason == finish_reason::cancelled));
  BOOST_TEST(next_message<drop_sequences>(scheduler).sequences.size() == 1U);
  catch_up();
  BOOST_TEST(!client->has_next_message());
  BOOST_TEST(!scheduler->has_next_message());
}

BOOST_AUTO_TEST_CASE(a_sink_that_ends_cancels_at_every_stage) {
  std::optional<caf::scoped_actor> reader(std::in_place, system);
  const auto doomed = caf::actor_cast<stream_sink>(*reader);
  const auto streaming = start(hello(), doomed).second;
  auto submitted = request(hello(2), doomed);
  auto encoding = request(generate_request{huge_text()}, doomed);
  catch_up();
  reader.reset();

  BOOST_TEST((error_of(submitted).code == errc::unavailable));
  BOOST_TEST((error_of(encoding).code == errc::unavailable));
  const auto late = queue().first_id;
  BOOST_TEST((next_message<drop_sequences>(scheduler).sequences == std::vector{streaming}));
  BOOST_TEST((next_message<drop_sequences>(scheduler).sequences ==
              std::vector{late, sequence_id(late.value() + 1)}));
}

BOOST_AUTO_TEST_CASE(huge_prompts_delay_no_other) {
  // More than there are helpers, and the actor system has one shared thread.
  for (int index = 0; index < 6; ++index) {
    compat::anon_send(tokenizer, generate_request{huge_text()}, sink);
  }
  const auto ordinary = repeat("word ", 2000);
  BOOST_TEST(start({text_prompt{ordinary}}, sink).first.prompt_tokens ==
             std::ssize(encode(ordinary)));
  const auto ids = ask<tokenized>(tokenize_request{text_prompt{ordinary}}).tokens;
  BOOST_TEST(ask<detokenized>(detokenize_request{ids}).text == ordinary);
}

BOOST_AUTO_TEST_CASE(a_tenant_that_fills_its_queue_locks_out_no_other) {
  auto options = demo_options();
  options.max_running_requests = 1;
  options.max_queued_requests = 1;
  caf::anon_send_exit(tokenizer, caf::exit_reason::user_shutdown);
  tokenizer =
      spawn_tokenizer(system, options, demo_config(), caf::actor_cast<scheduler_actor>(scheduler));

  // Two run and two wait. The texts are made first, so that none is done before the last is sent.
  std::vector texts(6, huge_text());
  const auto tokenize = [&](int index, const char* tenant) {
    return request(tokenize_request{std::move(texts[index]), tenant});
  };
  for (int index = 0; index < 3; ++index) {
    tokenize(index, "greedy");
  }
  auto last = tokenize(3, "greedy");
  auto surplus = tokenize(4, "greedy");
  auto other = tokenize(5, "other");
  BOOST_TEST((error_of<tokenized>(surplus).code == errc::overloaded));
  BOOST_TEST(!result_of<tokenized>(last).tokens.empty());
  BOOST_TEST(!result_of<tokenized>(other).tokens.empty());
}

BOOST_AUTO_TEST_CASE(a_bad_token_fails_only_its_request) {
  const auto broken = start(hello(), sink).second;
  const auto healthy = start(hello(), sink).second;
  emit({{broken, {5000}}, {healthy, {1}}});
  BOOST_TEST((next_message<generation_delta>(client).end.value().reason == finish_reason::failed));
  BOOST_TEST(next_message<generation_delta>(client).tokens == tokens({1}));
}

BOOST_AUTO_TEST_CASE(failing_ends_all_that_is_open) {
  start(hello(2), sink);
  auto submitted = request(hello(), sink);
  auto tokenizing = request(tokenize_request{huge_text()});
  compat::send(client.ptr(), tokenizer, fail_requests{{errc::worker_failed, "lost"}});
  BOOST_TEST(error_of(submitted).message == "lost");
  BOOST_TEST(error_of<tokenized>(tokenizing).message == "lost");
  for (int sample = 0; sample < 2; ++sample) {
    BOOST_TEST(next_message<generation_delta>(client).end.value().error.value().message == "lost");
  }
  client->wait_for(tokenizer);
}

BOOST_AUTO_TEST_CASE(one_sink_serves_many_requests_in_constant_memory) {
  const auto heap_after = [&](int requests) {
    while (requests-- > 0) {
      emit({{.id = start(hello(), sink).second, .end = generation_end{finish_reason::length}}});
      next_message<generation_delta>(client);
    }
    catch_up();
    return mallinfo2().uordblks;
  };
  const auto before = heap_after(200);
  // Less than the smallest allocation for each request.
  BOOST_TEST(heap_after(2000) < before + std::size_t{2000} * 16);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
