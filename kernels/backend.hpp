// The one interface between a model and a device.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "troupe/kernels/dense.hpp"
#include "troupe/kernels/draft_head.hpp"
#include "troupe/kernels/drafts.hpp"
#include "troupe/kernels/gqa.hpp"
#include "troupe/kernels/kda.hpp"
#include "troupe/kernels/mla.hpp"
#include "troupe/kernels/moe.hpp"
#include "troupe/kernels/packing.hpp"
#include "troupe/kernels/sampling.hpp"
#include "troupe/kernels/ssm.hpp"
#include "troupe/kernels/window.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::kernels {

/// Owned memory, aligned to 256 bytes. It must not outlive its back end.
using memory = std::unique_ptr<std::byte, void (*)(std::byte*)>;

/// Bounds on one step, which size the back end's scratch memory.
struct step_limits {
  std::int32_t tokens = 0;
  std::int32_t sequences = 0;
  std::int32_t checkpoints = 0;
  std::int32_t chain_tokens = 0;
  std::int32_t journals = 0;  ///< As many as could be of use.

  std::int32_t state_chunks() const {
    return tokens / state_chunk_tokens + sequences + checkpoints;
  }
};

struct device_memory {
  std::int64_t total_bytes = 0;
  std::int64_t free_bytes = 0;
};

struct step_outcome {
  std::int64_t device_us = 0;
  std::optional<troupe::error> error;
};

/// Everything is queued on one stream and runs in order; a call may return before it has run. All
/// pointers are device memory, except the host side of a `mirrored` table. An operation without
/// rows does nothing. Errors are thrown as `failure`. One thread uses a back end.
class backend {
public:
  backend() = default;
  backend(const backend&) = delete;
  backend& operator=(const backend&) = delete;
  virtual ~backend() = default;

  virtual bool is_gpu() const = 0;
  virtual std::string device_name() const = 0;
  virtual device_memory measure_memory() = 0;

  virtual memory allocate(std::int64_t bytes) = 0;
  /// Host memory for transfers that do not block. Leave it alone until they have run.
  virtual memory allocate_staging(std::int64_t bytes) = 0;
  /// From other host memory than staging, the source is free again when this returns.
  virtual void upload(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void download(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void fill(void* to, std::uint8_t value, std::int64_t bytes) = 0;
  virtual void synchronize() = 0;

  /// A second queue on this device, with scratch memory of its own. Its operations may run at the
  /// same time as this one's. A step must `await` it before it ends.
  virtual backend& beside() { return *this; }
  /// Later operations wait for all that `other`, which is `beside()` or its owner, has queued.
  virtual void await(backend& /*other*/) {}

  /// Later operations may read all that earlier ones wrote at once, as folds do.
  virtual void settle() {}

  virtual void begin_step() = 0;
  /// Calls `done`, on any thread but in step order, when all since `begin_step` has run.
  virtual void end_step(std::function<void(const step_outcome&)> done) = 0;
  /// Runs `operations`, or replays a recording of an earlier call with the same `shape`. Calls
  /// with one shape must differ in nothing but the contents of device memory and the host side of
  /// their tables, whose sequences must keep their numbers of tokens.
  virtual void run_recorded(std::int64_t shape, const std::function<void()>& operations) = 0;

  // Before the first step, a model names the shapes that it will use. No operation allocates.
  /// For each weight that `linear` will get; `logits` needs none.
  virtual void reserve_linear(const weight_matrix& weight) = 0;
  virtual void reserve_kda(std::int32_t heads) = 0;
  virtual void reserve_ssm(const ssm_shape& shape) = 0;
  virtual void reserve_mla(std::int32_t heads) = 0;
  virtual void reserve_gqa(const gqa_shape& shape) = 0;
  virtual void reserve_moe(const moe_shape& shape) = 0;
  virtual void reserve_sampling(std::int32_t vocabulary) = 0;

  virtual void fill_random(const fill_random_op& op) = 0;
  virtual void pack(const pack_op& op) = 0;
  virtual void quantize(const quantize_op& op) = 0;
  virtual void widen(const widen_op& op) = 0;
  virtual void embed(const embed_op& op) = 0;
  virtual void add_norm(const add_norm_op& op) = 0;
  virtual void linear(const linear_op<bf16>& op) = 0;
  virtual void logits(const linear_op<float>& op) = 0;
  virtual void activate(const activate_op& op) = 0;
  virtual void select_rows(const select_rows_op& op) = 0;
  virtual void kda_decode(const kda_decode_op& op) = 0;
  virtual void kda_catch_up(const kda_catch_up_op& op) = 0;
  virtual void kda_chains(const kda_chain_op& op) = 0;
  virtual void kda_prefill(const kda_prefill_op& op) = 0;
  virtual void ssm_decode(const ssm_op<decode_tables>& op) = 0;
  virtual void ssm_chains(const ssm_op<chain_tables>& op) = 0;
  virtual void ssm_prefill(const ssm_op<prefill_tables>& op) = 0;
  virtual void ssm_measure(const ssm_gate_op& op) = 0;
  virtual void ssm_gate(const ssm_gate_op& op) = 0;
  virtual void mla_store(const mla_store_op& op) = 0;
  virtual void mla_absorbed(const mla_absorbed_op& op) = 0;
  virtual void gather_rows(const gather_rows_op& op) = 0;
  virtual void mla_expanded(const mla_expanded_op& op) = 0;
  virtual void gqa_store(const gqa_store_op& op) = 0;
  virtual void gqa_attend(const gqa_attend_op& op) = 0;
  virtual void window_decode(const window_op<decode_tables>& op) = 0;
  virtual void window_chains(const window_op<chain_tables>& op) = 0;
  virtual void window_prefill(const window_op<prefill_tables>& op) = 0;
  virtual void moe(const moe_op& op) = 0;
  virtual void sample(const sample_op& op) = 0;
  virtual void score(const score_op& op) = 0;
  virtual void rewind(const rewind_op& op) = 0;
  virtual void accept(const accept_op& op) = 0;
  virtual void join_inputs(const join_inputs_op& op) = 0;
  virtual void keep_outputs(const keep_outputs_op& op) = 0;

  // These are made of `linear` and `activate`, unless a back end has a quicker way.
  virtual void stacked_linear(const stacked_linear_op& op);
  virtual void mlp(const mlp_op& op);
};

/// `threads` of 0 takes every core that the process may use.
std::unique_ptr<backend> make_cpu_backend(const step_limits& limits, std::int32_t threads);

struct cuda_options {
  std::int32_t device = 0;
  bool graphs = true;
  bool portable_kernels = false;  ///< Leaves Hopper's own instructions unused.
};

/// Why `make_cuda_backend` would fail (no CUDA in this build, no driver, no GPU), if it would.
std::optional<std::string> cuda_unavailable_reason();
std::unique_ptr<backend> make_cuda_backend(const step_limits& limits, const cuda_options& options);

}  // namespace troupe::kernels
