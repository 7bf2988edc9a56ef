// The CPU back end. An operation has run when its call returns; each group has a file beside this.
#pragma once

#include "troupe/kernels/backend.hpp"
#include "troupe/kernels/cpu/thread_pool.hpp"

namespace troupe::kernels::cpu {

class cpu_backend final : public backend {
public:
  explicit cpu_backend(std::int32_t threads) : threads_(threads) {}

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

  void begin_step() override;
  void end_step(std::function<void(const step_outcome&)> done) override;
  void run_recorded(std::int64_t shape, const std::function<void()>& operations) override;

  // Operations keep their scratch in thread-local vectors, which grow as needed.
  void reserve_linear(const weight_matrix& /*weight*/) override {}
  void reserve_kda(std::int32_t /*heads*/) override {}
  void reserve_ssm(const ssm_shape& /*shape*/) override {}
  void reserve_mla(std::int32_t /*heads*/) override {}
  void reserve_gqa(const gqa_shape& /*shape*/) override {}
  void reserve_moe(const moe_shape& /*shape*/) override {}
  void reserve_sampling(std::int32_t /*vocabulary*/) override {}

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

private:
  thread_pool threads_;
  std::int64_t step_start_us_ = 0;
};

}  // namespace troupe::kernels::cpu
