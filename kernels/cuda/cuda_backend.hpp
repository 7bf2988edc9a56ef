// The CUDA back end. Each group of operations has its files beside this one.
#pragma once

#include "troupe/kernels/backend.hpp"
#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

class blas;
class graph_cache;
class step_watcher;

class cuda_backend final : public backend {
public:
  cuda_backend(const step_limits& limits, const cuda_options& options);
  ~cuda_backend() override;

  const context& on() const { return context_; }
  /// Destroys the recorded graphs. Later steps run without any.
  void drop_graphs();

  bool is_gpu() const override;
  std::string device_name() const override;
  device_memory measure_memory() override;

  memory allocate(std::int64_t bytes) override;
  memory allocate_staging(std::int64_t bytes) override;
  void upload(void* to, const void* from, std::int64_t bytes) override;
  void download(void* to, const void* from, std::int64_t bytes) override;
  void copy(void* to, const void* from, std::int64_t bytes) override;
  void fill(void* to, std::uint8_t value, std::int64_t bytes) override;
  void synchronize() override;

  backend& beside() override;
  void await(backend& other) override;

  void settle() override;

  void begin_step() override;
  void end_step(std::function<void(const step_outcome&)> done) override;
  void run_recorded(std::int64_t shape, const std::function<void()>& operations) override;

  void reserve_linear(const weight_matrix& weight) override;
  void reserve_kda(std::int32_t heads) override;
  void reserve_ssm(const ssm_shape& shape) override;
  void reserve_mla(std::int32_t heads) override;
  void reserve_gqa(const gqa_shape& shape) override;
  void reserve_moe(const moe_shape& shape) override;
  void reserve_sampling(std::int32_t vocabulary) override;

  void fill_random(const fill_random_op& op) override;
  void pack(const pack_op& op) override;
  void quantize(const quantize_op& op) override;
  void widen(const widen_op& op) override;
  void embed(const embed_op& op) override;
  void add_norm(const add_norm_op& op) override;
  void linear(const linear_op<bf16>& op) override;
  void logits(const linear_op<float>& op) override;
  void activate(const activate_op& op) override;
  void select_rows(const select_rows_op& op) override;
  void kda_decode(const kda_decode_op& op) override;
  void kda_catch_up(const kda_catch_up_op& op) override;
  void kda_chains(const kda_chain_op& op) override;
  void kda_prefill(const kda_prefill_op& op) override;
  void ssm_decode(const ssm_op<decode_tables>& op) override;
  void ssm_chains(const ssm_op<chain_tables>& op) override;
  void ssm_prefill(const ssm_op<prefill_tables>& op) override;
  void ssm_measure(const ssm_gate_op& op) override;
  void ssm_gate(const ssm_gate_op& op) override;
  void mla_store(const mla_store_op& op) override;
  void mla_absorbed(const mla_absorbed_op& op) override;
  void gather_rows(const gather_rows_op& op) override;
  void mla_expanded(const mla_expanded_op& op) override;
  void gqa_store(const gqa_store_op& op) override;
  void gqa_attend(const gqa_attend_op& op) override;
  void window_decode(const window_op<decode_tables>& op) override;
  void window_chains(const window_op<chain_tables>& op) override;
  void window_prefill(const window_op<prefill_tables>& op) override;
  void moe(const moe_op& op) override;
  void sample(const sample_op& op) override;
  void score(const score_op& op) override;
  void rewind(const rewind_op& op) override;
  void accept(const accept_op& op) override;
  void join_inputs(const join_inputs_op& op) override;
  void keep_outputs(const keep_outputs_op& op) override;
  void stacked_linear(const stacked_linear_op& op) override;
  void mlp(const mlp_op& op) override;

private:
  cuda_options options_;
  context context_;
  std::unique_ptr<blas> blas_;
  std::unique_ptr<graph_cache> graphs_;
  std::unique_ptr<step_watcher> watcher_;
  std::unique_ptr<cuda_backend> beside_;  ///< Made when it is first asked for.
};

}  // namespace troupe::kernels::cuda
