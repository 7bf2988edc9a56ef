// The host's time for one step, in the scheduler and in the cache manager, at the 48B geometry with
// 256 sequences running and 4,000 queued. Results are made up, so no device is needed.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <deque>

#include <fmt/core.h>

#include "troupe/actors/cache_manager/batch_builder.hpp"
#include "troupe/actors/cache_manager/pool_sizing.hpp"
#include "troupe/actors/scheduler/scheduler.hpp"
#include "troupe/tests/simulation/fake_engine.hpp"

namespace troupe {
namespace {

constexpr std::int32_t steps = 4000;
constexpr std::int32_t queued = 4000;

/// Runs `work`, and adds its processor time to `us`.
template <class Work>
void timed(double& us, Work work) {
  const std::clock_t start = std::clock();
  work();
  us += 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

step_result made_up_result(const batch& work) {
  step_result result{.step = work.step, .device_us = 35'000};
  for (const batch_sequence& share : work.sequences) {
    result.sequences.push_back(
        {.id = share.id, .tokens = std::vector<token_id>(share.sample ? 1 : 0, 1)});
  }
  return result;
}

void report(const char* part, std::vector<double> us) {
  std::sort(us.begin(), us.end());
  fmt::print("{{\"part\": \"{}\", \"median_us\": {:.0f}, \"p99_us\": {:.0f}}}\n", part,
             us[us.size() / 2], us[us.size() * 99 / 100]);
}

void measure() {
  constexpr std::int64_t pool_bytes = std::int64_t{36} << 30U;
  const engine_options options;
  const std::vector<worker_report> workers{{{8064, 43'417'600}, pool_bytes, pool_bytes}};
  scheduling::scheduler scheduler(options);
  cache::batch_builder builder(options, cache::size_pool(options, workers), {});
  std::deque<batch> in_flight;
  std::vector<double> scheduler_us(steps);
  std::vector<double> cache_us(steps);
  std::int32_t submitted = 0;
  for (std::int32_t step = 0; step < steps; ++step) {
    while (scheduler.stats().queued < queued) {
      ++submitted;
      const auto prompt =
          simulation::join(simulation::text(0, 1000), simulation::text(submitted, 3000));
      scheduler.submit(
          {{.prompt = prompt, .boundaries = {1000, 3997}, .max_tokens = 200 + submitted % 400},
           sequence_id(submitted),
           {0}});
    }
    std::optional<step_plan> plan;
    const auto plan_next = [&] { plan = scheduler.next_plan(); };
    for (timed(scheduler_us[step], plan_next); plan; timed(scheduler_us[step], plan_next)) {
      cache::built_step built;
      timed(cache_us[step], [&] { built = builder.build(std::move(*plan)); });
      timed(scheduler_us[step], [&] { scheduler.on_planned(std::move(built.planned)); });
      if (built.batch) {
        in_flight.push_back(std::move(*built.batch));
      }
    }
    step_result result = made_up_result(in_flight.front());
    in_flight.pop_front();
    timed(scheduler_us[step], [&] {
      scheduler.on_result(std::move(result));
      scheduler.take_output();
    });
  }
  TROUPE_ENSURE(scheduler.stats().running > options.max_running_requests * 9 / 10);
  report("scheduler", scheduler_us);
  report("cache manager", cache_us);
  const cache_stats cache = builder.stats();
  fmt::print(
      "{{\"admitted\": {}, \"moved_pages\": {}, \"moved_states\": {}, \"checkpoints\": {}}}\n",
      cache.lookups, cache.moved_pages, cache.moved_states, cache.checkpoints_taken);
}

}  // namespace
}  // namespace troupe

int main() try {
  troupe::measure();
  return 0;
} catch (const std::exception& thrown) {
  std::fprintf(stderr, "%s\n", thrown.what());
  return 1;
}
