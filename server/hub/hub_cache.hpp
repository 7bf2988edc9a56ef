// One model's folder in Hugging Face's cache, which its own clients can read and share:
//
//   models--ORG--NAME/blobs/HASH              and HASH.*.incomplete while it arrives
//   models--ORG--NAME/snapshots/COMMIT/FILE   a link to a blob
//   models--ORG--NAME/refs/REVISION           holds a commit
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "troupe/server/hub/hub_client.hpp"

namespace troupe::server {

/// What changes the cache throws `std::filesystem::filesystem_error`.
class hub_cache {
public:
  hub_cache(const std::filesystem::path& root, std::string model);

  std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  std::filesystem::path blob(const hub_file& file) const { return folder_ / "blobs" / file.hash; }
  /// A name that no other download writes to.
  std::filesystem::path new_unfinished_blob(const hub_file& file) const;
  /// What other downloads, ended or running, have of the file. The longest comes first.
  std::vector<std::filesystem::path> unfinished_blobs(const hub_file& file) const;
  std::filesystem::path lock(const hub_file& file) const { return locks_ / (file.hash + ".lock"); }

  /// The snapshot that a revision was last found to be.
  std::optional<std::filesystem::path> find_snapshot(const std::string& revision) const;
  bool has(const std::string& commit, const hub_file& file) const;
  bool has_blob(const hub_file& file) const;
  /// The bytes that are not on the disk yet.
  std::int64_t missing_bytes(const hub_file& file) const;
  std::int64_t free_bytes() const;

  void make_folders(const std::string& commit) const;
  /// Puts a finished blob into the snapshot.
  void link(const std::string& commit, const hub_file& file) const;
  void remember(const std::string& revision, const std::string& commit) const;

private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

struct download_job {
  const hub_client& hub;
  const hub_cache& cache;
  std::string commit;
  std::string label;  ///< For the log and the progress bar.
  bool show_progress = false;
};

/// Brings files of one commit into the cache, several at a time, each from where an earlier try
/// stopped. Those that the cache has are not fetched. Throws if there is too little space, or a
/// file does not arrive whole.
void download(const download_job& job, std::vector<hub_file> files);

}  // namespace troupe::server
