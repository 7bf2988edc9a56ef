#include "troupe/server/hub/hub_client.hpp"

#include <exception>
#include <filesystem>
#include <memory>
#include <thread>
#include <utility>

#include <curl/curl.h>
#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/config/support/log.hpp"

namespace troupe::server {
namespace {

constexpr long connect_seconds = 15;
constexpr long stall_seconds = 60;
constexpr std::size_t max_listing_bytes = std::size_t{64} << 20U;
constexpr int max_listing_pages = 100;
constexpr int max_tries = 4;
constexpr std::chrono::milliseconds first_pause{250};
/// The hub counts requests in windows of five minutes.
constexpr std::chrono::seconds longest_retry_after{600};

std::string escape(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(curl_easy_escape(nullptr, text.c_str(), 0),
                                                       curl_free);
  TROUPE_ENSURE(escaped != nullptr);
  return escaped.get();
}

/// One GET, with its redirects.
class transfer {
public:
  transfer(const hub_settings& settings, const std::string& url, std::int64_t offset,
           const hub_client::receiver& receive)
      : offset_(offset), receive_(receive) {
    TROUPE_ENSURE(handle_ != nullptr);
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_REDIR_PROTOCOLS_STR, url.starts_with("https:") ? "https" : "http,https");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_USERAGENT, "troupe/" TROUPE_VERSION);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, connect_seconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, stall_seconds);
    set(CURLOPT_BUFFERSIZE, 1L << 19);
    set(CURLOPT_WRITEFUNCTION, &transfer::on_data);
    set(CURLOPT_WRITEDATA, this);
    if (!settings.certificates.empty()) {
      set(CURLOPT_CAINFO, settings.certificates.c_str());
    }
    if (!settings.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }
    if (offset > 0) {
      set(CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
    }
  }

  CURLcode run() {
    const auto result = curl_easy_perform(handle_.get());
    if (thrown_) {
      std::rethrow_exception(thrown_);
    }
    return result;
  }

  /// 0 if there has been no answer.
  long status() const {
    long code = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  /// 0 if the answer names no time. It may give seconds or a date.
  std::chrono::seconds retry_after() const {
    curl_off_t seconds = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &seconds);
    return std::chrono::seconds(seconds);
  }

  bool has_content() const { return status() == 200 || status() == 206; }

  std::string header(const char* name) const {
    curl_header* found = nullptr;
    return curl_easy_header(handle_.get(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK
               ? found->value
               : "";
  }

private:
  template <class Value>
  void set(CURLoption option, Value value) {
    TROUPE_ENSURE(curl_easy_setopt(handle_.get(), option, value) == CURLE_OK);
  }

  static std::size_t on_data(char* data, std::size_t /*one*/, std::size_t size, void* context) {
    auto& self = *static_cast<transfer*>(context);
    if (!self.has_content()) {
      return 0;
    }
    try {
      self.receive_((self.status() == 206 ? self.offset_ : 0) + self.received_, {data, size});
      self.received_ += static_cast<std::int64_t>(size);
      return size;
    } catch (...) {  // An exception must not unwind through libcurl.
      self.thrown_ = std::current_exception();
      return 0;
    }
  }

  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
  std::int64_t offset_;
  std::int64_t received_ = 0;
  const hub_client::receiver& receive_;
  std::exception_ptr thrown_;
};

hub_client::receiver append_to(std::string& body) {
  return [&body](std::int64_t /*offset*/, std::string_view bytes) {
    if (body.size() + bytes.size() > max_listing_bytes) {
      throw hub_outage("the hub's description of the model is too long");
    }
    body += bytes;
  };
}

[[noreturn]] void refuse_malformed() {
  throw hub_outage("the answer is not the hub's; is HF_ENDPOINT right?");
}

/// Returns what `ask` does, and tries again after an outage.
template <class Ask>
auto ask_patiently(Ask ask) {
  for (int tries = 1; tries < max_tries; ++tries) {
    try {
      return ask();
    } catch (const hub_outage& outage) {
      log::info("{}; trying again", outage.what());
      std::this_thread::sleep_for(first_pause * (1 << (tries - 1)));
    }
  }
  return ask();
}

/// The URL in a Link header of the form `<URL>; rel="next"`.
std::string next_page(std::string_view link) {
  const auto end = link.find(R"(>; rel="next")");
  const auto start = link.rfind('<', end);
  return end == std::string_view::npos || start == std::string_view::npos
             ? std::string()
             : std::string(link.substr(start + 1, end - start - 1));
}

hub_file read_entry(simdjson::dom::element entry) {
  hub_file file{.is_large = entry["lfs"].is_object()};
  const simdjson::dom::element content = file.is_large ? entry["lfs"].value() : entry;
  std::string_view name;
  std::string_view hash;
  if (entry["path"].get(name) != simdjson::SUCCESS ||
      content["oid"].get(hash) != simdjson::SUCCESS ||
      content["size"].get(file.size) != simdjson::SUCCESS || file.size < 0 ||
      file.size > std::int64_t{1} << 44U) {
    refuse_malformed();
  }
  file.name = name;
  file.hash = hash;
  return file;
}

void add_listed_files(const std::string& page, hub_listing& listing) {
  simdjson::dom::parser parser;
  simdjson::dom::array entries;
  if (parser.parse(page).get(entries) != simdjson::SUCCESS) {
    refuse_malformed();
  }
  for (const auto entry : entries) {
    if (std::string_view type; entry["type"].get(type) != simdjson::SUCCESS) {
      refuse_malformed();
    } else if (type == "file") {
      const auto file = read_entry(entry);
      listing.files[file.name] = file;
    } else if (std::string_view path; entry["path"].get(path) == simdjson::SUCCESS) {
      listing.folders.emplace(path);
    }
  }
}

}  // namespace

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

hub_client::hub_client(hub_settings settings, std::string model)
    : settings_(std::move(settings)), model_(std::move(model)) {
  static const auto started = curl_global_init(CURL_GLOBAL_DEFAULT);
  TROUPE_ENSURE(started == CURLE_OK);
}

std::string hub_client::resolve(const std::string& revision) const {
  return ask_patiently([&] {
    std::string body;
    get(fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, model_, escape(revision)),
        0, append_to(body));
    simdjson::dom::parser parser;
    std::string_view commit;
    if (parser.parse(body)["sha"].get(commit) != simdjson::SUCCESS || !is_hex(commit, 40)) {
      refuse_malformed();
    }
    return std::string(commit);
  });
}

