// An entry's way through the host and the disk, on each back end.
#include <cstring>
#include <future>
#include <random>
#include <set>

#include "troupe/actors/worker/tiers/tier_worker.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/support/model_copy.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::worker {
namespace {

using testing::page_at;
using testing::state_at;
using bytes = std::vector<std::byte>;

/// A pool that is all poison, with two states and then a few pages, and its tiers.
class rank {
public:
  rank(kernels::backend& device, cache_geometry geometry, const std::filesystem::path& folder,
       std::unique_ptr<kernels::side_stream> stream = nullptr)
      : device_(device),
        geometry_(geometry),
        state_blocks_(static_cast<std::uint32_t>(blocks_of_a_state(geometry))),
        pool_(device, geometry, (2 * state_blocks_ + 6) * geometry.page_bytes()),
        stream_(stream ? std::move(stream) : kernels::make_side_stream(device)),
        tiers_(
            *stream_, pool_, {.geometry = geometry, .host_bytes = pool_.bytes()},
            disk_site{open_cache_root(folder)},
            [this](const tier_report& report) { reports_.at(report.job).set_value(report); },
            [] {}) {}

  /// Three pages and a state. The two places differ in their order and in what is contiguous.
  host_copy entry_at(bool is_second_place) const {
    host_copy copy;
    for (const std::uint32_t page :
         is_second_place ? std::array{0U, 5U, 1U} : std::array{4U, 3U, 2U}) {
      copy.pages.push_back(page_at(2 * state_blocks_ + page));
      copy.blocks.emplace_back(page);
    }
    if (geometry_.has_state()) {
      copy.state = state_at(is_second_place ? 1 : 0);
    }
    for (std::uint32_t block = 0; block < state_blocks_; ++block) {
      copy.blocks.emplace_back(6 + (is_second_place ? 2 * (state_blocks_ - block) - 1 : block));
    }
    return copy;
  }

  void upload(const host_copy& entry, const bytes& content) {
    for_each_part(entry, [&](std::byte* part, std::int64_t offset, std::int64_t size) {
      device_.upload(part, content.data() + offset, size);
    });
  }

  bytes download(const host_copy& entry) {
    bytes content(3 * geometry_.page_bytes() + geometry_.state_bytes);
    for_each_part(entry, [&](std::byte* part, std::int64_t offset, std::int64_t size) {
      device_.download(content.data() + offset, part, size);
    });
    device_.synchronize();
    return content;
  }

  void start(host_copy copy, copy_direction direction) {
    copy.job = ++jobs_;
    copy.direction = direction;
    tiers_.copier.start(copy);
  }

  void start(disk_task task, const host_copy& entry) {
    tiers_.disk->start({.job = ++jobs_,
                        .task = task,
                        .tokens = std::vector<token_id>(150, 7),
                        .blocks = entry.blocks});
  }

  tier_report await_last() { return reports_.at(jobs_).get_future().get(); }

private:
  void for_each_part(const host_copy& entry,
                     const std::function<void(std::byte*, std::int64_t, std::int64_t)>& visit) {
    std::int64_t offset = 0;
    for (const physical_page page : entry.pages) {
      visit(pool_.address(page), offset, geometry_.page_bytes());
      offset += geometry_.page_bytes();
    }
    if (entry.state) {
      visit(pool_.address(*entry.state), offset, geometry_.state_bytes);
    }
  }

  kernels::backend& device_;
  cache_geometry geometry_;
  std::uint32_t state_blocks_;
  pool_memory pool_;
  std::unique_ptr<kernels::side_stream> stream_;
  std::uint64_t jobs_ = 0;
  std::array<std::promise<tier_report>, 8> reports_;
  tier_worker tiers_;
};

/// The device's stream, as if its memory were apart and the host allowed only so many pins.
class rationed_stream final : public kernels::side_stream {
public:
  rationed_stream(kernels::backend& device, std::size_t pins)
      : real_(kernels::make_side_stream(device)), most_pins_(pins) {}

  bool await_refusal() {
    return refused_.get_future().wait_for(std::chrono::minutes(1)) == std::future_status::ready;
  }
  std::int32_t unpinned_copies() const { return unpinned_copies_; }
  std::size_t pins_used() const { return used_.size(); }

  bool has_own_memory() const override { return true; }
  mark place_mark() override { return real_->place_mark(); }
  void synchronize() override { real_->synchronize(); }

  void copy(void* to, const void* from, std::int64_t size) override {
    const auto pin = std::ranges::find_if(pinned_, [&](std::span<std::byte> pinned) {
      return holds(pinned, to, size) || holds(pinned, from, size);
    });
    if (pin == pinned_.end()) {
      ++unpinned_copies_;
    } else {
      used_.insert(pin->data());
    }
    real_->copy(to, from, size);
  }

  std::shared_ptr<void> pin(std::span<std::byte> host) override {
    if (pinned_.size() == most_pins_) {
      refused_.set_value();
      return nullptr;
    }
    pinned_.push_back(host);
    return std::make_shared<std::shared_ptr<void>>(real_->pin(host));
  }

private:
  static bool holds(std::span<std::byte> memory, const void* start, std::int64_t size) {
    const auto* first = static_cast<const std::byte*>(start);
    return first >= memory.data() && first + size <= memory.data() + memory.size();
  }

