// Runs 200 seeds, or TROUPE_SEEDS of them, from 0 or TROUPE_FIRST_SEED on.
#include "troupe/tests/simulation/simulation.hpp"

#include <cstdlib>
#include <iostream>

#include <boost/test/unit_test.hpp>

namespace troupe::simulation {
namespace {

constexpr std::uint64_t default_seeds = 200;

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? otherwise : std::stoull(value);
}

}  // namespace

BOOST_AUTO_TEST_CASE(every_output_is_that_of_a_cold_run_and_all_memory_comes_back) {
  const std::uint64_t first = setting("TROUPE_FIRST_SEED", 0);
  const std::uint64_t seeds = setting("TROUPE_SEEDS", default_seeds);
  coverage seen;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    BOOST_TEST_CHECKPOINT("seed " << seed << " failed");  // Printed after a crash.
    const auto failure = simulate(seed, seen);
    BOOST_TEST_REQUIRE(!failure, "seed " << seed << " failed: " << failure.value_or(""));
  }

  std::cout << seeds << " seeds passed\n";
  for (const char* path : {"steps",
                           "steps queued behind another",
                           "results ahead of their plan's answer",
                           "hits inside a page",
                           "preemptions",
                           "resumptions from the cache",
                           "evicted pages",
                           "evicted checkpoints",
                           "moved pages",
                           "moved states",
                           "cancellations before output",
                           "cancellations in decode",
                           "failed sequences",
                           "refused requests",
                           "flushes",
                           "accepted drafts",
                           "accepted drafts under masks",
                           "rejected drafts",
                           "stops among drafts",
                           "draws that wait for a mask",
                           "steps that went on without a mask",
                           "decodes without a page",
                           "prompts that no more may pass",
                           "waits for another tenant's seat",
                           "restarts",
                           "hits on the host",
                           "hits on the disk",
                           "resumptions from the host",
                           "steps that wait for a copy",
                           "failures of the disk",
                           "saves"}) {
    std::cout << "  " << seen[path] << ' ' << path << '\n';
    BOOST_TEST((seen[path] > 0 || seeds < default_seeds), "no seed had any " << path);
  }
}

}  // namespace troupe::simulation
