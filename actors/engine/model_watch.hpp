#pragma once

#include <atomic>
#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

namespace troupe::engine {

/// Makes sure that restarted workers load what the first ones did. It hashes every byte of the
/// model's files in the background, and later reads again only those that have been touched.
class model_watch {
public:
  /// Watches config.json and, `with_weights`, the files that the loader reads. No call blocks on
  /// the hashing.
  model_watch(std::filesystem::path folder, bool with_weights);
  model_watch(const model_watch&) = delete;
  model_watch& operator=(const model_watch&) = delete;
  ~model_watch() { cancelled_ = true; }

  /// Starts to compare the files' content with what it was. One check runs at a time.
  void begin_check();
  /// True once, when that check has passed. Throws `failure` naming a file that has changed.
  bool finish_check();
  /// Throws `failure` if a file was touched after the last check: workers may have read anything.
  void ensure_untouched_since_check() const;

private:
  struct watched_file {
    std::filesystem::path path;
    std::string stamp;                  ///< Of the file when it was last known to be right.
    std::optional<std::uint64_t> hash;  ///< Unset if it was touched before it had been read.
  };

  std::vector<std::filesystem::path> list_files() const;
  std::optional<std::uint64_t> hash_of(const watched_file& file) const;
  void check();

  std::filesystem::path folder_;
  bool with_weights_;
  std::vector<watched_file> files_;
  std::atomic<bool> cancelled_ = false;
  // Last, because their threads use the members above until these are destroyed.
  std::future<void> first_reading_;
  std::future<void> check_;
};

}  // namespace troupe::engine
