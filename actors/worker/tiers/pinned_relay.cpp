#include "troupe/actors/worker/tiers/pinned_relay.hpp"

#include <algorithm>

#include "troupe/actors/worker/tiers/task_queue.hpp"

namespace troupe::worker {

pinned_relay::pinned_relay(kernels::side_stream& stream, std::int64_t buffer_bytes)
    : stream_(stream), buffer_(buffer_bytes) {}

void pinned_relay::copy(std::span<const byte_run> runs, copy_direction direction) {
  std::vector<piece> load;
  std::int64_t used = 0;
  const auto pass_on = [&] {
    direction == copy_direction::to_host ? pass_to_host(load) : pass_to_device(load);
    load.clear();
    used = 0;
  };
  for (const byte_run& run : runs) {
    for (std::int64_t done = 0; done < run.bytes;) {
      if (used == std::ssize(buffer_)) {
        pass_on();
      }
      const auto bytes = std::min({most_piece_bytes, run.bytes - done, std::ssize(buffer_) - used});
      load.push_back({{run.device + done, run.host + done, bytes}, &buffer_[used]});
      used += bytes;
      done += bytes;
    }
  }
  pass_on();
}

void pinned_relay::pass_to_host(std::span<const piece> load) {
  for (const auto& [ends, buffered] : load) {
    stream_.copy(buffered, ends.device, ends.bytes);
  }
  stream_.synchronize();
  for_each_in_parallel(std::ssize(load), [&](std::int64_t index) {
    const auto& [ends, buffered] = load[index];
    std::copy_n(buffered, ends.bytes, ends.host);
  });
}

void pinned_relay::pass_to_device(std::span<const piece> load) {
  for_each_in_parallel(std::ssize(load), [&](std::int64_t index) {
    const auto& [ends, buffered] = load[index];
    std::copy_n(ends.host, ends.bytes, buffered);
  });
  for (const auto& [ends, buffered] : load) {
    stream_.copy(ends.device, buffered, ends.bytes);
  }
  stream_.synchronize();
}

}  // namespace troupe::worker
