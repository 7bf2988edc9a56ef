#include "troupe/server/hub/hub_cache.hpp"

#include <algorithm>
#include <fstream>

#include "troupe/server/dialects/reply.hpp"

namespace troupe::server {
namespace {

namespace fs = std::filesystem;

/// -1 if there is no such file.
std::int64_t size_of(const fs::path& file) {
  std::error_code failed;
  const auto size = fs::file_size(file, failed);
  return failed ? -1 : static_cast<std::int64_t>(size);
}

/// Has `make` write under a name of its own, and then replaces `path` in one step.
template <class Make>
void replace_file(const fs::path& path, Make make) {
  const auto draft = path.parent_path() / random_id(".");
  make(draft);
  fs::rename(draft, path);
}

}  // namespace

hub_cache::hub_cache(const fs::path& root, std::string model) {
  const auto name = "models--" + model.replace(model.find('/'), 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::optional<fs::path> hub_cache::find_snapshot(const std::string& revision) const {
  auto commit = is_hex(revision, 40) ? revision : "";
  std::ifstream(folder_ / "refs" / revision) >> commit;
  std::error_code ignored;
  return !commit.empty() && fs::is_directory(snapshot(commit), ignored)
             ? std::optional(snapshot(commit))
             : std::nullopt;
}

fs::path hub_cache::new_unfinished_blob(const hub_file& file) const {
  return blob(file) += random_id(".") + ".incomplete";
}

std::vector<fs::path> hub_cache::unfinished_blobs(const hub_file& file) const {
  std::vector<fs::path> found;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder_ / "blobs", ignored)) {
    if (path.filename().string().starts_with(file.hash + ".") &&
        path.extension() == ".incomplete") {
      found.push_back(path);
    }
  }
  if (!found.empty()) {
    std::iter_swap(found.begin(), std::ranges::max_element(found, {}, size_of));
  }
  return found;
}

bool hub_cache::has(const std::string& commit, const hub_file& file) const {
  return size_of(snapshot(commit) / file.name) == file.size;
}

bool hub_cache::has_blob(const hub_file& file) const {
  return size_of(blob(file)) == file.size;
}

std::int64_t hub_cache::missing_bytes(const hub_file& file) const {
  const auto unfinished = unfinished_blobs(file);
  const auto begun = unfinished.empty() ? 0 : size_of(unfinished.front());
  return has_blob(file) ? 0 : file.size - (begun < 0 || begun > file.size ? 0 : begun);
}

std::int64_t hub_cache::free_bytes() const {
  return static_cast<std::int64_t>(fs::space(folder_ / "blobs").available);
}

void hub_cache::make_folders(const std::string& commit) const {
  for (const auto& folder : {folder_ / "blobs", snapshot(commit), locks_}) {
    fs::create_directories(folder);
  }
}

void hub_cache::link(const std::string& commit, const hub_file& file) const {
  const auto path = snapshot(commit) / file.name;
  fs::create_directories(path.parent_path());
  replace_file(path, [&](const fs::path& draft) {
    fs::create_symlink(blob(file).lexically_relative(path.parent_path()), draft);
  });
}

void hub_cache::remember(const std::string& revision, const std::string& commit) const {
  if (find_snapshot(revision) == snapshot(commit)) {
    return;  // The cache may be read-only.
  }
  const auto reference = folder_ / "refs" / revision;
  fs::create_directories(reference.parent_path());
  replace_file(reference, [&](const fs::path& draft) {
    if (!(std::ofstream(draft) << commit << std::flush)) {
      throw fs::filesystem_error("cannot write", draft, std::make_error_code(std::errc::io_error));
    }
  });
}

}  // namespace troupe::server
