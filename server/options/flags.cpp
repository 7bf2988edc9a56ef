#include "troupe/server/options/flags.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/byte_size.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::server {
namespace {

using name_list = std::vector<std::string_view>;

constexpr std::int32_t largest_count = std::numeric_limits<std::int32_t>::max();
constexpr double longest_timeout = 1e7;

[[noreturn]] void refuse(std::string_view expected, std::string_view given) {
  throw failure(errc::invalid_options, fmt::format("must be {}, not '{}'", expected, given));
}

template <class Number>
Number parse_number(std::string_view text, Number lowest, Number highest) {
  Number number{};
  const auto [end, failed] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failed != std::errc() || end != text.data() + text.size() ||
      !(number >= lowest && number <= highest)) {
    refuse(fmt::format("{} from {} to {}", std::is_integral_v<Number> ? "an integer" : "a number",
                       lowest, highest),
           text);
  }
  return number;
}

/// A flag for `target`, which JSON can hold as it is.
template <class Value, class Parse>
flag value_flag(name_list names, std::string value_name, Value& target, std::string_view help,
                Parse parse) {
  const auto publish = [&target](json::writer& out) { out.value(target); };
  const auto show = [publish] {
    json::writer out;
    publish(out);
    auto text = out.take();
    std::erase(text, '"');
    return text == "null" || text == "false" || text == "[]" ? "" : text;
  };
  const auto set = [&target, parse](std::string_view text) { target = parse(text); };
  return {std::move(names), std::move(value_name), help, set, show, publish};
}

flag toggle(name_list names, bool& target, std::string_view help) {
  return value_flag(std::move(names), "", target, help, parse_switch);
}

flag text(name_list names, std::string value_name, std::string& target, std::string_view help) {
  return value_flag(std::move(names), std::move(value_name), target, help,
                    [](std::string_view given) { return std::string(given); });
}

/// A header loses the white space around it, so a key could never match with any.
std::string parse_key(std::string_view given) {
  constexpr std::string_view spaces = " \t\r\n";
  given.remove_prefix(std::min(given.find_first_not_of(spaces), given.size()));
  given = given.substr(0, given.find_last_not_of(spaces) + 1);
  // An unset shell variable must not leave the server open.
  if (given.empty()) {
    throw failure(errc::invalid_options, "must not be empty");
  }
  if (given.find_first_of("\r\n") != std::string_view::npos) {
    throw failure(errc::invalid_options,
                  "has a line break; for several keys, give a list or use TROUPE_API_KEYS");
  }
  return std::string(given);
}

flag secret(name_list names, std::string& target, std::string_view help) {
  return {std::move(names), "KEY", help,
          [&target](std::string_view given) { target = parse_key(given); }};
}

flag secrets(name_list names, std::vector<std::string>& target, std::string_view help) {
  const auto add = [&target](std::string_view given) {
    if (auto key = parse_key(given); std::count(target.begin(), target.end(), key) == 0) {
      target.push_back(std::move(key));
    }
  };
  return {.names = std::move(names),
          .value_name = "KEY",
          .help = help,
          .set = add,
          .lists = list_use::repeated,
          .clear = [&target] { target.clear(); }};
}

/// Also as SGLang and vLLM take counts: 300.0, 4k for 4,000, and 4K for 4,096.
std::int32_t parse_count(std::string_view given, std::int32_t lowest, std::int32_t highest) {
  double number = 0;
  const auto [end, failed] = std::from_chars(given.data(), given.data() + given.size(), number);
  const auto suffix = given.substr(end - given.data());
  for (const auto& [name, factor] :
       {std::pair{"", 1}, {"k", 1000}, {"K", 1 << 10}, {"m", 1000000}, {"M", 1 << 20}}) {
    if (const double value = number * factor; failed == std::errc() && suffix == name &&
                                              value == std::trunc(value) && value >= lowest &&
                                              value <= highest) {
      return static_cast<std::int32_t>(value);
    }
  }
  refuse(fmt::format("an integer from {} to {}", lowest, highest), given);
}

template <class Count>
flag count(name_list names, Count& target, std::string_view help, std::int32_t lowest = 1,
           std::int32_t highest = largest_count) {
  return value_flag(std::move(names), "N", target, help,
                    [=](std::string_view given) { return parse_count(given, lowest, highest); });
}

template <class Bytes>
flag size(name_list names, Bytes& target, std::string_view help,
          std::int64_t highest = std::int64_t{1} << 50) {
  auto made = value_flag(std::move(names), "SIZE", target, help, [highest](std::string_view given) {
    const auto bytes = parse_byte_size(given);
    if (bytes < 1 || bytes > highest) {
      refuse("above 0 and at most " + format_byte_size(highest), given);
    }
    return bytes;
  });
  made.show = [&target] {
    const std::optional<std::int64_t> bytes = target;
    return bytes ? format_byte_size(*bytes) : "";
  };
  return made;
}

