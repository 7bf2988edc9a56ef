#include "troupe/actors/worker/tiers/host_memory.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include <sys/mman.h>
#include <unistd.h>

#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/kernels/cpu/host_resources.hpp"

namespace troupe::worker {
namespace {

constexpr std::int64_t usual_chunk_bytes = std::int64_t{16} << 20;
constexpr std::int64_t taking_threads = 2;
constexpr std::chrono::milliseconds idle_after{250};
// While steps run, as multiples of the time that the work took.
constexpr int rest_after_taking = 7;
constexpr int rest_after_pinning = 79;
constexpr std::chrono::seconds longest_rest{1};
constexpr std::chrono::milliseconds rest_for_a_transfer{100};

/// Also those that CUDA_VISIBLE_DEVICES hides.
std::int64_t count_gpus() {
  std::error_code without_driver;
  const std::filesystem::directory_iterator gpus("/proc/driver/nvidia/gpus", without_driver);
  return std::distance(begin(gpus), end(gpus));
}

/// Also those that belong to other containers.
std::int64_t count_gpus_on_the_bus() {
  std::error_code without_bus;
  const std::filesystem::directory_iterator devices("/sys/bus/pci/devices", without_bus);
  return std::count_if(begin(devices), end(devices), [](const std::filesystem::path& device) {
    std::string vendor;
    std::string kind;
    std::ifstream(device / "vendor") >> vendor;
    std::ifstream(device / "class") >> kind;
    return vendor == "0x10de" && kind.starts_with("0x03");  // NVIDIA, and a display controller.
  });
}

std::shared_ptr<std::byte> map_memory(std::int64_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    throw failure(errc::out_of_memory,
                  fmt::format("cannot map {} for the host tier; lower --host-cache-memory",
                              format_byte_size(bytes)));
  }
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) {
    madvise(address, bytes, advice);
  }
  return {static_cast<std::byte*>(address), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

// Each GPU of a machine may get a server, and they may all start at once.
host_allowance measure_host(const kernels::side_stream& stream, std::int32_t ranks_on_host) {
  const std::int64_t free_bytes = kernels::cpu::usable_memory().free_bytes;
  const std::int64_t machine_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto share = [&](std::int64_t bytes, std::int64_t gpus) {
    return bytes / 4 / std::max<std::int64_t>(ranks_on_host, stream.has_own_memory() ? gpus : 0);
  };
  return {.free_bytes = free_bytes / ranks_on_host,
          .suggested_bytes = std::min(share(free_bytes, count_gpus()),
                                      share(machine_bytes, count_gpus_on_the_bus())),
          .is_apart = stream.has_own_memory()};
}

host_memory::host_memory(kernels::side_stream& stream, const cache_geometry& geometry,
                         std::int64_t bytes)
    : stream_(stream),
      geometry_(geometry),
      blocks_(bytes / geometry.page_bytes()),
      chunk_blocks_(std::max<std::int64_t>(usual_chunk_bytes / geometry.page_bytes(), 1)),
      chunk_bytes_(kernels::round_up(chunk_blocks_ * geometry.page_bytes(), sysconf(_SC_PAGESIZE))),
      chunks_((blocks_ + chunk_blocks_ - 1) / chunk_blocks_),
      mapping_(map_memory(chunks_ * chunk_bytes_)),
      relay_(map_memory(relay_bytes)) {
  if (stream.has_own_memory()) {
    pins_.push_back(stream.pin(relay_buffer()));  // Before the chunks can use up a limit on pins.
    while (std::ssize(threads_) < taking_threads) {
      threads_.emplace_back([this](const std::stop_token& stop) { take_all(stop); });
    }
    threads_.emplace_back([this](const std::stop_token& stop) { pin_all(stop); });
  }
}

std::shared_ptr<void> host_memory::make_way() const {
  ++transfers_;
  return {nullptr, [this](void* /*nothing*/) { --transfers_; }};
}

std::vector<std::span<std::byte>> host_memory::pieces_of(std::span<const host_block> blocks) const {
  const std::int64_t block_bytes = geometry_.page_bytes();
  std::vector<std::span<std::byte>> pieces;
  for (const host_block block : blocks) {
    TROUPE_ENSURE(block.value() < blocks_);
    pieces.emplace_back(mapping_.get() + chunk_of(block) * chunk_bytes_ +
                            block.value() % chunk_blocks_ * block_bytes,
                        block_bytes);
  }
  if (geometry_.has_state()) {
    TROUPE_ENSURE(std::ssize(pieces) >= blocks_of_a_state(geometry_));
    pieces.back() = pieces.back().first((geometry_.state_bytes - 1) % block_bytes + 1);
  }
  return pieces;
}

std::span<std::byte> host_memory::chunk_in_turn(std::int64_t turn) const {
  const std::int64_t index = chunks_ - 1 - turn;
  const std::int64_t blocks = std::min(chunk_blocks_, blocks_ - index * chunk_blocks_);
  return {mapping_.get() + index * chunk_bytes_,
          static_cast<std::size_t>(blocks * geometry_.page_bytes())};
}

void host_memory::rest_if_busy(clock::duration rest) const {
  if (busy_until_.load() > clock::now() - idle_after) {
    std::this_thread::sleep_for(std::min<clock::duration>(rest, longest_rest));
  }
}

// A huge page at a time, since the process can map nothing meanwhile, and the first steps must map
// the kernels that they load.
void host_memory::take(std::span<std::byte> memory) const {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  for (std::size_t offset = 0; offset < memory.size(); offset += huge_page) {
    if (transfers_ > 0) {
      std::this_thread::sleep_for(rest_for_a_transfer);
    }
    const auto start = clock::now();
    madvise(&memory[offset], std::min(huge_page, memory.size() - offset), MADV_POPULATE_WRITE);
    rest_if_busy(rest_after_taking * (clock::now() - start));
  }
}

void host_memory::take_all(const std::stop_token& stop) {
  for (auto turn = next_to_take_++; turn < chunks_ && !stop.stop_requested();
       turn = next_to_take_++) {
    take(chunk_in_turn(turn));
  }
}

void host_memory::pin_all(const std::stop_token& stop) {
  const auto began = clock::now();
  while (pinned_chunks_ < chunks_ && !stop.stop_requested()) {
    const auto chunk = chunk_in_turn(pinned_chunks_);
    take(chunk);  // Or the driver would, under its lock.
    const auto start = clock::now();
    pins_.push_back(stream_.pin(chunk));
    if (!pins_.back()) {
      log::warning("the host tier is pinned for only {}, so some copies will be slower",
                   format_byte_size(pinned_chunks_ * chunk_bytes_));
      return;
    }
    ++pinned_chunks_;
    rest_if_busy(rest_after_pinning * (clock::now() - start));
  }
  if (!stop.stop_requested()) {
    log::info("the host tier is pinned, after {:.1f} s",
              std::chrono::duration<double>(clock::now() - began).count());
  }
}

}  // namespace troupe::worker
