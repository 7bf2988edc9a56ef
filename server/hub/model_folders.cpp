#include "troupe/server/hub/model_folders.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/actors/engine/model_check.hpp"
#include "troupe/config/families/quantization.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/server/hub/hub_cache.hpp"

namespace troupe::server {
namespace {

namespace fs = std::filesystem;

constexpr auto index_file = "model.safetensors.index.json";
constexpr auto single_file = "model.safetensors";

/// Whether every part between slashes is fit for a URL and a path.
bool has_plain_parts(std::string_view name) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_./").find(letter) != std::string_view::npos;
  };
  const auto framed = fmt::format("/{}/", name);
  return std::all_of(name.begin(), name.end(), is_plain) &&
         framed.find("/.") == std::string::npos && framed.find("//") == std::string::npos;
}

bool is_hub_name(const std::string& given) {
  std::error_code ignored;
  return std::count(given.begin(), given.end(), '/') == 1 && has_plain_parts(given) &&
         !fs::exists(given, ignored);
}

/// Those at the top of the model, and its template for tools.
std::map<std::string, hub_file> list_files(const hub_client& hub, const std::string& commit) {
  auto [files, folders] = hub.list(commit);
  if (const auto templates = fs::path(tool_template_path).parent_path();
      folders.contains(templates)) {
    files.merge(hub.list(commit, templates).files);
  }
  return std::move(files);
}

/// One commit of a model, whose files are fetched in stages.
class hub_snapshot {
public:
  hub_snapshot(const hub_settings& settings, const std::string& model, const std::string& revision,
               bool show_progress)
      : hub_(settings, model),
        cache_(settings.cache, model),
        revision_(revision),
        commit_(hub_.resolve(revision)),
        files_(list_files(hub_, commit_)),
        show_progress_(show_progress) {}

  fs::path folder() const { return cache_.snapshot(commit_); }

  /// Each stage is checked before the next, larger one.
  void fetch_model(engine_options options) const {
    options.model_path = folder();
    require("config.json");
    fetch("the config",
          listed({"config.json", "generation_config.json", modelopt_file, gptq_file, awq_file}));
    read_model_config(folder());
    if (options.tokenizer_path.empty()) {
      fetch_tokenizer();
    }
    if (options.load_format == load_format::dummy) {
      return;
    }
    const auto weights = weight_files();
    if (!std::all_of(weights.begin(), weights.end(),
                     [&](const auto& file) { return cache_.has(commit_, file); })) {
      check_all_but_weights(options);
      fetch("the weights", weights);
    }
  }

  void fetch_tokenizer() const {
    fetch("the tokenizer",
          listed({files_.contains("tiktoken.model") ? "tiktoken.model" : "tokenizer.json",
                  "tokenizer_config.json", "chat_template.jinja", tool_template_path}));
  }

  /// Comes last, so that an update which breaks off leaves the earlier snapshot in use.
  void remember() const { cache_.remember(revision_, commit_); }

private:
  void fetch(const char* label, std::vector<hub_file> files) const {
    download({hub_, cache_, commit_, label, show_progress_}, std::move(files));
  }

  const hub_file& require(const std::string& name) const {
    const auto found = files_.find(name);
    if (found == files_.end()) {
      throw failure(errc::invalid_model, fmt::format("it has no {}", name));
    }
    return found->second;
  }

  std::vector<hub_file> listed(std::initializer_list<const char*> names) const {
    std::vector<hub_file> files;
    for (const auto* name : names) {
      if (files_.contains(name)) {
        files.push_back(files_.at(name));
      }
    }
    return files;
  }

  std::vector<hub_file> weight_files() const {
    if (!files_.contains(index_file)) {
      return {require(single_file)};
    }
    fetch("the index", listed({index_file}));
    simdjson::dom::parser parser;
    simdjson::dom::object weight_map;
    if (parser.load((folder() / index_file).string())["weight_map"].get(weight_map) !=
        simdjson::SUCCESS) {
      throw failure(errc::invalid_model,
                    fmt::format("{} is not JSON with a weight_map", index_file));
    }
    std::set<std::string_view> names;
    std::vector<hub_file> shards;
    for (const auto entry : weight_map) {
      if (std::string_view name;
          entry.value.get(name) == simdjson::SUCCESS && names.insert(name).second) {
        shards.push_back(require(std::string(name)));
      }
    }
    return shards;
  }

  hub_client hub_;
  hub_cache cache_;
  std::string revision_;
  std::string commit_;
  std::map<std::string, hub_file> files_;
  bool show_progress_;
};

/// Has `fetch` fill the snapshot of the hub's commit. If that fails, it returns the cached one.
template <class Fetch>
fs::path find_snapshot(const std::string& model, const std::string& revision, bool with_weights,
                       const server_options& options, const environment& variables, Fetch fetch) {
  const auto settings = read_hub_settings(variables, options.download_dir);
  auto cached = hub_cache(settings.cache, model).find_snapshot(revision);
  if (settings.offline && cached) {
    return *cached;
  }
  try {
    if (settings.offline) {
      throw failure(errc::invalid_model, fmt::format("HF_HUB_OFFLINE is set, and it is not in {}",
                                                     settings.cache.string()));
    }
    const hub_snapshot snapshot(settings, model, revision, options.engine.show_progress);
    try {
      fetch(snapshot);
    } catch (const std::exception&) {
      if (cached == snapshot.folder()) {
        cached.reset();  // The cached commit is this one, and it is incomplete.
      }
      throw;
    }
    if (with_weights || !cached) {  // A part of a new commit must not displace a whole old one.
      snapshot.remember();
    }
    return snapshot.folder();
  } catch (const std::exception& cause) {
    if (!cached) {
      throw failure(
          errc::invalid_model,
          fmt::format("{} (a name on the hub, since no folder has it): {}", model, cause.what()));
    }
    log::warning("using the cached copy of {} at commit {}, since {}", model,
                 cached->filename().string(), cause.what());
    return *cached;
  }
}

}  // namespace

void find_model_folders(server_options& options, const environment& variables) {
  auto& engine = options.engine;
  if (!has_plain_parts(options.revision)) {
    throw failure(errc::invalid_options, "--revision must be a branch, a tag or a commit");
  }
  if (engine.tokenizer_path == engine.model_path) {
    engine.tokenizer_path.clear();
  }
  if (is_hub_name(engine.tokenizer_path)) {
    engine.tokenizer_path =
        find_snapshot(engine.tokenizer_path, "main", false, options, variables,
                      [](const hub_snapshot& found) { found.fetch_tokenizer(); });
  }
  if (is_hub_name(engine.model_path)) {
    const bool with_weights = engine.load_format != load_format::dummy;
    engine.model_path =
        find_snapshot(engine.model_path, options.revision, with_weights, options, variables,
                      [&](const hub_snapshot& found) { found.fetch_model(engine); });
  }
}

}  // namespace troupe::server
