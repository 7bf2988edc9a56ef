#include "troupe/actors/worker/weights/upload_queue.hpp"

#include <algorithm>

#include "troupe/actors/worker/weights/model_files.hpp"

namespace troupe::worker {
namespace {

/// Readers mostly wait, for memory or for a disk, so they may outnumber the cores.
constexpr std::int32_t reader_count = 8;
constexpr std::int64_t read_bytes = 1 << 20;
constexpr std::int64_t upload_alignment = 256;

}  // namespace

upload_queue::upload_queue(kernels::backend& device, std::int64_t batch_bytes)
    : device_(device), batch_bytes_(batch_bytes), readers_(reader_count) {}

void upload_queue::upload(void* to, std::int64_t rows, std::int64_t row_bytes,
                          const row_reader& read) {
  TROUPE_ENSURE(row_bytes > 0 && row_bytes <= batch_bytes_);
  const auto rows_per_read = kernels::ceil_div(read_bytes, row_bytes);
  for (std::int64_t done = 0; done < rows;) {
    if (filled_bytes_ + row_bytes > batch_bytes_) {
      send_batch();
    }
    if (!filling_) {
      filling_ = device_.allocate_staging(batch_bytes_);
    }
    auto* const pinned = filling_.get() + filled_bytes_;
    const auto count = std::min(rows - done, (batch_bytes_ - filled_bytes_) / row_bytes);
    for (std::int64_t at = 0; at < count; at += rows_per_read) {
      reads_.emplace_back(
          [=] { read(pinned + at * row_bytes, done + at, std::min(rows_per_read, count - at)); });
    }
    then([=, this] {
      device_.upload(static_cast<std::byte*>(to) + done * row_bytes, pinned, count * row_bytes);
    });
    filled_bytes_ += kernels::round_up(count * row_bytes, upload_alignment);
    done += count;
  }
}

void upload_queue::upload(void* to, std::string_view bytes) {
  upload(to, std::ssize(bytes), 1, [=](std::byte* into, std::int64_t first, std::int64_t count) {
    const auto part = bytes.substr(first, count);
    std::memcpy(into, part.data(), part.size());
    model_files::release(part);
  });
}

void upload_queue::then(std::function<void()> operation) {
  if (reads_.empty()) {  // Nothing waits, as with dummy weights.
    operation();
  } else {
    operations_.push_back(std::move(operation));
  }
}

void upload_queue::finish() {
  send_batch();
  device_.synchronize();
}

void upload_queue::send_batch() {
  readers_.for_each(static_cast<std::int32_t>(reads_.size()),
                    [&](std::int32_t index) { reads_[index](); });
  device_.synchronize();  // The last batch has arrived, so its memory can hold the next.
  for (const auto& operation : operations_) {
    operation();
  }
  std::swap(filling_, in_flight_);
  reads_.clear();
  operations_.clear();
  filled_bytes_ = 0;
}

}  // namespace troupe::worker
