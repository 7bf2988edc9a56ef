// What an engine tells each of its workers. `engine_options` describes the fields.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "troupe/protocol/option_values.hpp"

namespace troupe {

/// One of the `ranks` equal parts that tensor parallelism cuts a model into.
struct model_shard {
  std::int32_t rank = 0;
  std::int32_t ranks = 1;
};

struct worker_settings {
  model_shard shard;
  std::int32_t ranks_on_device = 1;  ///< The ranks on this worker's device, itself included.
  troupe::load_format load_format = load_format::safetensors;
  troupe::quantization quantization = quantization::none;
  bool show_progress = false;
  device_kind device = device_kind::automatic;
  bool disable_cuda_graph = false;
  bool portable_kernels = false;
  troupe::mla_path mla_path = mla_path::automatic;
  std::int32_t mla_prefix_chunk_size = 0;
  std::optional<double> mem_fraction_static;
  std::int32_t max_context = 0;
  std::int32_t chunked_prefill_size = 0;
  std::int32_t max_running_requests = 0;
  std::int32_t ranks_on_host = 1;
  std::string cache_dir;
  std::optional<std::int64_t> cache_dir_size;
  bool speculates = false;
  draft_source drafts = draft_source::automatic;
};

struct worker_configured {};

}  // namespace troupe
