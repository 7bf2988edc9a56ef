// The real supervisor, scheduler and cache, with ranks that a seed kills, freezes and hangs in
// every phase. Answers come late and in any order. The fake engine checks each output against a
// cold run, and so that each request ends exactly once.
#include <map>

#include <boost/test/unit_test.hpp>

#include "troupe/actors/engine/supervisor.hpp"
#include "troupe/tests/simulation/fake_engine.hpp"
#include "troupe/tests/simulation/scenario.hpp"

namespace troupe::simulation {
namespace {

using namespace std::chrono_literals;
using engine::action;
using engine::event;
using engine::supervisor;
using kind = event::kind;
using tally = std::map<std::string, std::int32_t>;

constexpr cache_geometry geometry = fake_geometry(23);
/// The scheduler fails a request that was in flight in three crashes.
constexpr std::int32_t most_strikes_in_steps = 2;

/// The processes of one generation.
struct group {
  std::int64_t generation = 0;
  std::string phase = "joining";
  bool is_struck = false;  ///< It makes no more progress.
  std::int32_t silent_rank = -1;
  bool is_ending = false;
};

class world {
public:
  world(word seed, tally& seen)
      : random_(seed),
        seen_(seen),
        options_{.cache_memory = 40 * geometry.page_bytes(),
                 .chunked_prefill_size = 37,
                 .max_running_requests = 4,
                 .tp_size = random_.between(1, 4),
                 .separate_worker = true,
                 .worker_join_timeout = 20,
                 .watchdog_timeout = 10,
                 .max_restarts = random_.one_of({2, 20, 20})},
        rules_(options_),
        engine_(geometry, options_),
        strikes_left_(random_.between(1, 6)) {}

  void run() {
    for (std::int32_t turn = 0; !has_failed_ && (turn < 400 || !is_settled()); ++turn) {
      TROUPE_ENSURE(turn < 10'000);
      pass_time();
      deliver_due_answers();
      use_engine(turn);
      if (random_.one_in(25)) {
        strike();
      }
      TROUPE_ENSURE(!rules_.health().serving || is_resumed_);
    }
    if (has_failed_) {
      deliver_all_answers();
    } else {
      engine_.drain();
      ++seen_["runs in which every request ended"];
    }
  }

private:
  bool is_settled() const {
    return rules_.health().serving && !group_->is_struck &&
           std::ranges::all_of(requests_, [&](auto id) { return !!engine_.reply_to(id).end; });
  }

  void pass_time() {
    run_time_ += supervisor::tick_interval;
    if (random_.one_in(60)) {
      suspended_ += 1h;
      ++seen_["suspensions"];
    }
    tell({kind::tick});
    if (run_time_ % 1s == 0s) {
      send_heartbeats();
    }
  }

  void send_heartbeats() {
    for (std::int32_t rank = 0; group_ && !group_->is_ending && rank < options_.tp_size; ++rank) {
      if (rank != group_->silent_rank) {
        tell({kind::heartbeat, group_->generation, rank});
      }
    }
  }

  void use_engine(std::int32_t turn) {
    if (has_served_ && turn < 400 && random_.one_in(30)) {
      requests_.push_back(engine_.submit({.prompt = text(random_.below(3), random_.between(1, 150)),
                                          .max_tokens = random_.below(40)}));
    }
    if (!is_resumed_ || !group_) {
      return;
    }
    const bool is_busy = group_->is_struck || engine_.step();
    steps_ += is_busy && !group_->is_struck ? 1 : 0;
    tell({.what = kind::progress,
          .generation = group_->generation,
          .steps = steps_,
          .awaiting_step = is_busy});
  }

  void strike() {
    if (!group_ || group_->is_struck || strikes_left_ == 0 ||
        (!has_served_ && !random_.one_in(8)) ||
        (is_resumed_ && strikes_in_steps_ == most_strikes_in_steps)) {
      return;
    }
    const std::string how = std::array{"kills", "freezes", "hangs"}.at(random_.below(3));
    if (!has_served_ && how == "hangs" &&
        (group_->phase == "joined" || group_->phase == "loading")) {
      return;  // Nothing says how long the first load may take.
    }
    ++seen_[how + " while " + group_->phase];
    --strikes_left_;
    ++faults_;
    strikes_in_steps_ += is_resumed_ ? 1 : 0;
    may_fail_ = !has_served_ || (how != "kills" && group_->phase == "joining") || may_fail_;
    group_->is_struck = true;
    if (how == "freezes") {
      group_->silent_rank = random_.below(options_.tp_size);
    } else if (how == "kills") {
      after(500ms, [this, generation = group_->generation] {
        tell({.what = kind::lost, .generation = generation, .cause = {errc::worker_failed}});
        end_group(generation);
      });
    }
  }

  void tell(const event& news) {
    if (news.what == kind::pool_ready && news.generation < rules_.generation()) {
      ++seen_["stale answers"];
    }
    for (const action wanted : rules_.on(news, supervisor::time_point(run_time_ + suspended_))) {
      TROUPE_ENSURE(!has_failed_);
      carry_out(wanted, rules_.generation());
    }
  }

  void carry_out(action wanted, std::int64_t generation) {
    switch (wanted) {
      case action::check_model:
        return after(1s, [this, generation] {
          const bool has_changed = random_.one_in(10);
          faults_ += has_changed ? 1 : 0;
          tell({has_changed ? kind::lost : kind::checked, generation});
        });
      case action::start_group:
        TROUPE_ENSURE(!group_ && !is_resumed_);
        group_ = group{generation};
        return work_until(kind::joined, "joined", 500ms);
      case action::load:
        TROUPE_ENSURE(is_in_phase(generation, "joined"));
        group_->phase = "loading";
        return work_until(kind::pool_ready, "loaded", 6s);
      case action::resume:
        TROUPE_ENSURE(is_in_phase(generation, "loaded") && !is_resumed_);
        has_served_ = is_resumed_ = true;
        if (group_) {
          group_->phase = "serving";
        }
        return;
      case action::stop_group:
        return end_group(generation);
      case action::pause:
        TROUPE_ENSURE(rules_.health().restarts <= faults_);
        return after(2s, [this, generation] {
          is_resumed_ = false;
          engine_.crash();
          tell({kind::paused, generation});
        });
      case action::fail:
        TROUPE_ENSURE(may_fail_ || faults_ > options_.max_restarts);
        ++seen_["runs that gave up"];
        has_failed_ = true;
    }
  }

  bool is_in_phase(std::int64_t generation, std::string_view phase) const {
    return group_ && group_->generation == generation && group_->phase == phase;
  }

  /// The group reaches `phase` unless it is struck first. Its answer travels even if it dies then.
  void work_until(kind answer, const char* phase, std::chrono::milliseconds longest_travel) {
    after(2s, [=, this, generation = group_->generation] {
      if (group_ && group_->generation == generation && !group_->is_struck) {
        group_->phase = phase;
        send_heartbeats();
        after(longest_travel, [=, this] { tell({answer, generation}); });
      }
    });
  }

  void end_group(std::int64_t generation) {
    if (group_ && group_->generation == generation && !std::exchange(group_->is_ending, true)) {
      group_->is_struck = true;
      after(2s, [this, generation] {
        group_.reset();
        tell({kind::gone, generation});
      });
    }
  }

  void after(std::chrono::milliseconds longest, std::function<void()> answer) {
    answers_.emplace(run_time_ + 1ms * random_.below(longest.count()), std::move(answer));
  }

  void deliver_due_answers() {
    while (!answers_.empty() && answers_.begin()->first <= run_time_) {
      answers_.extract(answers_.begin()).mapped()();
    }
  }

  void deliver_all_answers() {
    while (!answers_.empty()) {
      pass_time();
      deliver_due_answers();
    }
  }

  dice random_;
  tally& seen_;
  engine_options options_;
  supervisor rules_;
  fake_engine engine_;

  std::chrono::milliseconds run_time_{};
  std::chrono::milliseconds suspended_{};
  std::multimap<std::chrono::milliseconds, std::function<void()>> answers_;
  std::optional<group> group_;
  std::vector<sequence_id> requests_;
  std::int64_t steps_ = 0;

  std::int32_t strikes_left_;
  std::int32_t strikes_in_steps_ = 0;
  std::int32_t faults_ = 0;
  bool has_served_ = false;
  bool is_resumed_ = false;  ///< The scheduler plans steps.
  bool may_fail_ = false;
  bool has_failed_ = false;
};

/// A supervisor whose first group serves, and a clock that ticks.
struct serving {
  explicit serving(const engine_options& options) : rules(options) {
    tell({kind::tick});
    bring_up();
  }

