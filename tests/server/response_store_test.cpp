#include "troupe/server/service/response_store.hpp"

#include <boost/test/unit_test.hpp>

namespace troupe::server {
namespace {

constexpr response_store::audience everyone{.tenant = 1};
constexpr response_store::audience neighbour{.tenant = 2};

void add(response_store& store, const std::string& id, const std::string& previous,
         std::size_t bytes, response_store::audience owner = everyone) {
  const auto* earlier = store.find(previous, owner);
  store.add(
      {.id = id, .visible_to = owner, .history = earlier != nullptr ? earlier->history : nullptr},
      {{.role = id, .content = std::string(bytes, 'x')}});
}

std::string turns_of(response_store& store, const std::string& id) {
  std::string roles;
  if (const auto* found = store.find(id, everyone)) {
    for (const auto& message : response_store::messages_of(found->history)) {
      roles += message.role;
    }
  }
  return roles;
}

BOOST_AUTO_TEST_SUITE(stored_responses)

BOOST_AUTO_TEST_CASE(forks_share_their_history_which_outlives_its_id) {
  response_store store(1'000'000);
  add(store, "a", "", 100'000);
  add(store, "b", "a", 10);
  add(store, "c", "a", 10);
  BOOST_TEST(store.bytes() < 110'000);
  store.erase("a", everyone);
  BOOST_TEST(turns_of(store, "b") + turns_of(store, "c") == "abac");
  store.erase_all_of(everyone);
  BOOST_TEST(store.bytes() == 0);
}

BOOST_AUTO_TEST_CASE(the_id_that_was_used_longest_ago_goes_first) {
  response_store store(250'000);
  add(store, "a", "", 100'000);
  add(store, "b", "", 100'000);
  store.find("a", everyone);
  add(store, "c", "", 100'000);
  BOOST_TEST(turns_of(store, "a") + turns_of(store, "b") + turns_of(store, "c") == "ac");
  BOOST_TEST(store.bytes() <= 250'000);
}

BOOST_AUTO_TEST_CASE(a_conversation_that_cannot_fit_evicts_nothing) {
  response_store store(150'000);
  add(store, "a", "", 100'000);
  add(store, "b", "a", 100'000);
  BOOST_TEST(turns_of(store, "a") + turns_of(store, "b") == "a");
}

BOOST_AUTO_TEST_CASE(a_tenant_neither_sees_nor_displaces_another) {
  response_store store(1'000'000);
  add(store, "a", "", 200'000);
  add(store, "b", "", 200'000);
  for (int count = 0; count < 20; ++count) {
    add(store, std::to_string(count), "", count == 10 ? 900'000 : 200'000, neighbour);
    BOOST_TEST(store.bytes() <= 1'000'000);
  }
  BOOST_TEST(store.find("a", neighbour) == nullptr);
  store.erase("a", neighbour);
  BOOST_TEST(store.find("19", neighbour) != nullptr);
  BOOST_TEST(turns_of(store, "a") + turns_of(store, "b") == "ab");
}

BOOST_AUTO_TEST_CASE(responses_of_one_size_do_not_displace_those_of_another) {
  for (const auto& [kept, flood] : {std::pair{100, 200'000}, {200'000, 100}}) {
    response_store store(1'000'000);
    add(store, "a", "", kept);
    for (int total = 0; total < 2'000'000; total += flood + 500) {
      add(store, std::to_string(total), "", flood);
    }
    BOOST_TEST(turns_of(store, "a") == "a");
    BOOST_TEST(turns_of(store, "0").empty());
  }
}

BOOST_AUTO_TEST_CASE(a_socket_takes_only_its_own_responses_with_it) {
  response_store store(1'000'000);
  add(store, "shared", "", 10);
  add(store, "a", "shared", 10, {1, 7});
  add(store, "b", "", 10, {1, 8});
  BOOST_TEST(store.find("a", {1, 7}) != nullptr);
  BOOST_TEST(store.find("a", {1, 8}) == nullptr);
  store.erase_all_of({1, 7});
  BOOST_TEST(store.find("a", {1, 7}) == nullptr);
  BOOST_TEST((store.find("b", {1, 8}) != nullptr && store.find("shared", {1, 7}) != nullptr));
}

BOOST_AUTO_TEST_CASE(a_very_long_conversation_is_freed) {
  response_store store(1'000'000'000);
  for (int turn = 0; turn < 100'000; ++turn) {
    add(store, std::to_string(turn), std::to_string(turn - 1), 0);
    store.erase(std::to_string(turn - 1), everyone);
  }
  store.erase("99999", everyone);
  BOOST_TEST(store.bytes() == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
