// The bytes of the host tier.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "troupe/kernels/side_stream.hpp"
#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

/// What this rank may take of its host's memory.
host_allowance measure_host(const kernels::side_stream& stream, std::int32_t ranks_on_host);

/// Beside a GPU the memory is taken and pinned in the background, a chunk at a time, and copies are
/// only slower until then. Beside a CPU it is taken as it is first written.
class host_memory {
public:
  host_memory(kernels::side_stream& stream, const cache_geometry& geometry, std::int64_t bytes);

  /// The places of an entry: a page in each block, and then its state.
  std::vector<std::span<std::byte>> pieces_of(std::span<const host_block> blocks) const;
  /// No copy may span two chunks.
  std::int64_t chunk_of(host_block block) const { return block.value() / chunk_blocks_; }
  /// Whether copies must pass through `relay_buffer`. Pins spread from the top down, and last.
  bool lacks_pin(std::int64_t chunk) const {
    return stream_.has_own_memory() && chunk < chunks_ - pinned_chunks_;
  }
  std::span<std::byte> relay_buffer() const { return {relay_.get(), relay_bytes}; }
  /// Hold it during work that a request waits for. Taking memory slows every thread of the
  /// process, so it all but stops meanwhile.
  [[nodiscard]] std::shared_ptr<void> make_way() const;
  /// Taking and pinning hold up the device's launches, so they slow down until that has been idle a
  /// while.
  void set_busy(bool is_busy) { busy_until_ = is_busy ? clock::time_point::max() : clock::now(); }

private:
  using clock = std::chrono::steady_clock;

  static constexpr std::size_t relay_bytes = std::size_t{32} << 20U;

  /// The cache takes blocks from the top down, so chunks take their turns in that order.
  std::span<std::byte> chunk_in_turn(std::int64_t turn) const;
  void rest_if_busy(clock::duration rest) const;
  /// Faults the pages in.
  void take(std::span<std::byte> memory) const;
  void take_all(const std::stop_token& stop);
  void pin_all(const std::stop_token& stop);

  kernels::side_stream& stream_;
  cache_geometry geometry_;
  std::int64_t blocks_;
  std::int64_t chunk_blocks_;
  std::int64_t chunk_bytes_;  ///< In whole pages of the system.
  std::int64_t chunks_;
  std::shared_ptr<std::byte> mapping_;
  std::shared_ptr<std::byte> relay_;
  std::vector<std::shared_ptr<void>> pins_;
  std::atomic<std::int64_t> pinned_chunks_ = 0;
  std::atomic<std::int64_t> next_to_take_ = 0;
  mutable std::atomic<std::int32_t> transfers_ = 0;
  std::atomic<clock::time_point> busy_until_{};
  std::vector<std::jthread> threads_;
};

}  // namespace troupe::worker