  std::vector<action> tell(const event& news) { return rules.on(news, now); }

  void bring_up() {
    for (const kind what :
         {kind::gone, kind::paused, kind::checked, kind::joined, kind::pool_ready}) {
      tell({what, rules.generation()});
    }
    BOOST_TEST_REQUIRE(rules.health().serving);
  }

  void wait(std::chrono::seconds time, bool awaiting_step) {
    for (const auto end = now + time; now < end;) {
      now += supervisor::tick_interval;
      tell({.what = kind::progress,
            .generation = rules.generation(),
            .awaiting_step = awaiting_step});
    }
  }

  action lose() { return tell({kind::lost, rules.generation()}).at(0); }

  supervisor rules;
  supervisor::time_point now;
};

}  // namespace

BOOST_AUTO_TEST_CASE(each_request_ends_once_wherever_ranks_fail) {
  tally seen;
  for (word seed = 0; seed < 1000; ++seed) {
    try {
      world(seed, seen).run();
    } catch (const std::exception& thrown) {
      BOOST_FAIL("seed " << seed << " failed: " << thrown.what());
    }
  }
  std::vector<std::string> paths{"suspensions", "stale answers", "runs that gave up",
                                 "runs in which every request ended"};
  for (const std::string how : {"kills", "freezes", "hangs"}) {
    for (const char* phase : {"joining", "joined", "loading", "loaded", "serving"}) {
      paths.push_back(how + " while " + phase);
    }
  }
  for (const auto& path : paths) {
    BOOST_TEST_MESSAGE(seen[path] << " " << path);
    BOOST_TEST(seen[path] > 0, "no seed had any " << path);
  }
}

BOOST_AUTO_TEST_CASE(restarts_are_limited_within_a_window) {
  serving engine({.separate_worker = true, .max_restarts = 2, .restart_window = 60});
  for (const auto wait : {30s, 30s, 29s}) {
    BOOST_TEST((engine.lose() == action::pause));
    engine.bring_up();
    engine.wait(wait, false);
  }
  BOOST_TEST(engine.rules.health().restarts == 3);
  BOOST_TEST((engine.lose() == action::fail));
}

BOOST_AUTO_TEST_CASE(a_stuck_gpu_is_unhealthy_before_the_watchdog_replaces_it) {
  for (const auto device : {device_kind::cuda, device_kind::cpu}) {
    serving engine({.device = device, .separate_worker = true});
    engine.wait(21s, true);
    BOOST_TEST(engine.rules.health().serving == (device == device_kind::cpu));
    engine.wait(1s, false);
    BOOST_TEST(engine.rules.health().serving);
    BOOST_TEST(engine.rules.health().restarts == 0);
  }
}

}  // namespace troupe::simulation
