// What a worker needs of a model family.
#pragma once

#include <memory>

#include "troupe/actors/worker/pool_memory.hpp"
#include "troupe/actors/worker/step_tables.hpp"
#include "troupe/actors/worker/weights/weight_loader.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/kernels/collective.hpp"

namespace troupe::worker {

struct model_setup {
  kernels::backend& device;
  kernels::collective& ranks;
  model_shard shard;
  weight_source weights;
  kernels::step_limits limits;
  attention_policy policy;
};

struct forward_step {
  const step_tables& tables;
  const pool_memory& pool;
  const token_id* seat_tokens;
  std::int32_t* distinct_experts;  ///< [expert_layers()], written by the pass.
};

class model {
public:
  model() = default;
  model(const model&) = delete;
  model& operator=(const model&) = delete;
  virtual ~model() = default;

  /// Queues the pass over the step's rows, which advances their pages and states.
  virtual void forward(const forward_step& step) = 0;

  /// Where a pass leaves its rows after the final norm: [rows, hidden].
  virtual kernels::matrix<const kernels::bf16> hidden(std::int32_t rows) const = 0;
  /// [this rank's `vocabulary_share`, hidden]
  virtual kernels::matrix<const kernels::bf16> head() const = 0;

  virtual std::int32_t expert_layers() const = 0;
  virtual std::int64_t weight_bytes() const = 0;
};

/// Loads the weights, and takes all the memory that passes within the limits need.
std::unique_ptr<model> make_model(const model_config& config, const model_setup& setup);

}  // namespace troupe::worker
