// Brings files from the hub into the cache.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include <fmt/core.h>

#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/config/support/progress_bar.hpp"
#include "troupe/server/hub/hub_cache.hpp"
#include "troupe/server/hub/unfinished_blob.hpp"

namespace troupe::server {
namespace {

constexpr std::size_t parallel_files = 4;
/// Transfers in a row that get no further than earlier ones. The pause between them doubles.
constexpr int max_fruitless_tries = 5;
constexpr std::chrono::milliseconds first_pause{500};
/// Both what an earlier run left and one answer of the hub may be damaged.
constexpr int max_damaged_tries = 3;

void remove_files(const std::vector<std::filesystem::path>& files) {
  std::error_code ignored;
  for (const auto& file : files) {
    std::filesystem::remove(file, ignored);
  }
}

bool is_vanished_file(const std::system_error& failed) {
  return failed.code().value() == ENOENT || failed.code().value() == ESTALE;
}

/// The name and the hash become paths, so they must not lead out of the cache.
void check_listing(const hub_file& file) {
  const bool is_at_top = !file.name.starts_with('.') &&
                         file.name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
  if (!is_hex(file.hash, file.is_large ? 64 : 40) ||
      !(is_at_top || file.name == tool_template_path)) {
    throw failure(errc::invalid_model,
                  fmt::format("the hub lists {} with a bad name or hash", file.name));
  }
}

/// Fetches a list of files with several threads. The first failure stops them all.
class downloads {
public:
  downloads(const download_job& job, const std::vector<hub_file>& files, std::int64_t bytes)
      : job_(job), files_(files), progress_("downloading " + job.label, bytes, job.show_progress) {}

  void run() {
    {
      std::vector<std::jthread> threads;
      while (threads.size() < std::min(parallel_files, files_.size())) {
        threads.emplace_back([this] { take_files(); });
      }
    }
    if (first_failure_) {
      std::rethrow_exception(first_failure_);
    }
  }

private:
  void take_files() {
    try {
      for (auto index = next_++; index < files_.size() && !failed_; index = next_++) {
        fetch(files_[index]);
      }
    } catch (...) {
      if (!failed_.exchange(true)) {
        first_failure_ = std::current_exception();
      }
    }
  }

  void fetch(const hub_file& file) {
    const open_file guard(job_.cache.lock(file));
    guard.lock();
    for (int round = 0; !job_.cache.has_blob(file); ++round) {
      try {
        fetch_blob(file, /*takes_over=*/round == 0);
      } catch (const std::system_error& failed) {
        // A download that the lock did not exclude has taken this one's file over.
        if (!is_vanished_file(failed) || round == max_damaged_tries) {
          throw;
        }
      }
    }
    remove_files(job_.cache.unfinished_blobs(file));
    job_.cache.link(job_.commit, file);
  }

  /// Resumes from a copy of another download's bytes, since that one may still be writing.
  void fetch_blob(const hub_file& file, bool takes_over) {
    const auto others = job_.cache.unfinished_blobs(file);
    unfinished_blob blob(job_.cache.new_unfinished_blob(file), file);
    if (!others.empty()) {
      blob.copy_from(others.front());
    }
    if (takes_over) {
      remove_files(others);
    }
    for (int tries = 0; tries < max_damaged_tries; ++tries) {
      receive_with_retries(file, blob);
      if (blob.finish_as(job_.cache.blob(file))) {
        return;
      }
    }
    throw failure(errc::invalid_model,
                  fmt::format("{} does not have the hash that the hub lists", file.name));
  }

  void receive_with_retries(const hub_file& file, unfinished_blob& blob) {
    auto furthest = blob.size();
    for (int fruitless = 0; blob.size() < file.size;) {
      try {
        receive(file, blob);
      } catch (const hub_outage& outage) {
        fruitless = blob.size() > furthest ? 0 : fruitless + 1;
        furthest = std::max(furthest, blob.size());
        if (fruitless == max_fruitless_tries || failed_) {
          throw hub_outage(
              fmt::format("{}: {}; the next start resumes the download", file.name, outage.what()));
        }
        log::info("{}: {}; trying again", file.name, outage.what());
        std::this_thread::sleep_for(first_pause * (1 << fruitless) / 2);
      }
    }
  }

  void receive(const hub_file& file, unfinished_blob& blob) {
    job_.hub.read(job_.commit, file, blob.size(), [&](std::int64_t offset, std::string_view bytes) {
      if (failed_) {
        throw hub_outage("another file has failed");
      }
      if (offset + std::ssize(bytes) > file.size) {
        blob.clear();
        throw hub_outage("it is longer than the hub lists");
      }
      const auto before = blob.size();
      if (offset != before) {
        blob.clear();
      }
      blob.append(bytes);
      const std::scoped_lock drawing(progress_mutex_);
      progress_.advance(blob.size() - before);
    });
    if (blob.size() < file.size) {
      throw hub_outage("it is shorter than the hub lists");
    }
  }

  const download_job& job_;
  const std::vector<hub_file>& files_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr first_failure_;  ///< Written by the thread that sets `failed_`.
  std::mutex progress_mutex_;
  progress_bar progress_;
};

}  // namespace

void download(const download_job& job, std::vector<hub_file> files) {
  std::erase_if(files, [&](const hub_file& file) { return job.cache.has(job.commit, file); });
  if (files.empty()) {
    return;
  }
  std::int64_t bytes = 0;
  std::int64_t room = 0;
  for (const auto& file : files) {
    check_listing(file);
    const std::int64_t missing = job.cache.missing_bytes(file);
    bytes += missing;
    // What has arrived is held twice for a moment, while the download takes it over.
    room += missing == 0 ? 0 : std::max(missing, file.size - missing);
  }
  job.cache.make_folders(job.commit);
  const auto folder = job.cache.snapshot(job.commit).string();
  if (const auto free = job.cache.free_bytes(); free < room) {
    throw failure(errc::invalid_options,
                  fmt::format("it needs {} more in {}, which has {} free; see --download-dir",
                              format_byte_size(room), folder, format_byte_size(free)));
  }
  log::info("downloading {}: {} into {}", job.label, format_byte_size(bytes), folder);
  downloads(job, files, bytes).run();
}

}  // namespace troupe::server
