// What hits in a pool with room to spare. The fake engine checks each output against a cold run.
#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::simulation {
namespace {

constexpr std::int64_t roomy = 4 << 20;
/// The tokens that open the assistant's turn, after the last message.
constexpr std::int32_t reply_header = 3;

struct hybrid {
  fake_engine engine{fake_geometry(5384), {.cache_memory = roomy}};
};

sequence_spec chat(const std::vector<token_id>& messages, std::int32_t system_tokens,
                   std::int32_t max_tokens) {
  return {.prompt = join(messages, text(99, reply_header)),
          .boundaries = {system_tokens, static_cast<std::int32_t>(messages.size())},
          .max_tokens = max_tokens};
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(hits, hybrid)

BOOST_AUTO_TEST_CASE(a_repeated_prompt_hits_all_but_its_last_token) {
  for (const std::int32_t length : {1, 2, 63, 64, 65, 128, 384, 401}) {
    BOOST_TEST(engine.hit(text(length, length)) == 0);
    BOOST_TEST(engine.hit(text(length, length)) == length - 1);
    BOOST_TEST(engine.hit(text(length, length)) == length - 1);
  }
}

BOOST_AUTO_TEST_CASE(a_fork_hits_the_last_page_boundary_and_then_the_fork_itself) {
  const auto fork = [](std::int32_t topic) { return join(text(0, 390), text(topic, 11)); };
  BOOST_TEST(engine.hit(fork(1)) == 0);
  const cache_usage second = engine.run({.prompt = fork(2), .max_tokens = 1}).cache;
  BOOST_TEST(second.cached_tokens == 384);
  BOOST_TEST(second.matched_tokens == 390);
  BOOST_TEST(engine.hit(fork(3)) == 390);
  BOOST_TEST(engine.stats().cache.tokens_without_checkpoint == 6);
}

BOOST_AUTO_TEST_CASE(a_fork_inside_a_long_prompt_hits_a_waypoint) {
  engine.hit(text(0, 20'000));
  BOOST_TEST(engine.hit(join(text(0, 5000), text(1, 10))) == 4096);
}

BOOST_AUTO_TEST_CASE(the_second_chat_hits_the_whole_system_message) {
  for (const std::int32_t length : {1, 7, 64, 100, 1000}) {
    engine.run(chat(join(text(length, length), text(2, 30)), length, 5));
    const auto& second = engine.run(chat(join(text(length, length), text(3, 30)), length, 5));
    BOOST_TEST(second.cache.cached_tokens == length);
  }
}

BOOST_AUTO_TEST_CASE(each_turn_hits_the_last_prompt_and_reply_and_an_edit_hits_the_prompt) {
  auto messages = join(text(0, 10), text(1, 9));
  std::int32_t known = 0;
  std::vector<token_id> last_prompt;
  for (std::int32_t turn = 0; turn < 10; ++turn) {
    sequence_spec spec = chat(messages, 10, 40);
    if (turn % 2 == 1) {
      spec.stop_tokens = {1, 2};  // The step that is in flight by then consumes the stop token.
    }
    const reply& answer = engine.run(spec);
    BOOST_TEST(answer.cache.cached_tokens >= known - 1);
    last_prompt = spec.prompt;
    known = static_cast<std::int32_t>(spec.prompt.size() + answer.tokens.size());
    messages = join(join(spec.prompt, answer.tokens), text(2 + turn, 13));
  }
  const auto& edited = engine.run(chat(join(last_prompt, text(50, 30)), 10, 1));
  BOOST_TEST(edited.cache.cached_tokens == std::ssize(last_prompt) - 1);
}

BOOST_AUTO_TEST_CASE(a_cold_burst_computes_its_common_prefix_once_with_or_without_hints) {
  for (const bool hinted : {true, false}) {
    engine.flush();
    const engine_stats before = engine.stats();
    for (std::int32_t user = 1; user <= 16; ++user) {
      sequence_spec spec = chat(join(text(0, 1000), text(user, 20)), 1000, 1);
      spec.boundaries.resize(hinted ? 2 : 0);
      engine.submit(spec);
    }
    engine.drain();
    BOOST_TEST(engine.stats().prefill_tokens - before.prefill_tokens == 1000 + 16 * 23);
    BOOST_TEST(engine.stats().steps - before.steps == 2);
  }
}

BOOST_AUTO_TEST_CASE(samples_share_one_prefill) {
  for (const std::int32_t length : {2, 20, 401}) {
    const std::int64_t before = engine.stats().prefill_tokens;
    for (std::uint64_t seed = 0; seed < 4; ++seed) {
      engine.submit({.prompt = text(length, length), .sampling = {.seed = seed}, .max_tokens = 9});
    }
    engine.drain();
    BOOST_TEST(engine.stats().prefill_tokens - before == length + 3);
  }
}

BOOST_AUTO_TEST_CASE(a_cancelled_prefill_is_resumed_and_its_follower_goes_on) {
  fake_engine chunked(fake_geometry(5384), {.cache_memory = roomy, .chunked_prefill_size = 100});
  const sequence_id leader = chunked.submit({.prompt = text(0, 900), .max_tokens = 1});
  const sequence_id follower = chunked.submit({.prompt = text(0, 900), .max_tokens = 1});
  chunked.step();
  chunked.drop(leader);
  chunked.drain();
  BOOST_TEST(chunked.reply_to(follower).cache.cached_tokens == 300);
  BOOST_TEST(chunked.stats().prefill_tokens == 900);
}

BOOST_AUTO_TEST_CASE(namespaces_share_neither_rows_nor_checkpoints_nor_work_in_flight) {
  const std::vector<cache_namespace> owners{
      {"", "a"}, {"a", ""}, {"a", "b"}, {"ab", ""}, {"b", "b"}};
  std::vector<sequence_id> ids;
  ids.reserve(owners.size());
  for (const cache_namespace& owner : owners) {
    ids.push_back(engine.submit({.prompt = text(0, 200), .owner = owner}));
  }
  engine.drain();
  for (const sequence_id id : ids) {
    BOOST_TEST(engine.reply_to(id).first_step == 1);
    BOOST_TEST(engine.reply_to(id).cache.matched_tokens == 0);
  }
  BOOST_TEST(engine.run({.prompt = text(0, 200)}).cache.matched_tokens == 0);
  BOOST_TEST(engine.run({.prompt = text(0, 200), .owner = {"a", "b"}}).cache.cached_tokens == 199);
}

BOOST_AUTO_TEST_CASE(a_hit_stops_before_the_scored_tokens_and_leaves_a_checkpoint_there) {
  engine.hit(text(0, 401));
  const sequence_spec scored{.prompt = text(0, 401), .logprobs = {.prompt_after = 390}};
  BOOST_TEST(engine.run(scored).cache.cached_tokens == 384);
  BOOST_TEST(engine.run(scored).cache.cached_tokens == 390);
}

BOOST_AUTO_TEST_CASE(a_note_that_the_history_drops_costs_little_from_the_third_turn_on) {
  for (const std::int32_t note : {5, 300}) {
    std::vector<token_id> history = text(note, 40);
    for (std::int32_t turn = 1; turn <= 5; ++turn) {
      const auto shared = std::ssize(history) - (turn == 1 ? 0 : 20);
      history = join(history, text(turn, 900));
      const auto hit =
          engine.run(chat(join(history, text(10 + turn, note + turn)), 40, 1)).cache.cached_tokens;
      BOOST_TEST((turn < 3 || shared - hit <= 40 + note / 4),
                 "turn " << turn << " hits " << hit << " of " << shared);
      history = join(history, text(20, 20));
    }
  }
}

BOOST_AUTO_TEST_CASE(other_questions_after_one_opening_are_not_taken_for_notes) {
  engine.run(chat(join(text(0, 200), text(1, 10)), 200, 1));
  const auto taken_by = [&](const std::vector<token_id>& question) {
    const auto before = engine.stats().cache.checkpoints_taken;
    engine.run(chat(join(text(0, 200), question), 200, 1));
    return engine.stats().cache.checkpoints_taken - before;
  };
  const auto with_one_sibling = taken_by(text(2, 600));
  BOOST_TEST(with_one_sibling == taken_by(text(3, 600)));
}

BOOST_AUTO_TEST_CASE(a_model_without_states_hits_at_any_token) {
  fake_engine plain(fake_geometry(0), {.cache_memory = roomy});
  plain.hit(text(0, 401));
  for (const std::int32_t shared : {1, 63, 64, 65, 300, 400}) {
    BOOST_TEST(plain.hit(join(text(0, shared), text(shared, 5))) == shared);
  }
  BOOST_TEST(plain.stats().cache.checkpoints_taken == 0);
}

BOOST_AUTO_TEST_CASE(a_disabled_cache_keeps_nothing_and_holds_nobody_back) {
  fake_engine off(fake_geometry(100), {.cache_memory = roomy, .disable_radix_cache = true});
  off.submit({.prompt = text(0, 200), .max_tokens = 1});
  off.submit({.prompt = text(0, 200), .max_tokens = 1});
  off.drain();
  BOOST_TEST(off.stats().steps == 1);
  BOOST_TEST(off.hit(text(0, 200)) == 0);
  BOOST_TEST(off.stats().cache.free_bytes == roomy);
}

BOOST_AUTO_TEST_CASE(what_a_failed_sequence_computed_is_discarded) {
  engine.hit(text(0, 100));
  const std::int64_t free_bytes = engine.stats().cache.free_bytes;
  const auto& failed = engine.run({.prompt = join(text(1, 100), {poison}), .max_tokens = 5});
  BOOST_TEST((failed.end && failed.end->reason == finish_reason::failed));
  BOOST_TEST(engine.stats().cache.free_bytes == free_bytes);
  BOOST_TEST(engine.hit(text(0, 100)) == 99);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::simulation