flag duration(name_list names, seconds& target, std::string_view help, double lowest = 0.001) {
  return {std::move(names),
          "SECONDS",
          help,
          [&target, lowest](std::string_view given) {
            target = seconds(parse_number(given, lowest, longest_timeout));
          },
          [&target] { return fmt::format("{}", target.count()); },
          [&target](json::writer& out) { out.value(target.count()); }};
}

template <class Value>
flag choice(name_list names, Value& target,
            const std::vector<std::pair<std::string_view, Value>>& choices, std::string_view help) {
  std::string all;
  for (const auto& each : choices) {
    all.append(all.empty() ? "" : "|").append(each.first);
  }
  const auto set = [&target, choices, all](std::string_view given) {
    std::string name(given);
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char letter) {
      return static_cast<char>(letter == '_' ? '-' : std::tolower(letter));
    });
    const auto found = std::find_if(choices.begin(), choices.end(),
                                    [&](const auto& each) { return each.first == name; });
    if (found == choices.end()) {
      refuse("one of " + all, given);
    }
    target = found->second;
  };
  const auto show = [&target, choices] {
    return std::string(std::find_if(choices.begin(), choices.end(), [&](const auto& each) {
                         return each.second == target;
                       })->first);
  };
  return {std::move(names), all, help, set, show, [show](json::writer& out) { out.value(show()); }};
}

flag origins(name_list names, std::vector<std::string>& target, std::string_view help) {
  auto made =
      value_flag(std::move(names), "ORIGIN", target, help, [&target](std::string_view given) {
        const auto origin = given.substr(0, given.find_last_not_of('/') + 1);
        const auto scheme_end = origin.find("://");
        if (origin != "*" && (scheme_end == std::string_view::npos ||
                              origin.find('/', scheme_end + 3) != std::string_view::npos)) {
          refuse("an origin such as https://example.com:8443, or *", given);
        }
        auto extended = target;
        extended.emplace_back(origin);
        return extended;
      });
  made.lists = list_use::repeated;
  made.clear = [&target] { target.clear(); };
  return made;
}

std::vector<flag> model_flags(server_options& options) {
  auto& engine = options.engine;
  return {
      text({"model-path", "model"}, "FOLDER", engine.model_path,
           "The checkpoint, or its name on Hugging Face's hub; by default the demo model"),
      text({"revision"}, "NAME", options.revision, "The branch, tag or commit on the hub"),
      text({"download-dir"}, "FOLDER", options.download_dir,
           "Where models from the hub are kept; by default Hugging Face's cache"),
      text({"tokenizer-path", "tokenizer"}, "FOLDER", engine.tokenizer_path,
           "The tokenizer's files, if they are not with the checkpoint"),
      text({"chat-template"}, "FILE", engine.chat_template,
           "A Jinja template for chats, in place of the checkpoint's"),
      text({"served-model-name"}, "NAME", options.served_model_name,
           "The name in /v1/models; by default the model path"),
      choice<load_format>({"load-format"}, engine.load_format,
                          {{"auto", load_format::safetensors},
                           {"safetensors", load_format::safetensors},
                           {"dummy", load_format::dummy}},
                          "With dummy, weights are random and only config.json is needed"),
      count({"context-length", "max-model-len"}, engine.context_length,
            "Prompt plus output; by default the model's, or what the pool holds if less"),
      choice<bool>({"sampling-defaults"}, options.use_model_sampling_defaults,
                   {{"model", true}, {"openai", false}},
                   "Where a chat's unset sampling values come from"),
  };
}

std::vector<flag> device_flags(server_options& options) {
  auto& engine = options.engine;
  return {
      choice<device_kind>({"device"}, engine.device,
                          {{"auto", device_kind::automatic},
                           {"cpu", device_kind::cpu},
                           {"cuda", device_kind::cuda}},
                          "With auto, a GPU if there is one"),

      count({"cpu-threads"}, engine.cpu_threads, "Threads of the CPU back end; 0 for every core",
            0),
      toggle({"disable-cuda-graph", "enforce-eager"}, engine.disable_cuda_graph,
             "Launch each kernel of a decode step by itself"),
      toggle({"portable-kernels"}, engine.portable_kernels, "Run the sm_80 kernels on Hopper too"),
      choice<mla_path>({"mla-path"}, engine.mla_path,
                       {{"auto", mla_path::automatic},
                        {"absorbed", mla_path::absorbed},
                        {"one-shot", mla_path::one_shot},
                        {"chunked-prefix", mla_path::chunked_prefix}},
                       "How MLA computes a prompt"),
      count({"mla-prefix-chunk-size"}, engine.mla_prefix_chunk_size,
            "The most context rows that MLA expands at a time"),
  };
}

