#include "troupe/server/hub/hub_settings.hpp"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <sstream>

#include "troupe/protocol/error.hpp"

namespace troupe::server {
namespace {

namespace fs = std::filesystem;

/// The first of these variables that is set and not empty.
std::string first_of(const environment& variables, std::initializer_list<const char*> names) {
  for (const auto* name : names) {
    if (const auto* value = variables(name); value != nullptr && *value != '\0') {
      return value;
    }
  }
  return {};
}

/// Each place is a variable and a path below its value. Takes the first whose variable is set.
fs::path first_path(const environment& variables,
                    std::initializer_list<std::pair<const char*, const char*>> places) {
  for (const auto& [name, below] : places) {
    if (auto path = first_of(variables, {name}); !path.empty()) {
      if (path.starts_with("~/")) {
        path.replace(0, 1, first_of(variables, {"HOME"}));
      }
      return *below == '\0' ? fs::path(path) : fs::path(path) / below;
    }
  }
  return {};
}

/// Only the first word counts, so a token cannot add a line to a request.
std::string read_token(const environment& variables) {
  std::string token;
  std::istringstream(first_of(variables, {"HF_TOKEN"})) >> token;
  if (token.empty()) {
    std::ifstream(first_path(variables, {{"HF_TOKEN_PATH", ""},
                                         {"HF_HOME", "token"},
                                         {"XDG_CACHE_HOME", "huggingface/token"},
                                         {"HOME", ".cache/huggingface/token"}})) >>
        token;
  }
  return token;
}

bool is_on(std::string setting) {
  std::transform(setting.begin(), setting.end(), setting.begin(),
                 [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  return setting == "1" || setting == "true" || setting == "yes" || setting == "on";
}

}  // namespace

hub_settings read_hub_settings(const environment& variables, const std::string& download_dir) {
  hub_settings settings{.endpoint = first_of(variables, {"HF_ENDPOINT"}),
                        .token = read_token(variables),
                        .certificates = first_of(
                            variables, {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
                        .cache = download_dir,
                        .offline = is_on(first_of(variables, {"HF_HUB_OFFLINE"}))};
  settings.endpoint.resize(settings.endpoint.find_last_not_of('/') + 1);
  if (settings.endpoint.empty()) {
    settings.endpoint = "https://huggingface.co";
  }
  if (settings.cache.empty()) {
    settings.cache = first_path(variables, {{"HF_HUB_CACHE", ""},
                                            {"HF_HOME", "hub"},
                                            {"XDG_CACHE_HOME", "huggingface/hub"},
                                            {"HOME", ".cache/huggingface/hub"}});
  }
  if (settings.cache.empty()) {
    throw failure(errc::invalid_options,
                  "there is no folder for models: set HF_HOME or --download-dir");
  }
  return settings;
}

}  // namespace troupe::server
