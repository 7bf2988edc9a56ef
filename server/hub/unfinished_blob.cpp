#include "troupe/server/hub/unfinished_blob.hpp"

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include "troupe/config/support/log.hpp"

namespace troupe::server {

open_file::open_file(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0);
}

open_file::~open_file() {
  close(descriptor_);
}

void open_file::check(bool succeeded) const {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), path_.string());
  }
}

void open_file::lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log::info("waiting for another download, which holds {}", path_.string());
    check(flock(descriptor_, LOCK_EX) == 0);
  }
}

void open_file::append(std::string_view bytes) const {
  while (!bytes.empty()) {
    const auto written = write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0);
    bytes.remove_prefix(written);
  }
}

void open_file::clear() const {
  check(ftruncate(descriptor_, 0) == 0);
}

void open_file::rename(const std::filesystem::path& target) const {
  check(fsync(descriptor_) == 0);
  std::filesystem::rename(path_, target);
}

unfinished_blob::unfinished_blob(const std::filesystem::path& path, const hub_file& file)
    : file_(path), expected_(file), hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  restart_hash();
}

void unfinished_blob::copy_from(const std::filesystem::path& other) {
  std::ifstream source(other, std::ios::binary);
  std::string buffer(std::size_t{1} << 20U, '\0');
  while (const auto size = source.read(buffer.data(), std::ssize(buffer)).gcount()) {
    append(std::string_view(buffer).substr(0, size));
  }
  if (size_ > expected_.size) {
    clear();
  }
}

void unfinished_blob::append(std::string_view bytes) {
  file_.append(bytes);
  add_to_hash(bytes);
}

void unfinished_blob::clear() {
  file_.clear();
  restart_hash();
}

bool unfinished_blob::finish_as(const std::filesystem::path& target) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned digest_size = 0;
  TROUPE_ENSURE(EVP_DigestFinal_ex(hash_.get(), digest.data(), &digest_size) == 1);
  const auto hash =
      fmt::format("{:02x}", fmt::join(digest.data(), digest.data() + digest_size, ""));
  if (size_ != expected_.size || hash != expected_.hash) {
    clear();
    return false;
  }
  file_.rename(target);
  return true;
}

void unfinished_blob::restart_hash() {
  TROUPE_ENSURE(
      hash_ != nullptr &&
      EVP_DigestInit_ex(hash_.get(), expected_.is_large ? EVP_sha256() : EVP_sha1(), nullptr) == 1);
  if (!expected_.is_large) {
    add_to_hash(fmt::format("blob {}{}", expected_.size, '\0'));  // Git hashes this first.
  }
  size_ = 0;
}

void unfinished_blob::add_to_hash(std::string_view bytes) {
  TROUPE_ENSURE(EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size()) == 1);
  size_ += std::ssize(bytes);
}

}  // namespace troupe::server