std::vector<std::int32_t> parse_gpu_ids(std::string_view given) {
  std::vector<std::int32_t> ids;
  for (std::size_t start = 0; start <= given.size();) {
    const auto end = std::min(given.find(',', start), given.size());
    ids.push_back(parse_number(given.substr(start, end - start), 0, 1023));
    start = end + 1;
  }
  return ids;
}

void add_tls_flags(std::vector<flag>& flags, tls_files& tls) {
  flags.push_back(text({"tls-certificate"}, "FILE", tls.certificate,
                       "This side's certificate for links between hosts, in PEM"));
  flags.push_back(text({"tls-key"}, "FILE", tls.key, "Its key"));
  flags.push_back(
      text({"tls-authority"}, "FILE", tls.authority, "Who must have signed the other side's"));
}

std::vector<flag> worker_flags(server_options& options) {
  auto& engine = options.engine;
  auto gpu_ids =
      value_flag({"gpu-ids"}, "N,N", engine.gpu_ids,
                 "The GPU of each rank on this host; by default 0, 1, ...", parse_gpu_ids);
  gpu_ids.lists = list_use::joined;
  std::vector flags{
      count({"tp-size", "tp", "tensor-parallel-size"}, engine.tp_size,
            "Ranks that share the model, each a process"),
      gpu_ids,
      value_flag({"separate-worker"}, "", options.separate_worker,
                 "Give a single rank a process too, so that it can be restarted [on a GPU]",
                 parse_switch),
      count({"remote-workers"}, engine.remote_workers, "Ranks that join with 'troupe worker'", 0),
      text({"worker-host"}, "ADDRESS", engine.worker_host, "The address at which they join"),
      count({"worker-port"}, engine.worker_port, "The port at which they join", 0, 65535),
      count({"worker-join-timeout"}, engine.worker_join_timeout, "Seconds to wait for a rank"),
      count({"watchdog-timeout"}, engine.watchdog_timeout,
            "Seconds after which a step counts as hung"),
      count({"max-restarts"}, engine.max_restarts,
            "Restarts of the workers within the window; one more ends the server", 0),
      count({"restart-window"}, engine.restart_window, "That window, in seconds"),
  };
  add_tls_flags(flags, engine.tls);
  return flags;
}

std::vector<flag> scheduling_flags(engine_options& engine) {
  return {
      size({"cache-memory"}, engine.cache_memory,
           "The pool of KV and states, such as 24MiB; by default what the device can spare"),
      value_flag({"mem-fraction-static", "gpu-memory-utilization"}, "SHARE",
                 engine.mem_fraction_static, "The share of a GPU's memory for weights and pool",
                 [](std::string_view given) { return parse_number(given, 0.01, 1.0); }),
      toggle({"disable-radix-cache", "no-enable-prefix-caching"}, engine.disable_radix_cache,
             "Reuse nothing between requests"),
      value_flag({"chunked-prefill-size", "max-num-batched-tokens"}, "N",
                 engine.chunked_prefill_size,
                 "The most tokens in one step: 8192 on a GPU; on a CPU 512, or twice "
                 "--max-running-requests if that is more",
                 [](std::string_view given) {
                   if (given == "-1") {
                     refuse("positive, since a step's memory is taken at the start", given);
                   }
                   return parse_count(given, 1, largest_count);
                 }),
      count({"max-running-requests", "max-num-seqs"}, engine.max_running_requests,
            "The most sequences in one step"),
      toggle({"detach-step-actors"}, engine.detach_step_actors,
             "Give the scheduler and the cache manager threads of their own"),
  };
}

std::vector<flag> serving_flags(server_options& options) {
  return {
      text({"host"}, "ADDRESS", options.host, "The address to listen on"),
      count({"port"}, options.port, "The port; 0 picks a free one", 0, 65535),
      secrets({"api-key"}, options.api_keys,
              "Guards the API; repeat it to give each tenant a key. Also TROUPE_API_KEY, or "
              "TROUPE_API_KEYS with commas"),
      secret({"admin-api-key"}, options.admin_api_key,
             "Guards flushing and aborting; also TROUPE_ADMIN_API_KEY"),
      origins({"allow-origin"}, options.allowed_origins,
              "Lets web pages on that origin, or with * on any, call the API; repeatable"),
      toggle({"incremental-streaming-output", "stream-output"},
             options.incremental_streaming_output, "/generate streams only what is new"),
      duration({"sse-keep-alive-interval"}, options.sse_keep_alive_interval,
               "Send comments in event streams this often; 0 for never", 0),
      duration({"drain-timeout"}, options.drain_timeout,
               "How long open requests may run after SIGTERM", 0),
      choice<log::level>({"log-level"}, options.log_level,
                         {{"debug", log::level::debug},
                          {"info", log::level::info},
                          {"warning", log::level::warning},
                          {"error", log::level::error}},
                         "The least that is logged"),
      toggle({"log-requests"}, options.log_requests,
             "Log each request's id, token counts and time; never its text"),
      toggle({"show-progress"}, options.engine.show_progress,
             "Draw a bar while files download and weights load; on by default on a terminal"),
  };
}

