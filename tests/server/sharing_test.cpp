// How tenants share a limit, and take turns in a queue.

#include <deque>
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/server/service/fair_queue.hpp"
#include "troupe/server/service/shared_budget.hpp"

namespace troupe::server {
namespace {

BOOST_AUTO_TEST_SUITE(sharing)

BOOST_AUTO_TEST_CASE(one_key_has_the_whole_limit) {
  const auto budget = std::make_shared<shared_budget>(100, 1, 5);
  lease large(budget, 1);
  lease small(budget, 1);
  BOOST_TEST(large.resize(100));
  BOOST_TEST(small.resize(5));
  BOOST_TEST(!budget->take_shortage());
  BOOST_TEST(!small.resize(6));
  BOOST_TEST(budget->take_shortage());
  BOOST_TEST(small.size() == 5);
}

BOOST_AUTO_TEST_CASE(every_reserve_can_be_had_and_the_limit_holds) {
  std::mt19937 random(1);
  const auto budget = std::make_shared<shared_budget>(800, 3);  // Each reserve is 100.
  std::deque<lease> leases;
  for (tenant_id index = 0; index < 40; ++index) {
    leases.emplace_back(budget, 1 + index % 3);
  }
  int refused = 0;
  for (int round = 0; round < 10'000; ++round) {
    auto& chosen = leases[random() % leases.size()];
    const auto size = static_cast<std::int64_t>(random() % (chosen.tenant() == 1 ? 20 : 200));
    std::int64_t total = size - chosen.size();
    std::int64_t own = total;
    for (const auto& each : leases) {
      total += each.size();
      own += each.tenant() == chosen.tenant() ? each.size() : 0;
    }
    const bool granted = chosen.resize(size);
    BOOST_REQUIRE(granted ? total <= 700 : own > 100);
    refused += granted ? 0 : 1;
  }
  BOOST_TEST(refused > 100);
}

BOOST_AUTO_TEST_CASE(a_lease_above_a_tenants_part_is_granted_alone) {
  const auto budget = std::make_shared<shared_budget>(600, 2);
  lease second(budget, 1);
  {
    lease first(budget, 1);
    BOOST_TEST(first.resize(600));
    BOOST_TEST(!second.resize(600));
    BOOST_TEST(lease(budget, 2).resize(100));
  }
  BOOST_TEST(second.resize(600));
}

BOOST_AUTO_TEST_CASE(tenants_take_turns) {
  fair_queue<char> queue;
  for (const char item : {'a', 'b', 'c'}) {
    queue.push(1, item);
  }
  std::string order{queue.pop()};
  queue.push(2, 'X');
  queue.push(2, 'Y');
  while (!queue.empty()) {
    order += queue.pop();
  }
  BOOST_TEST(order == "aXbYc");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
