// The orders of events that a real engine and socket produce only by chance.

#include <boost/test/unit_test.hpp>

#include "fakes.hpp"
#include "troupe/server/service/compute.hpp"
#include "troupe/server/service/dispatcher.hpp"

namespace troupe::server {
namespace {

struct fixture {
  ~fixture() {
    for (const auto& each : clients) {
      each->work.reset();
    }
  }

  /// Each call comes from a new `client`.
  void start(std::string_view body, tenant_id tenant = 1) {
    client = clients.emplace_back(std::make_shared<recorded_client>(buffers, tenant));
    jobs.start(jobs.admit(), parse_completion(body, {options, model}), http_channel(client),
               nullptr);
  }
  void accept(std::size_t prompt) {
    engine.orders.at(prompt).answer(generation_accepted{request_id(prompt), 5});
  }
  void say(std::size_t prompt, const std::string& text, std::size_t tokens = 1) {
    generation_delta delta{.tokens = std::vector<token_id>(tokens)};
    add_text(delta, text);
    engine.orders.at(prompt).deliver(std::move(delta));
  }
  void end(std::size_t prompt, const generation_end& how = {}) {
    engine.orders.at(prompt).deliver({.end = how});
  }

  server_options options{.engine = {.max_running_requests = 100, .max_queued_requests = 500},
                         .api_keys = {"first", "second"}};
  model_info model;
  manual_loop loop;
  scripted_engine engine;
  request_metrics metrics;
  refusal_log refusals{loop, false};
  dispatcher jobs{{options, loop, engine, metrics, refusals}};
  std::shared_ptr<shared_budget> buffers =
      std::make_shared<shared_budget>(4 << 20, 2, small_buffer_bytes);
  std::vector<std::shared_ptr<recorded_client>> clients;
  std::shared_ptr<recorded_client> client;
};

BOOST_FIXTURE_TEST_SUITE(jobs, fixture)

BOOST_AUTO_TEST_CASE(a_slow_reader_gets_merged_output_and_keeps_the_window_shut) {
  start(R"({"prompt":"p","stream":true})");
  accept(0);
  const auto window = engine.orders[0].request.window.value();
  for (int count = 0; count < window; ++count) {
    say(0, "x");
  }
  BOOST_TEST(engine.orders[0].acknowledged == 0);
  client->read();
  BOOST_TEST(engine.orders[0].acknowledged == window);
  BOOST_TEST(client->has('"' + std::string(window - 1, 'x') + '"'));
}

BOOST_AUTO_TEST_CASE(a_late_refusal_in_a_batch_is_a_status_and_cancels_the_rest) {
  start(R"({"prompt":["a","b"],"stream":true,"logprobs":1})");
  accept(0);
  say(0, "early");
  engine.orders[1].answer(error{errc::invalid_request, "too many", "top_logprobs"});
  BOOST_TEST(client->status == 400);
  BOOST_TEST(client->has(R"("param":"logprobs")"));
  BOOST_TEST(!engine.orders[0].running);
  BOOST_TEST(jobs.is_idle());
}

BOOST_AUTO_TEST_CASE(a_failure_before_the_first_token_is_a_status) {
  start(R"({"prompt":"p","stream":true})");
  accept(0);
  end(0, {.reason = finish_reason::failed, .error = error{errc::worker_failed, "gone"}});
  BOOST_TEST(client->status == 503);
}

BOOST_AUTO_TEST_CASE(a_failure_waits_for_a_write_on_another_thread) {
  start(R"({"prompt":"p","stream":true})");
  accept(0);
  say(0, "first");
  client->read();
  say(0, "large", light_reply_entries + 1);
  end(0, {.reason = finish_reason::failed, .error = error{errc::worker_failed, "gone"}});
  BOOST_TEST(!client->has("gone"));
  loop.run();
  BOOST_TEST(client->has(R"(data: {"error":{"message":"gone")"));
  BOOST_TEST(client->text.ends_with("data: [DONE]\n\n"));
  BOOST_TEST(refusals.totals().at(503) == 1);
  BOOST_TEST(jobs.is_idle());
}

BOOST_AUTO_TEST_CASE(a_client_may_leave_during_a_write_on_another_thread) {
  start(R"({"prompt":"p","stream":true})");
  accept(0);
  say(0, "large", light_reply_entries + 1);
  client->work.reset();
  BOOST_TEST(!engine.orders[0].running);
  loop.run();
  say(0, "late");
  BOOST_TEST(client->text.empty());
  BOOST_TEST(metrics.aborted == 1);
}

BOOST_AUTO_TEST_CASE(an_abort_that_precedes_the_acceptance_is_not_lost) {
  start(R"({"prompt":["a","b"],"rid":["x","y"]})");
  jobs.abort("y", 1);
  accept(0);
  accept(1);
  BOOST_TEST(!engine.orders[0].cancelled);
  BOOST_TEST(engine.orders[1].cancelled);
}

BOOST_AUTO_TEST_CASE(keep_alive_comments_wait_for_the_acceptance) {
  options.sse_keep_alive_interval = seconds(1);
  start(R"({"prompt":"p","stream":true})");
  loop.run();
  BOOST_TEST(client->status == 0);
  accept(0);
  loop.run();
  loop.run();
  BOOST_TEST(client->text == ": keep-alive\n\n");
}

BOOST_AUTO_TEST_CASE(draining_waits_for_open_jobs) {
  start(R"({"prompt":"p"})");
  accept(0);
  bool drained = false;
  jobs.drain([&] { drained = true; });
  loop.run();
  BOOST_TEST(!drained);
  end(0);
  loop.run();
  BOOST_TEST(drained);
  BOOST_TEST(client->status == 200);
}

std::string batch_of(int prompts, const std::string& more = "") {
  std::string body = R"({"prompt":["p")";
  for (int index = 1; index < prompts; ++index) {
    body += R"(,"p")";
  }
  return body + "]" + more + "}";
}

BOOST_AUTO_TEST_CASE(prompts_name_their_tenant_and_request) {
  start(batch_of(2), 1);
  start(batch_of(1), 1);
  start(batch_of(1), 2);
  const auto asked = [&](int index) -> auto& {
    return engine.orders.at(index).request;
  };
  BOOST_TEST(asked(0).group.value() == asked(1).group.value());
  BOOST_TEST(asked(0).group.value() != asked(2).group.value());
  BOOST_TEST(asked(0).tenant == asked(2).tenant);
  BOOST_TEST(asked(0).tenant != asked(3).tenant);
  BOOST_TEST(asked(0).tenant.find("first") == std::string::npos);
}

BOOST_AUTO_TEST_CASE(an_abort_reaches_prompts_that_are_not_yet_submitted) {
  start(batch_of(100));
  BOOST_TEST(engine.orders.size() < 100U);
  jobs.abort_all();
  for (std::size_t prompt = 0; prompt < 100; ++prompt) {
    accept(prompt);
    BOOST_TEST(engine.orders[prompt].cancelled);
  }
}

BOOST_AUTO_TEST_CASE(a_tenant_that_fills_the_queue_leaves_places_for_another) {
  for (int count = 0; count < 6; ++count) {
    start(batch_of(1, R"(,"n":100)"), 1);
  }
  BOOST_TEST(client->status == 429);
  start(batch_of(1, R"(,"n":100)"), 2);
  BOOST_TEST(client->status == 0);
  clients.front()->work.reset();
  start(batch_of(1, R"(,"n":100)"), 1);
  BOOST_TEST(client->status == 0);
}

BOOST_AUTO_TEST_CASE(unwritten_output_counts_against_the_buffers) {
  const auto echo = [&](std::size_t order, tenant_id tenant) {
    start(R"({"prompt":"p","echo":true,"n":100})", tenant);
    engine.orders.at(order).answer(
        generation_accepted{request_id(order),
                            1,
                            {{.id = 5, .bytes = std::string(tenant == 1 ? 20'000 : 2'000, 'x')}}});
    return client->status;
  };
  BOOST_TEST(echo(0, 1) == 0);
  BOOST_TEST(echo(1, 1) == 429);
  BOOST_TEST(echo(2, 2) == 0);
}

BOOST_AUTO_TEST_CASE(a_stream_gives_back_what_it_has_written) {
  start(R"({"prompt":"p","stream":true})");
  accept(0);
  say(0, "first");
  say(0, "held", 100);
  BOOST_TEST(client->held->size() > 0);
  client->read();
  BOOST_TEST(client->held->size() == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