std::vector<flag> limit_flags(server_options& options) {
  auto& engine = options.engine;
  auto& requests = options.requests;
  auto& connections = options.connections;
  return {
      size({"max-body-size"}, connections.max_body_size, "A request body or WebSocket message",
           std::int64_t{2} << 30),
      size({"max-header-size"}, connections.max_header_size, "A request's headers",
           std::int64_t{64} << 10),
      size({"max-buffered-size"}, connections.max_buffered_size,
           "The bodies of all arriving and open requests, and their unsent replies"),
      count({"max-json-depth"}, requests.max_json_depth, "Nesting in a request", 1, 1000),
      count({"max-batch-size"}, requests.max_batch_size,
            "Prompts times n in a request, and open responses on a WebSocket"),
      count({"max-list-items"}, requests.max_list_items, "Messages, content parts or tools"),
      count({"max-samples"}, engine.max_samples, "A request's n", 1, 65536),
      count({"max-stop-strings"}, engine.max_stop_strings, "Stop strings in a request"),
      count({"max-stop-string-bytes"}, engine.max_stop_string_bytes, "Bytes in a stop string"),
      count({"max-reply-entries"}, requests.max_reply_entries,
            "Tokens and alternative log-probabilities in a reply"),
      count({"max-queued-requests"}, engine.max_queued_requests, "Requests that wait to run", 0),
      count({"max-unread-tokens"}, engine.max_unread_tokens, "Output held for a slow reader"),
      count({"max-connections"}, connections.max_connections, "Open connections"),
      size({"response-store-size"}, requests.response_store_size,
           "Conversations kept for previous_response_id"),
      duration({"header-timeout"}, connections.header_timeout, "For a request's headers"),
      duration({"body-timeout"}, connections.body_timeout, "For a request's body"),
      duration({"idle-timeout"}, connections.idle_timeout, "For a connection between requests"),
      duration({"send-timeout"}, connections.send_timeout, "For a client that reads nothing"),
  };
}

}  // namespace

std::vector<flag> flags_of(worker_options& options) {
  std::vector flags{
      text({"server-host"}, "ADDRESS", options.server_host, "The server's --worker-host"),
      count({"server-port"}, options.server_port, "The server's --worker-port", 1, 65535),
      text({"model-path"}, "FOLDER", options.site.model_path, "This host's copy of the checkpoint"),
      count({"gpu-id"}, options.site.gpu, "The GPU to use", 0),
      count({"cpu-threads"}, options.site.cpu_threads,
            "Threads of the CPU back end; 0 for every core", 0),
      duration({"join-timeout"}, options.join_timeout, "How long to try to reach the server"),
      count({"rank"}, options.rank, "Set by a server for the workers that it starts itself", 0),
  };
  add_tls_flags(flags, options.tls);
  return flags;
}

std::vector<flag_group> flags_of(server_options& options) {
  return {{"Model", model_flags(options)},
          {"Device", device_flags(options)},
          {"Workers", worker_flags(options)},
          {"Cache and scheduling", scheduling_flags(options.engine)},
          {"Serving", serving_flags(options)},
          {"Limits", limit_flags(options)}};
}

bool parse_switch(std::string_view text) {
  const auto is_one_of = [&](const name_list& words) {
    return std::count(words.begin(), words.end(), text) > 0;
  };
  if (is_one_of({"true", "True", "TRUE", "yes", "on", "1"})) {
    return true;
  }
  if (!is_one_of({"false", "False", "FALSE", "no", "off", "0"})) {
    refuse("true or false", text);
  }
  return false;
}

void write_public_options(json::writer& out, server_options options) {
  for (const auto& group : flags_of(options)) {
    for (const auto& each : group.flags) {
      if (each.publish) {
        std::string name(each.names.front());
        std::replace(name.begin(), name.end(), '-', '_');
        each.publish(out.key(name));
      }
    }
  }
}

}  // namespace troupe::server
