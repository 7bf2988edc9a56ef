// A file on its way into the cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "troupe/server/hub/hub_client.hpp"

struct evp_md_ctx_st;

namespace troupe::server {

/// An open file. Everything throws `std::system_error` with the path.
class open_file {
public:
  /// Makes the file if need be, and appends to it.
  explicit open_file(std::filesystem::path path);
  open_file(const open_file&) = delete;
  ~open_file();

  /// Waits for other processes that hold the lock, which lasts as long as this object. On a network
  /// file system it may exclude nobody, so it only saves work.
  void lock() const;
  void append(std::string_view bytes) const;
  void clear() const;
  /// Waits until the bytes are on the disk, then renames the file.
  void rename(const std::filesystem::path& target) const;

private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// A file that only this download writes, so the hash of what it appends is the file's hash.
class unfinished_blob {
public:
  /// `path` is new, and `file` outlives this.
  unfinished_blob(const std::filesystem::path& path, const hub_file& file);

  std::int64_t size() const { return size_; }
  void append(std::string_view bytes);
  /// Appends what another download has received.
  void copy_from(const std::filesystem::path& other);
  void clear();

  /// Gives the file its final name if its size and hash are right, and otherwise clears it.
  bool finish_as(const std::filesystem::path& target);

private:
  void restart_hash();
  void add_to_hash(std::string_view bytes);

  open_file file_;
  const hub_file& expected_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> hash_;
  std::int64_t size_ = 0;
};

}  // namespace troupe::server
