// The hub's HTTP interface, for one model.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "troupe/protocol/error.hpp"
#include "troupe/server/hub/hub_settings.hpp"

namespace troupe::server {

/// The network or the hub has failed, and asking again may help.
struct hub_outage : failure {
  explicit hub_outage(const std::string& message) : failure(errc::unavailable, message) {}
};

struct hub_file {
  std::string name;
  std::int64_t size = 0;
  /// SHA-256 of a file in large-file storage, and otherwise its Git id. Names it in the cache.
  std::string hash;
  bool is_large = false;
};

/// The one file outside a model's top folder that Troupe takes.
inline constexpr const char* tool_template_path = "additional_chat_templates/tool_use.jinja";

struct hub_listing {
  std::map<std::string, hub_file> files;  ///< By their path in the model.
  std::set<std::string> folders;
};

/// Calls block, and may come from several threads. They throw `hub_outage`, or `failure` if the
/// hub refuses. After a `Retry-After`, every call waits that long. The token goes to the endpoint
/// alone, not to where that redirects.
class hub_client {
public:
  /// Gets bytes and their offset in the file. What it throws ends the transfer.
  using receiver = std::function<void(std::int64_t offset, std::string_view bytes)>;

  hub_client(hub_settings settings, std::string model);

  /// The commit that a branch or tag stands for. This and `list` try each request four times.
  std::string resolve(const std::string& revision) const;

  /// What is in one folder of the model, by default its top.
  hub_listing list(const std::string& commit, const std::string& folder = {}) const;

  /// Asks for the file from `offset` on. A server that takes no ranges starts at 0.
  void read(const std::string& commit, const hub_file& file, std::int64_t offset,
            const receiver& receive) const;

private:
  /// Returns the URL of the next page, or nothing.
  std::string get(const std::string& url, std::int64_t offset, const receiver& receive) const;
  void hold_off(std::chrono::seconds retry_after, long status) const;
  [[noreturn]] void refuse(long status, std::string_view error_code) const;

  hub_settings settings_;
  std::string model_;
  mutable std::atomic<std::chrono::steady_clock::time_point> quiet_until_{};
};

bool is_hex(std::string_view text, std::size_t digits);

}  // namespace troupe::server
