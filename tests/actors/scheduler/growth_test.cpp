// Admission when the pool holds a third of what the requests grow to.
#include <cmath>
#include <map>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe::simulation {
namespace {

constexpr std::int32_t clients = 24;
constexpr std::int32_t prompt_tokens = 100;
constexpr std::int32_t mean_reply = 400;

enum class spread : std::uint8_t { none, uniform, exponential };

std::int32_t reply_length(spread shape, std::int32_t request) {
  const double share = (static_cast<double>(mix(mix(request, 1), 2) >> 44U) + 0.5) / (1 << 20);
  const double factor = shape == spread::none      ? 1
                        : shape == spread::uniform ? 0.25 + 1.5 * share
                                                   : -std::log(share);
  return std::clamp(static_cast<std::int32_t>(factor * mean_reply), 1, 3000);
}

/// Each client sends `rounds` requests, one after another. Without `max_tokens`, each states its
/// true length. With it, the reply is dropped at that length, as at a stop string.
void check_load(cache_geometry geometry, std::optional<std::int32_t> max_tokens, spread shape,
                std::int32_t rounds) {
  const std::int64_t each =
      geometry.state_bytes + pages_for(prompt_tokens + mean_reply) * geometry.page_bytes();
  fake_engine engine(geometry, {.cache_memory = clients * each / 3});
  std::map<sequence_id, std::int32_t> open;
  std::int32_t sent = 0;
  do {
    for (; std::ssize(open) < clients && sent < clients * rounds; ++sent) {
      const std::int32_t length = reply_length(shape, sent);
      const sequence_id id = engine.submit({.prompt = text(sent, prompt_tokens),
                                            .max_tokens = max_tokens.value_or(length),
                                            .stop_tokens = {poison}});
      open[id] = length;
    }
    engine.step();
    std::erase_if(open, [&](const auto& entry) {
      const bool is_done = std::ssize(engine.reply_to(entry.first).tokens) >= entry.second;
      if (is_done) {
        engine.drop(entry.first);
      }
      return is_done;
    });
  } while (!open.empty() || sent < clients * rounds);
  engine.drain();

  const engine_stats stats = engine.stats();
  const std::int64_t needed = sent * prompt_tokens + stats.generated_tokens;
  const std::int64_t twice = stats.prefill_tokens - sent * prompt_tokens;
  const double at_once =
      static_cast<double>(stats.generated_tokens) / static_cast<double>(stats.steps);
  BOOST_TEST_MESSAGE("state " << geometry.state_bytes << ", max_tokens " << max_tokens.value_or(0)
                              << ", spread " << static_cast<int>(shape) << ": "
                              << 100 * twice / needed << "% twice, " << at_once << " at once");
  BOOST_TEST(10 * twice <= needed);
  // One reply of exponential length may take most of this pool.
  const bool is_erratic = shape == spread::exponential;
  // With equal lengths, reserving each whole length in advance would run a third of them at once.
  BOOST_TEST(at_once >= (is_erratic ? 0.6 : 0.8) * clients / 3);
}

}  // namespace

BOOST_AUTO_TEST_CASE(a_tight_pool_computes_little_twice_and_stays_busy) {
  const std::vector<std::optional<std::int32_t>> limits{std::nullopt, 3900};
  for (const std::int64_t state_words : {0, 256}) {
    for (const auto max_tokens : limits) {
      for (const spread shape : {spread::none, spread::uniform, spread::exponential}) {
        BOOST_TEST_INFO_SCOPE(state_words << " " << max_tokens.value_or(0) << " "
                                          << static_cast<int>(shape));
        check_load(fake_geometry(state_words), max_tokens, shape, 4);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_high_max_tokens_holds_nobody_back_once_replies_have_been_short) {
  constexpr cache_geometry geometry = fake_geometry(64);
  fake_engine engine(geometry, {.cache_memory = 100 * geometry.page_bytes()});
  const auto burst = [&] {
    const std::int64_t before = engine.stats().steps;
    for (std::int32_t topic = 0; topic < clients; ++topic) {
      engine.submit({.prompt = text(topic, 10),
                     .max_tokens = 5000,
                     .min_tokens = 20,
                     .stop_tokens = {0, 1, 2, 3, 4, 5, 6, 7}});
    }
    engine.drain();
    return engine.stats().steps - before;
  };
  burst();
  BOOST_TEST(burst() < 40);
}

}  // namespace troupe::simulation
