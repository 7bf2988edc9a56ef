#include "troupe/server/options/flags.hpp"

#include <algorithm>

#include "troupe/config/support/json.hpp"
#include "troupe/config/support/json_syntax.hpp"
#include "troupe/server/options/flag_kinds.hpp"

namespace troupe::server {
namespace {

using namespace flag_kinds;

/// Launch lines for other servers name a model's format, or a kernel for it. Its config says
/// enough.
std::vector<std::pair<std::string_view, quantization>> quantization_names() {
  std::vector<std::pair<std::string_view, quantization>> names{{"auto", quantization::none},
                                                               {"fp8", quantization::fp8}};
  for (const auto* name : {"none", "bfloat16", "bf16", "awq", "awq-marlin", "compressed-tensors",
                           "gptq", "gptq-marlin", "modelopt", "modelopt-fp8", "moe-wna16"}) {
    names.emplace_back(name, quantization::none);
  }
  return names;
}

std::optional<std::int32_t> parse_context_length(std::string_view given) {
  return given == "auto" || given == "-1"
             ? std::nullopt
             : std::optional(parse_count(given, range_of("context-length")));
}

std::string parse_template_kwargs(std::string_view given) {
  if (!json::is_object(given)) {
    refuse("a JSON object", given);
  }
  const json::document document(given, json::usual_max_depth);
  for (const auto* field : {"messages", "tools", "add_generation_prompt"}) {
    if (document.root()[field]) {
      refuse(fmt::format("without {}, which is a field of the request", field), given);
    }
  }
  return document.root().dump();
}

std::vector<flag> model_flags(server_options& options) {
  auto& engine = options.engine;
  return {
      text({"model-path", "model"}, "FOLDER", engine.model_path,
           "The model's folder, or its name on Hugging Face's hub; by default the demo model"),
      text({"revision"}, "NAME", options.revision, "The branch, tag or commit on the hub"),
      text({"download-dir"}, "FOLDER", options.download_dir,
           "Where models from the hub are kept; by default Hugging Face's cache"),
      text({"tokenizer-path", "tokenizer"}, "FOLDER", engine.tokenizer_path,
           "The tokenizer's files, if they are not with the model"),
      text({"chat-template"}, "FILE", engine.chat_template,
           "A Jinja template for chats, in place of the model's"),
      text({"served-model-name"}, "NAME", options.served_model_name,
           "The name in /v1/models; by default the model path"),
      choice<load_format>({"load-format"}, engine.load_format,
                          {{"auto", load_format::safetensors},
                           {"safetensors", load_format::safetensors},
                           {"dummy", load_format::dummy}},
                          "With dummy, weights are random and only config.json is needed"),
      choice({"quantization"}, engine.quantization, quantization_names(),
             "With fp8, rounds an unquantised model while it loads; a quantised one needs no flag"),
      value_flag(
          {"context-length", "max-model-len"}, "N", engine.context_length,
          "Prompt plus output; with auto or by default the model's, or what the pool holds if less",
          parse_context_length),
      value_flag({"default-chat-template-kwargs"}, "JSON", options.default_chat_template_kwargs,
                 "Variables for the chat template, which a request's own override",
                 parse_template_kwargs),
      choice<bool>(
          {"reasoning-parser"}, engine.assume_reasoning,
          {{"auto", false},
           {"qwen3", true},
           {"qwen3-thinking", true},
           {"deepseek-r1", true},
           {"kimi-k2", true},
           {"nano-v3", true},
           {"nemotron-v3", true},
           {"nemotron-3", true},
           {"gpt-oss", false},  // Its channels are read in any case.
           {"openai-gptoss", false}},
          "With auto, <think> starts reasoning if the template writes it; with a name, always"),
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

      count({"cpu-threads"}, engine.cpu_threads, "Threads of the CPU back end; 0 for every core"),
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
    ids.push_back(parse_count(given.substr(start, end - start), range_of("gpu-ids")));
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
      count({"remote-workers"}, engine.remote_workers, "Ranks that join with 'troupe worker'"),
      text({"worker-host"}, "ADDRESS", engine.worker_host, "The address at which they join"),
      count({"worker-port"}, engine.worker_port, "The port at which they join"),
      count({"worker-join-timeout"}, engine.worker_join_timeout, "Seconds to wait for a rank"),
      count({"watchdog-timeout"}, engine.watchdog_timeout,
            "Seconds after which a step counts as hung"),
      count({"max-restarts"}, engine.max_restarts,
            "Restarts of the workers within the window; one more ends the server"),
      count({"restart-window"}, engine.restart_window, "That window, in seconds"),
  };
  add_tls_flags(flags, engine.tls);
  return flags;
}

std::vector<flag> scheduling_flags(engine_options& engine) {
  return {
      size({"cache-memory"}, engine.cache_memory,
           "The pool of KV and states, such as 24MiB; by default what the device can spare"),
      value_flag(
          {"mem-fraction-static", "gpu-memory-utilization"}, "SHARE", engine.mem_fraction_static,
          "The share of a GPU's memory for weights and pool",
          [](std::string_view given) { return parse_number(given, least_mem_fraction, 1.0); }),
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
                   return parse_count(given, range_of("chunked-prefill-size"));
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
      count({"port"}, options.port, "The port; 0 picks a free one", {{.least = 0, .most = 65535}}),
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
      count({"max-json-depth"}, requests.max_json_depth, "Nesting in a request", {{.most = 1000}}),
      count({"max-batch-size"}, requests.max_batch_size,
            "Prompts times n in a request, and open responses on a WebSocket"),
      count({"max-list-items"}, requests.max_list_items, "Messages, content parts or tools"),
      count({"max-samples"}, engine.max_samples, "A request's n"),
      count({"max-stop-strings"}, engine.max_stop_strings, "Stop strings in a request"),
      count({"max-stop-string-bytes"}, engine.max_stop_string_bytes, "Bytes in a stop string"),
      count({"max-reply-entries"}, requests.max_reply_entries,
            "Tokens and alternative log-probabilities in a reply"),
      count({"max-queued-requests"}, engine.max_queued_requests, "Requests that wait to run"),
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
      count({"server-port"}, options.server_port, "The server's --worker-port", {{.most = 65535}}),
      text({"model-path"}, "FOLDER", options.site.model_path, "This host's copy of the model"),
      count({"gpu-id"}, options.site.gpu, "The GPU to use", range_of("gpu-ids")),
      count({"cpu-threads"}, options.site.cpu_threads,
            "Threads of the CPU back end; 0 for every core"),
      duration({"join-timeout"}, options.join_timeout, "How long to try to reach the server"),
      count({"rank"}, options.rank, "Set by a server for the workers that it starts itself",
            {{.least = 0}}),
  };
  add_tls_flags(flags, options.tls);
  return flags;
}

std::vector<flag_group> flags_of(server_options& options) {
  return {{"Model", model_flags(options)},
          {"Device", device_flags(options)},
          {"Workers", worker_flags(options)},
          {"Cache and scheduling", scheduling_flags(options.engine)},
          {"Cache tiers", tier_flags(options)},
          {"Speculation", speculation_flags(options.engine)},
          {"KV events", kv_event_flags(options.kv_events)},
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