hub_listing hub_client::list(const std::string& commit, const std::string& folder) const {
  hub_listing listing;
  auto url = fmt::format("{}/api/models/{}/tree/{}{}{}", settings_.endpoint, model_, commit,
                         folder.empty() ? "" : "/", folder);
  const auto first_url = url;
  for (int page = 0; page < max_listing_pages; ++page) {
    bool was_empty = false;
    const auto next = ask_patiently([&] {
      std::string body;
      auto link = get(url, 0, append_to(body));
      if (body == "[]" && !std::exchange(was_empty, true)) {  // Believed only the second time.
        throw hub_outage("the hub lists no files");
      }
      add_listed_files(body, listing);
      return link;
    });
    const auto query = next.find('?');
    if (query == std::string::npos) {
      return listing;
    }
    // A mirror's link may name the hub itself, so only its query is taken.
    url = first_url + next.substr(query);
  }
  refuse_malformed();
}

void hub_client::read(const std::string& commit, const hub_file& file, std::int64_t offset,
                      const receiver& receive) const {
  auto url = fmt::format("{}/{}/resolve/{}", settings_.endpoint, model_, commit);
  for (const auto& step : std::filesystem::path(file.name)) {
    url += "/" + escape(step);
  }
  get(url, offset, receive);
}

std::string hub_client::get(const std::string& url, std::int64_t offset,
                            const receiver& receive) const {
  std::this_thread::sleep_until(quiet_until_.load());
  transfer request(settings_, url, offset, receive);
  const auto result = request.run();
  if (request.status() >= 400) {
    hold_off(request.retry_after(), request.status());
    refuse(request.status(), request.header("X-Error-Code"));
  }
  if (result != CURLE_OK) {
    throw hub_outage(fmt::format("the hub cannot be reached ({})", curl_easy_strerror(result)));
  }
  if (!request.has_content()) {
    refuse_malformed();
  }
  return next_page(request.header("Link"));
}

void hub_client::hold_off(std::chrono::seconds retry_after, long status) const {
  if (retry_after > longest_retry_after) {
    throw failure(errc::unavailable,
                  fmt::format("the hub answers with status {}, and asks for a wait of {} s", status,
                              retry_after.count()));
  }
  if (retry_after.count() > 0) {
    log::info("the hub asks for a wait of {} s", retry_after.count());
    quiet_until_ = std::max(quiet_until_.load(), std::chrono::steady_clock::now() + retry_after);
  }
}

void hub_client::refuse(long status, std::string_view error_code) const {
  if (status == 408 || status == 429 || status >= 500) {
    throw hub_outage(fmt::format("the hub answers with status {}", status));
  }
  const auto* remedy = settings_.token.empty() ? "set HF_TOKEN" : "check that HF_TOKEN has access";
  const auto cause =
      error_code == "GatedRepo"
          ? fmt::format("it is gated: accept its terms on the hub, and {}", remedy)
      : error_code == "RevisionNotFound" ? "the hub has no such revision of it"
      : status == 401 || status == 403 || status == 404
          ? fmt::format("the hub has no such model, or denies it (status {}); if it is private, {}",
                        status, remedy)
          : fmt::format("the hub answers with status {}", status);
  throw failure(errc::invalid_model, cause);
}

}  // namespace troupe::server
