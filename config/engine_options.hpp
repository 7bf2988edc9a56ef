// How an engine is set up. The server's flags have the same names.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/cache_events.hpp"
#include "troupe/protocol/option_values.hpp"

namespace troupe {

/// PEM files for mutual TLS. Whoever has a certificate that `authority` signed is trusted.
struct tls_files {
  std::string certificate;
  std::string key;
  std::string authority;
};

/// Steps on a CPU are no faster for being longer, and must end before the watchdog's time.
inline constexpr std::int32_t cpu_step_tokens = 512;
inline constexpr std::int32_t gpu_step_tokens = 8192;

struct engine_options {
  std::string model_path;      ///< A checkpoint folder.
  std::string tokenizer_path;  ///< Empty for the model's folder.
  std::string chat_template;   ///< A Jinja file. Empty for the checkpoint's own.
  troupe::load_format load_format = load_format::safetensors;
  bool show_progress = false;  ///< Draws a bar on standard error while weights load.

  device_kind device = device_kind::automatic;
  std::int32_t cpu_threads = 0;  ///< 0 for every core that the process may use.
  bool disable_cuda_graph = false;
  bool portable_kernels = false;  ///< Runs the sm_80 kernels on Hopper too.
  troupe::mla_path mla_path = mla_path::automatic;
  /// The most cached rows of one sequence that MLA expands at a time. A longer prefix takes the
  /// chunked-prefix path, also where one-shot is asked for.
  std::int32_t mla_prefix_chunk_size = 16384;

  /// The pool's bytes on each device. Unset, the worker suggests a size.
  std::optional<std::int64_t> cache_memory;
  /// The share of a GPU's memory for weights and pool together; `cache_memory` overrides it.
  std::optional<double> mem_fraction_static;
  bool disable_radix_cache = false;
  /// Unset means the model's, or what the pool holds if that is less.
  std::optional<std::int32_t> context_length;

  /// The most tokens in one step, decodes included. Unset, the device decides.
  std::optional<std::int32_t> chunked_prefill_size;
  std::int32_t max_running_requests = 256;
  std::int32_t max_queued_requests = 4096;

  std::int32_t max_samples = 128;  ///< Of one request.
  std::int32_t max_stop_strings = 64;
  std::int32_t max_stop_string_bytes = 1024;
  /// Tokens held for a client whose window is closed. One more cancels its request.
  std::int32_t max_unread_tokens = 65536;

  /// Gives the scheduler and the cache manager threads of their own, so that a busy actor system
  /// cannot delay a step. Workers always have one.
  bool detach_step_actors = true;

  // Workers in other processes, which need `enable_worker_processes`.
  std::int32_t tp_size = 1;               ///< The ranks that the model is sharded over.
  std::vector<std::int32_t> gpu_ids;      ///< One for each rank on this host. Empty means 0, 1, ...
  bool separate_worker = false;           ///< Gives a lone rank a process of its own too.
  std::int32_t remote_workers = 0;        ///< How many of the ranks join from other hosts.
  std::string worker_host = "127.0.0.1";  ///< The address at which workers join.
  std::uint16_t worker_port = 0;          ///< 0 picks a free one.
  tls_files tls;                          ///< Needed for remote workers only.
  std::string worker_program = "troupe";  ///< Run as `troupe worker`; looked up in PATH.

  // Supervision. Times are in seconds.
  std::int32_t worker_join_timeout = 600;
  std::int32_t watchdog_timeout = 300;  ///< A step that takes longer counts as a dead worker.
  std::int32_t max_restarts = 10;       ///< One more within `restart_window` stops the engine.
  std::int32_t restart_window = 600;

  /// What the matrices of an unquantised model are rounded to while they load.
  troupe::quantization quantization = quantization::none;

  /// Takes `<think>` in a reply for the start of reasoning, even if the template never writes it.
  bool assume_reasoning = false;

  /// The host tier's bytes for each rank, or 0 for none. Unset, and without `hicache_ratio`, it is
  /// on for a GPU or a `cache_dir`, within a quarter of the free memory.
  std::optional<std::int64_t> host_cache_memory;
  std::optional<double> hicache_ratio;  ///< The same size, as a multiple of the pool's.
  std::string cache_dir;                ///< The disk tier's folder, on each rank's host.
  /// Of the whole folder. Unset means a quarter of the space that its file system has for it.
  std::optional<std::int64_t> cache_dir_size;
  /// Is told, in order, what the cache can hit. It runs on a step's path, so it must not block.
  std::function<void(std::vector<cache_event>)> on_cache_events;

  bool disable_speculation = false;
  draft_source speculative_algorithm = draft_source::automatic;
  /// The drafts of each sequence that has any. Unset, each step takes those that pay.
  std::optional<std::int32_t> speculative_num_steps;

  bool has_worker_processes() const { return tp_size > 1 || separate_worker || remote_workers > 0; }
  std::int32_t local_workers() const { return tp_size - remote_workers; }
  bool drafts_from_text() const {
    return !disable_speculation && speculative_algorithm != draft_source::head;
  }
  std::int32_t step_tokens() const { return chunked_prefill_size.value_or(gpu_step_tokens); }
};

/// Throws `failure` with the name of the first option that is out of range.
void validate(const engine_options& options);

}  // namespace troupe
