#include "troupe/actors/worker/journal_keeper.hpp"

#include <map>
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::worker {
namespace {

using testing::page_at;
using testing::state_at;

constexpr std::int32_t seats = 8;
constexpr cache_geometry geometry{.token_bytes = 1, .state_bytes = 5 * page_tokens / 2};

/// Seat s has state s.
batch decodes(std::int32_t count) {
  batch work;
  for (std::int32_t seat = 0; seat < count; ++seat) {
    work.sequences.push_back({.seat = seat_id(seat), .state = state_at(seat)});
  }
  return work;
}

/// Plays the device: it counts what each state lacks, and checks the keeper's orders against that.
struct played_device {
  journal_keeper keeper;
  std::map<std::int64_t, std::vector<std::int64_t>> journals;  ///< The state of each update.
  std::map<std::int64_t, std::int32_t> lacking;                ///< By state.
  std::int32_t writes = 0;

  explicit played_device(std::int32_t count = seats) : keeper(geometry, seats, count) {}

  /// Returns the states that caught up.
  std::vector<std::int64_t> run(const batch& work) {
    std::vector<std::int64_t> caught_up;
    for (const auto& [state, journal, noted] : keeper.take_due(work)) {
      replay(state.index(), journal, noted);
      lacking[state.index()] = 0;
      caught_up.push_back(state.index());
    }
    if (!work.sequences.empty()) {
      pass(work);
    }
    return caught_up;
  }

  void replay(std::int64_t state, std::int32_t journal, std::int32_t noted) {
    BOOST_REQUIRE(noted == lacking[state]);
    BOOST_REQUIRE(noted == 0 || journals[journal] == std::vector(noted, state));
  }

  void pass(const batch& work) {
    const auto uses = keeper.plan(work);
    auto use = uses.begin();
    auto others = lacking;
    for (const batch_sequence& sequence : work.sequences) {
      if (const auto state = sequence.state->index(); sequence.length() == 1) {
        replay(state, use->journal, use->noted);
        if (!use->writes) {
          journals[use->journal].resize(use->noted);
          journals[use->journal].push_back(state);
        }
        lacking[state] = use->writes ? 0 : use->noted + 1;
        writes += use++->writes ? 1 : 0;
        others.erase(state);
      }
    }
    for (const auto& [state, updates] : others) {
      BOOST_REQUIRE(updates == 0);
    }
  }

  /// Leaves seats 1 to 3 and 5 to 7 lagging.
  void warm_up() {
    for (std::int32_t step = 0; step < 4; ++step) {
      run(decodes(seats));
    }
  }
};

BOOST_AUTO_TEST_SUITE(journals)

BOOST_AUTO_TEST_CASE(a_quarter_of_the_states_is_written_in_each_step) {
  played_device device;
  device.warm_up();
  for (std::int32_t step = 0; step < 9; ++step) {
    device.writes = 0;
    BOOST_TEST(device.run(decodes(seats)).empty());
    BOOST_TEST(device.writes == seats / 4);
  }
}

BOOST_AUTO_TEST_CASE(a_transfer_finds_whole_every_state_that_shares_a_byte_with_it) {
  const auto due_for = [](pool_transfer transfer) {
    played_device device;
    device.warm_up();
    return device.run({.transfers = {std::move(transfer)}});
  };
  using states = std::vector<std::int64_t>;
  BOOST_TEST(due_for(state_copy{state_at(1), state_at(6)}) == (states{1, 6}));
  BOOST_TEST(due_for(state_clear{state_at(3)}) == states{3});
  BOOST_TEST(due_for(page_copy{page_at(99), page_at(7)}) == (states{2, 3}));
  BOOST_TEST(due_for(page_copy{page_at(99), page_at(4)}) == states{1});
  BOOST_TEST(due_for(host_copy{.pages = {page_at(5)}, .state = state_at(7)}) == (states{2, 7}));
  BOOST_TEST(due_for(copy_fence{1}).empty());
}

BOOST_AUTO_TEST_CASE(only_a_decode_ever_meets_a_state_that_lags) {
  for (const std::int32_t count : {0, 3, seats}) {
    played_device device(count);
    std::mt19937 random(count);
    auto all = decodes(seats);
    for (std::int32_t step = 0; step < 2000; ++step) {
      std::swap(all.sequences[random() % seats].state, all.sequences[random() % 2].state);
      auto work = all;
      work.sequences[random() % seats].drafts.resize(random() % 2);
      work.sequences[random() % seats].tokens.resize(random() % 3);
      work.sequences.resize(random() % 4 == 0 ? random() % seats : seats);
      device.run(work);
    }
    BOOST_TEST(std::ssize(device.journals) <= count);
    BOOST_TEST(device.journals.empty() == (count == 0));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
