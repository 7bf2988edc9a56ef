// The engine as a host program sees it, with the demo model.
#include <thread>

#include <boost/test/unit_test.hpp>
#include <caf/io/middleman.hpp>
#include <caf/scoped_actor.hpp>

#include "troupe/actors/engine/spawn.hpp"
#include "troupe/tests/support/model_copy.hpp"

CAF_BEGIN_TYPE_ID_BLOCK(host, caf::first_custom_type_id)
CAF_ADD_TYPE_ID(host, (std::vector<double>))
CAF_END_TYPE_ID_BLOCK(host)

namespace troupe {
namespace {

engine_options demo_options() {
  return {.model_path = testing::demo_model,
          .device = device_kind::cpu,
          .cpu_threads = 1,
          .cache_memory = 64 << 20};
}

generate_request question(const std::string& code) {
  return {.prompt = chat_prompt{.messages = {{"system", "Mira's code is " + code + "."},
                                             {"user", "What is Mira's code?"}}},
          .sampling = {.temperature = 0}};
}

generate_request endless() {
  return {.prompt = token_prompt{{1, 2, 3}}, .stop = {.max_tokens = 20'000, .ignore_eos = true}};
}

struct host_config : caf::actor_system_config {
  host_config() {
    compat::register_block<caf::id_block::host>(*this);
    register_types(*this);
    compat::load_module<caf::io::middleman>(*this);
    compat::use_sleeping_scheduler(*this, 2);
  }
};

/// A blocking client, which is its own stream's sink.
class client {
public:
  client(caf::actor_system& system, engine_actor engine)
      : self_(system), engine_(std::move(engine)) {}

  template <class Reply, class... Elements>
  Reply ask(Elements... elements) {
    std::optional<Reply> reply;
    error refusal;
    compat::request(self_.ptr(), engine_, std::move(elements)...)
        .receive([&](Reply& given) { reply = std::move(given); },
                 [&](const caf::error& cause) { refusal = from_caf_error(cause); });
    if (!reply) {
      throw failure(refusal.code, refusal.message);
    }
    return *reply;
  }

  request_id start(const generate_request& request) {
    return ask<generation_accepted>(request, caf::actor_cast<stream_sink>(self_.ptr())).request;
  }

  generation_delta next() {
    generation_delta received;
    self_->receive([&](generation_delta& delta) { received = std::move(delta); });
    return received;
  }

  /// The last delta, with all of the text.
  generation_delta finish() {
    for (std::string text;;) {
      auto delta = next();
      text += delta.text;
      if (delta.end) {
        delta.text = text;
        return delta;
      }
    }
  }

  generation_delta run(const generate_request& request) {
    start(request);
    return finish();
  }

  template <class Condition>
  void await_stats(Condition condition) {
    while (!condition(ask<engine_stats>(get_stats{}))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

private:
  caf::scoped_actor self_;
  engine_actor engine_;
};

struct host {
  host_config config;
  caf::actor_system system{config};
  std::vector<engine_actor> engines;
  engine_actor engine = spawn(demo_options());
  client user{system, engine};

  host() { user.ask<model_info>(await_ready{}); }
  host(const host&) = delete;
  host& operator=(const host&) = delete;
  ~host() {
    for (const auto& each : engines) {
      caf::anon_send_exit(each, caf::exit_reason::user_shutdown);
    }
  }

  engine_actor spawn(const engine_options& options) {
    return engines.emplace_back(spawn_engine(system, options));
  }
};

BOOST_FIXTURE_TEST_SUITE(embedded, host, *boost::unit_test::timeout(300))

BOOST_AUTO_TEST_CASE(two_engines_share_a_system_but_no_cache) {
  client other(system, spawn(demo_options()));
  other.ask<model_info>(await_ready{});
  BOOST_TEST(user.run(question("4821")).text == "Mira's code is 4821.");
  const auto elsewhere = other.run(question("4821"));
  BOOST_TEST(elsewhere.text == "Mira's code is 4821.");
  BOOST_TEST(elsewhere.cache.cached_tokens == 0);
}

BOOST_AUTO_TEST_CASE(a_warmed_prefix_is_hit) {
  auto warm_up = question("1307");
  warm_up.stop.max_tokens = 0;
  BOOST_TEST(user.run(warm_up).text.empty());
  const auto length = std::ssize(user.ask<tokenized>(tokenize_request{warm_up.prompt}).tokens);
  BOOST_TEST(user.run(question("1307")).cache.cached_tokens == length - 1);
  BOOST_TEST(user.ask<engine_stats>(get_stats{}).cache.hit_tokens == length - 1);
}

BOOST_AUTO_TEST_CASE(a_grammar_shapes_the_answer) {
  auto request = question("4821");
  request.grammar = std::make_shared<output_grammar>(
      output_grammar{grammar_kind::regex, R"(Mira's code is \d{4}!)"});
  BOOST_TEST(user.run(request).text == "Mira's code is 4821!");
}

BOOST_AUTO_TEST_CASE(a_closed_window_holds_output_back_and_loses_none) {
  auto request = endless();
  request.stop.max_tokens = 40;
  request.window = 1;
  const auto id = user.start(request);
  const auto first = user.next();
  user.await_stats([](const engine_stats& stats) { return stats.running == 0; });
  compat::anon_send(engine, acknowledge_deltas{id});
  const auto rest = user.next();
  BOOST_TEST(first.tokens.size() + rest.tokens.size() == 40U);
  BOOST_TEST(rest.end.has_value());
}

BOOST_AUTO_TEST_CASE(a_request_is_cancelled_by_message_or_by_its_clients_death) {
  compat::anon_send(engine, cancel_request{user.start(endless())});
  BOOST_TEST((user.finish().end.value().reason == finish_reason::cancelled));
  client(system, engine).start(endless());
  user.await_stats([](const engine_stats& stats) { return stats.running + stats.queued == 0; });
  BOOST_TEST(user.ask<engine_stats>(get_stats{}).generated_tokens < 20'000);
}

BOOST_AUTO_TEST_CASE(stopping_the_engine_ends_its_streams) {
  user.start(endless());
  caf::anon_send_exit(engine, caf::exit_reason::user_shutdown);
  BOOST_TEST((user.finish().end.value().error.value().code == errc::unavailable));
}

BOOST_AUTO_TEST_CASE(a_failed_start_is_an_answer) {
  auto options = demo_options();
  options.tp_size = 2;
  BOOST_CHECK_EXCEPTION(client(system, spawn(options)).ask<model_info>(await_ready{}), failure,
                        [](const failure& thrown) {
                          return std::string(thrown.what()).find("enable_worker_processes") !=
                                 std::string::npos;
                        });
}

BOOST_AUTO_TEST_CASE(the_handle_works_from_another_node) {
  const auto port = system.middleman().publish(engine, 0, "127.0.0.1");
  BOOST_TEST_REQUIRE(port.operator bool());
  host_config other_config;
  caf::actor_system other_node(other_config);
  const auto remote = other_node.middleman().remote_actor<engine_actor>("127.0.0.1", *port);
  BOOST_TEST_REQUIRE(remote.operator bool());
  client visitor(other_node, *remote);
  BOOST_TEST(visitor.run(question("5590")).text == "Mira's code is 5590.");
  BOOST_CHECK_EXCEPTION(
      visitor.start({.prompt = token_prompt{{-1}}}), failure,
      [](const failure& thrown) { return thrown.to_error().code == errc::invalid_request; });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe
