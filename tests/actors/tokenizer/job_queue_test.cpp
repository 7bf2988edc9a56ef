#include "troupe/actors/tokenizer/request/job_queue.hpp"

#include <vector>

#include <boost/test/unit_test.hpp>

namespace troupe::tokenizer::test {

BOOST_AUTO_TEST_CASE(tenants_take_turns_and_so_do_their_groups) {
  job_queue queue;
  for (const job_id job : {1, 2, 3, 4}) {
    queue.push({"first", 7}, job);
  }
  queue.push({"first"}, 5);
  queue.push({"first"}, 6);
  queue.push({"gone"}, 10);
  queue.push({"second", 7}, 20);
  queue.push({"second", 7}, 21);
  for (const job_id job : {3, 10, 99}) {
    queue.erase(job);
  }
  BOOST_TEST(queue.count("first") == 5U);
  BOOST_TEST(queue.count("gone") == 0U);

  std::vector<job_id> order;
  while (!queue.empty()) {
    order.push_back(queue.pop());
  }
  BOOST_TEST(order == std::vector<job_id>({1, 20, 5, 21, 6, 2, 4}));
}

}  // namespace troupe::tokenizer::test
