#include <algorithm>

#include <fmt/core.h>

#include "troupe/protocol/error.hpp"
#include "troupe/server/options/flags.hpp"

namespace troupe::server {
namespace {

/// Flags that are treated alike, for one reason.
struct family {
  std::string_view reason;
  std::vector<std::string_view> switches;
  std::vector<std::string_view> with_value;
  std::vector<std::string_view> harmless_values;  ///< Of a family that is refused.
};

std::vector<family> ignored_families() {
  return {
      {"KV and states always share one pool",
       {"enable-unified-memory"},
       {"mamba-full-memory-ratio", "max-mamba-cache-size"}},
      {"the cache places checkpoints itself",
       {},
       {"mamba-scheduler-strategy", "mamba-radix-cache-strategy", "mamba-track-interval",
        "mamba-cache-mode"}},
      {"the cache decides when and how entries pass between its tiers",
       {},
       {"hicache-write-policy", "hicache-io-backend", "hicache-mem-layout",
        "hicache-storage-prefetch-policy"}},
      {"Troupe runs no code from a model's folder",
       {"trust-remote-code"},
       {"tool-parser-plugin", "reasoning-parser-plugin"}},
      {"Troupe has its own kernels",
       {"enable-torch-compile", "disable-custom-all-reduce", "disable-cuda-graph-padding",
        "disable-piecewise-cuda-graph", "disable-shared-experts-fusion", "enable-p2p-check"},
       {"attention-backend", "prefill-attention-backend", "decode-attention-backend",
        "linear-attn-backend", "mamba-backend", "sampling-backend", "moe-runner-backend",
        "cuda-graph-bs", "cuda-graph-max-bs", "torch-compile-max-bs"}},
      {"drafts are one chain, which Troupe finds and verifies in its own way",
       {"enable-linear-replayssm-spec", "use-replayssm"},
       {"speculative-eagle-topk", "speculative-attention-mode", "speculative-ngram-max-bfs-breadth",
        "speculative-ngram-min-match-window-size", "speculative-ngram-max-match-window-size"}},
      {"--mla-path chooses how MLA computes a prompt", {"disable-chunked-prefix-cache"}},
      {"pages hold 64 tokens, and a hit can end inside one", {}, {"page-size", "block-size"}},
      {"Troupe has one scheduling policy and one eviction policy",
       {"disable-overlap-schedule"},
       {"schedule-policy", "radix-eviction-policy", "schedule-conservativeness"}},
      {"--chunked-prefill-size bounds a step", {}, {"max-prefill-tokens"}},
      {"that is always on",
       {"enable-metrics", "enable-cache-report", "enable-prompt-tokens-details",
        "enable-mixed-chunk", "enable-prefix-caching", "enable-chunked-prefill",
        "enable-auto-tool-choice", "async-scheduling"}},
      {"every route takes token ids, with or without a tokenizer", {"skip-tokenizer-init"}},
      {"every step is streamed", {}, {"stream-interval"}},
      {"grammars always run on xgrammar",
       {},
       {"grammar-backend", "guided-decoding-backend", "structured-outputs-config"}},
      {"Troupe loads no vision tower",
       {"language-model-only"},
       {"limit-mm-per-prompt", "mm-encoder-tp-mode", "mm-processor-cache-type",
        "mm-processor-cache-gb", "mm-attention-backend", "media-io-kwargs"}},
      {"a request's own seed makes it repeatable", {}, {"random-seed", "seed"}},
      {"Troupe has no such setting",
       {"skip-server-warmup", "sleep-on-idle", "disable-log-requests", "disable-log-stats"},
       {"decode-log-interval", "log-level-http", "log-requests-level", "dist-timeout",
        "tokenizer-mode", "tokenizer-worker-num", "model-loader-extra-config", "nccl-port",
        "swap-space"}},
  };
}

std::vector<family> refused_families() {
  return {
      {"activations and KV are bfloat16",
       {},
       {"dtype", "kv-cache-dtype"},
       {"auto", "bfloat16", "bf16", "none"}},
      {"recurrent states are float32",
       {},
       {"mamba-ssm-dtype", "mamba-ssm-cache-dtype"},
       {"auto", "float32"}},
      {"tool calls are read in the model's own format",
       {},
       {"tool-call-parser"},
       {"auto", "kimi_k2", "qwen3_coder", "qwen3_xml", "hermes", "qwen", "qwen25", "llama3",
        "llama3_json", "openai", "gpt-oss", "nemotron_json"}},
      {"the pool is sized in bytes, by --cache-memory", {}, {"max-total-tokens"}},
      {"the tier below the host's is the folder that --cache-dir names",
       {"enable-lmcache"},
       {"hicache-storage-backend", "hicache-storage-backend-extra-config", "kv-transfer-config"}},
      {"the host tier is Troupe's own", {}, {"kv-offloading-backend"}, {"native"}},
      {"all weights stay on the device", {}, {"cpu-offload-gb"}, {"0"}},
      {"Troupe never shortens a prompt", {"allow-auto-truncate"}},
      {"results can differ by rounding between batch shapes", {"enable-deterministic-inference"}},
      {"Troupe has no data, expert or pipeline parallelism; run several servers behind a router",
       {"enable-dp-attention", "enable-expert-parallel"},
       {"dp-size", "dp", "data-parallel-size", "ep-size", "ep", "expert-parallel-size", "pp-size",
        "pipeline-parallel-size"},
       {"1"}},
      {"other hosts join with --remote-workers", {}, {"nnodes", "dist-init-addr"}, {"1"}},
      {"other hosts run 'troupe worker'", {}, {"node-rank"}, {"0"}},
      {"defaults come from the model's generation_config.json",
       {},
       {"preferred-sampling-params"},
       {"{}"}},
      {"choose GPUs with --gpu-ids", {}, {"base-gpu-id"}, {"0"}},
      {"prefill and decode run in one server", {}, {"disaggregation-mode"}, {"null"}},
      {"Troupe runs no second model; it drafts with the model's own MTP head and from text",
       {},
       {"speculative-draft-model-path"}},
      {"Troupe has no LoRA adapters", {"enable-lora"}, {"lora-paths", "lora-modules"}},
      {"Troupe only generates text", {"is-embedding", "enable-multimodal"}},
      {"requests have no priorities", {"enable-priority-scheduling"}},
      {"edit a copy of the model's config.json", {}, {"json-model-override-args"}, {"{}"}},
      {"Troupe has no TLS; put a proxy in front", {}, {"ssl-keyfile", "ssl-certfile"}},
  };
}

void add_flags(const family& kind, bool refused, std::vector<std::string>& notes,
               std::vector<flag>& flags) {
  const auto add = [&](std::string_view name, bool is_switch) {
    const auto set = [kind, refused, name, is_switch, &notes](std::string_view given) {
      if (is_switch && !parse_switch(given)) {
        return;
      }
      if (refused &&
          std::count(kind.harmless_values.begin(), kind.harmless_values.end(), given) == 0) {
        throw failure(errc::invalid_options,
                      fmt::format("{}{}is not supported: {}", is_switch ? "" : given,
                                  is_switch ? "" : " ", kind.reason));
      }
      notes.push_back(fmt::format("--{} has no effect: {}", name, kind.reason));
    };
    flags.push_back({.names = {name},
                     .value_name = is_switch ? "" : "VALUE",
                     .help = kind.reason,
                     .set = set,
                     .lists = refused ? list_use::joined : list_use::skipped});
  };
  for (const auto name : kind.switches) {
    add(name, true);
  }
  for (const auto name : kind.with_value) {
    add(name, false);
  }
}

}  // namespace

std::vector<flag> foreign_flags(std::vector<std::string>& notes) {
  std::vector<flag> flags;
  for (const auto& kind : ignored_families()) {
    add_flags(kind, false, notes, flags);
  }
  for (const auto& kind : refused_families()) {
    add_flags(kind, true, notes, flags);
  }
  return flags;
}

}  // namespace troupe::server
