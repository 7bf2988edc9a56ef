#include "troupe/actors/worker/tiers/host_copier.hpp"

#include <algorithm>

namespace troupe::worker {
namespace {

bool precedes(const byte_run& low, const byte_run& high) {
  return low.device + low.bytes == high.device && low.host + low.bytes == high.host;
}

}  // namespace

host_copier::host_copier(kernels::side_stream& stream, const pool_memory& pool, host_memory& host,
                         report_handler on_report, std::function<void()> on_failure)
    : stream_(stream),
      pool_(pool),
      host_(host),
      on_report_(std::move(on_report)),
      on_failure_(std::move(on_failure)) {}

void host_copier::start(const host_copy& copy) {
  TROUPE_ENSURE(copy.job > last_started_);
  thread_.post([this, copy, await_steps = stream_.place_mark(), earlier = last_started_] {
    try {
      await(earlier);
      await_steps();
      const std::int64_t bytes = perform(copy);
      if (const std::lock_guard lock(mutex_); failure_) {
        return;
      } else {
        last_ended_ = copy.job;
      }
      ended_.notify_all();
      on_report_({.job = copy.job, .bytes = bytes});
    } catch (const std::exception& thrown) {
      fail(to_error(thrown));
      on_failure_();
    }
  });
  last_started_ = copy.job;
}

void host_copier::await(std::uint64_t job) {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return failure_ || last_ended_ >= job; });
  if (failure_) {
    throw failure(failure_->code, failure_->message);
  }
}

void host_copier::abandon() {
  fail({errc::unavailable, "the worker is stopping"});
}

void host_copier::fail(const error& cause) {
  if (const std::lock_guard lock(mutex_); !failure_) {
    failure_ = cause;
  }
  ended_.notify_all();
}

// Pages tend to descend on both sides, and a state's blocks to ascend.
std::vector<host_copier::chunk_run> host_copier::runs_of(const host_copy& copy) const {
  const auto pieces = host_.pieces_of(copy.blocks);
  std::byte* state = copy.state ? pool_.address(*copy.state) : nullptr;
  std::vector<chunk_run> runs;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const byte_run next{.device = index < copy.pages.size()
                                      ? pool_.address(copy.pages[index])
                                      : std::exchange(state, state + pieces[index].size()),
                        .host = pieces[index].data(),
                        .bytes = std::ssize(pieces[index])};
    const std::int64_t chunk = host_.chunk_of(copy.blocks[index]);
    byte_run* last = !runs.empty() && runs.back().chunk == chunk ? &runs.back().run : nullptr;
    if (last != nullptr && precedes(*last, next)) {
      last->bytes += next.bytes;
    } else if (last != nullptr && precedes(next, *last)) {
      *last = {next.device, next.host, next.bytes + last->bytes};
    } else {
      runs.push_back({next, chunk});
    }
  }
  return runs;
}

std::int64_t host_copier::perform(const host_copy& copy) {
  const auto way = copy.direction == copy_direction::to_device ? host_.make_way() : nullptr;
  std::vector<byte_run> direct;
  std::vector<byte_run> relayed;
  std::int64_t bytes = 0;
  for (const auto& [run, chunk] : runs_of(copy)) {
    (host_.lacks_pin(chunk) ? relayed : direct).push_back(run);
    bytes += run.bytes;
  }
  copy_directly(direct, copy.direction);
  relay(stream_, host_.relay_buffer(), relayed, copy.direction);
  return bytes;
}

void host_copier::copy_directly(std::span<const byte_run> runs, copy_direction direction) {
  std::int64_t queued = 0;
  for (const byte_run& run : runs) {
    if (queued + run.bytes > most_queued_bytes) {
      stream_.synchronize();
      queued = 0;
    }
    if (direction == copy_direction::to_host) {
      stream_.copy(run.host, run.device, run.bytes);
    } else {
      stream_.copy(run.device, run.host, run.bytes);
    }
    queued += run.bytes;
  }
  stream_.synchronize();
}

}  // namespace troupe::worker
