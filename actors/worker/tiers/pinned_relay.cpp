#include "troupe/actors/worker/tiers/pinned_relay.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "troupe/actors/worker/tiers/task_queue.hpp"

namespace troupe::worker {
namespace {

/// A huge page, so that two threads seldom fault the same one.
constexpr std::int64_t most_piece_bytes = std::int64_t{2} << 20;

struct piece {
  byte_run run;
  std::byte* buffered = nullptr;
};

void pass_to_host(kernels::side_stream& stream, std::span<const piece> load) {
  for (const auto& [run, buffered] : load) {
    stream.copy(buffered, run.device, run.bytes);
  }
  stream.synchronize();
  for_each_in_parallel(std::ssize(load), [&](std::int64_t index) {
    const auto& [run, buffered] = load[index];
    std::copy_n(buffered, run.bytes, run.host);
  });
}

void pass_to_device(kernels::side_stream& stream, std::span<const piece> load) {
  for_each_in_parallel(std::ssize(load), [&](std::int64_t index) {
    const auto& [run, buffered] = load[index];
    std::copy_n(run.host, run.bytes, buffered);
  });
  for (const auto& [run, buffered] : load) {
    stream.copy(run.device, buffered, run.bytes);
  }
  stream.synchronize();
}

}  // namespace

void relay(kernels::side_stream& stream, std::span<std::byte> buffer,
           std::span<const byte_run> runs, copy_direction direction) {
  const auto pass = direction == copy_direction::to_host ? pass_to_host : pass_to_device;
  std::vector<piece> load;
  std::int64_t used = 0;
  for (const byte_run& run : runs) {
    for (std::int64_t done = 0; done < run.bytes;) {
      if (used == std::ssize(buffer)) {
        pass(stream, std::exchange(load, {}));
        used = 0;
      }
      const auto bytes = std::min({most_piece_bytes, run.bytes - done, std::ssize(buffer) - used});
      load.push_back({{run.device + done, run.host + done, bytes}, &buffer[used]});
      used += bytes;
      done += bytes;
    }
  }
  pass(stream, load);
}

}  // namespace troupe::worker