  std::unique_ptr<kernels::side_stream> real_;
  std::size_t most_pins_;
  std::promise<void> refused_;
  std::vector<std::span<std::byte>> pinned_;
  std::set<const std::byte*> used_;
  std::int32_t unpinned_copies_ = 0;
};

/// A random run of a prime length, repeated, so that no two pages or blocks are alike.
bytes random_bytes(std::size_t size) {
  std::minstd_rand random(size);
  bytes content(std::min<std::size_t>(size, 65521));
  std::ranges::generate(content, [&] { return static_cast<std::byte>(random() % 255); });
  content.resize(size);
  for (std::size_t filled = 65521; filled < size; filled *= 2) {
    std::copy_n(content.begin(), std::min(filled, size - filled), content.begin() + filled);
  }
  return content;
}

bool are_equal(const bytes& left, const bytes& right) {
  return left.size() == right.size() && std::memcmp(left.data(), right.data(), left.size()) == 0;
}

}  // namespace

// https://github.com/sgl-project/sglang/issues/39830
TROUPE_DEVICE_CASE(a_restored_entry_equals_the_original_in_every_byte) {
  const auto device = make_backend({1, 1, 1});
  for (const std::string preset : {"kimi-linear-48b", "qwen3.5-9b", "llama-3.1-8b", "falcon-h1-7b",
                                   "nemotron-3-nano-30b-a3b", "gpt-oss-20b"}) {
    for (const std::int32_t ranks : {1, 2}) {
      BOOST_TEST_INFO_SCOPE(preset << " on " << ranks);
      const testing::model_copy model("config/models/" + preset);
      const cache_geometry geometry = geometry_of(read_model_config(model.folder()), ranks);
      const bytes original = random_bytes(3 * geometry.page_bytes() + geometry.state_bytes);
      {
        rank first(*device, geometry, model.folder());
        first.upload(first.entry_at(false), original);
        first.start(first.entry_at(false), copy_direction::to_host);
        host_copy back = first.entry_at(true);
        back.blocks = first.entry_at(false).blocks;
        first.start(back, copy_direction::to_device);
        first.start(disk_task::write, back);
        BOOST_TEST(!first.await_last().failed);
        BOOST_TEST(are_equal(first.download(back), original));
      }
      rank second(*device, geometry, model.folder());
      second.start(disk_task::read, second.entry_at(true));
      BOOST_TEST(!second.await_last().failed);
      second.start(second.entry_at(true), copy_direction::to_device);
      BOOST_TEST(second.await_last().bytes == std::ssize(original));
      BOOST_TEST(are_equal(second.download(second.entry_at(true)), original));
    }
  }
}

// A copy to or from such memory would hold up the steps' launches.
TROUPE_DEVICE_CASE(the_device_is_given_no_memory_that_is_not_pinned) {
  const auto device = make_backend({1, 1, 1});
  const testing::model_copy model(testing::preset_48b);
  const cache_geometry geometry = geometry_of(read_model_config(model.folder()), 1);
  const bytes original = random_bytes(3 * geometry.page_bytes() + geometry.state_bytes);
  for (const std::size_t pins : {1U, 5U}) {  // The relay's, and none or four of six chunks.
    for (const bool is_scattered : {false, true}) {
      BOOST_TEST_INFO_SCOPE(pins << (is_scattered ? " pins, scattered" : " pins"));
      auto owned = std::make_unique<rationed_stream>(*device, pins);
      rationed_stream& stream = *owned;
      rank tiers(*device, geometry, model.folder(), std::move(owned));
      BOOST_REQUIRE(stream.await_refusal());
      const host_copy out = tiers.entry_at(is_scattered);
      host_copy back = tiers.entry_at(!is_scattered);
      back.blocks = out.blocks;
      tiers.upload(out, original);
      tiers.start(out, copy_direction::to_host);
      tiers.start(back, copy_direction::to_device);
      BOOST_TEST(tiers.await_last().bytes == std::ssize(original));
      BOOST_TEST(are_equal(tiers.download(back), original));
      BOOST_TEST(stream.unpinned_copies() == 0);
      BOOST_TEST((stream.pins_used() > 1) == (pins > 1));  // Pinned chunks need no relay.
    }
  }
}

// https://github.com/vllm-project/vllm/issues/45704
TROUPE_GPU_CASE(a_copy_waits_for_the_steps_before_it) {
  const auto device = make_backend({1, 1, 1});
  const testing::model_copy model(testing::preset_48b);
  const cache_geometry geometry{.token_bytes = 64, .state_bytes = 5000};
  rank busy(*device, geometry, model.folder());
  const bytes original = random_bytes(3 * geometry.page_bytes() + geometry.state_bytes);
  constexpr std::int64_t scratch_bytes = std::int64_t{1} << 30;
  const auto scratch = device->allocate(scratch_bytes);
  for (std::uint8_t round = 0; round < 200; ++round) {
    device->fill(scratch.get(), round, scratch_bytes);
  }
  busy.upload(busy.entry_at(false), original);
  busy.start(busy.entry_at(false), copy_direction::to_host);
  host_copy back = busy.entry_at(true);
  back.blocks = busy.entry_at(false).blocks;
  busy.start(back, copy_direction::to_device);
  busy.await_last();
  BOOST_TEST(are_equal(busy.download(back), original));
}

}  // namespace troupe::worker
