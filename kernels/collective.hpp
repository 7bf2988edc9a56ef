// Sums and gathers over the ranks of a sharded model: NCCL between GPUs, and a plain exchange
// between CPUs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "troupe/kernels/backend.hpp"
#include "troupe/protocol/inner/worker_settings.hpp"

namespace troupe::kernels {

/// Gives this rank's bytes to all, and returns every rank's, in rank order. It blocks until then.
using all_gather = std::function<std::vector<std::string>(std::string)>;

/// Every rank makes the same calls in the same order, on its back end's stream, and all get the
/// same bits. The calls may be recorded in a graph.
class collective {
public:
  collective() = default;
  collective(const collective&) = delete;
  collective& operator=(const collective&) = delete;
  virtual ~collective() = default;

  /// In place, with the padding between rows.
  template <class T>
  void all_reduce(matrix<T> values) {
    sum(values.data, values.rows * values.stride);
  }

  /// `parts` has one run of `whole.rows` rows for each rank, and this rank has written its own.
  /// The first rank's `whole` gets the runs side by side, as far as it is wide.
  virtual void gather_columns(matrix<float> whole, matrix<float> parts) = 0;

private:
  virtual void sum(bf16* values, std::int64_t count) = 0;
  virtual void sum(float* values, std::int64_t count) = 0;
  virtual void sum(std::int32_t* values, std::int64_t count) = 0;
};

/// Returns when all ranks have called it, with all the device memory taken that it will need. With
/// one rank nothing is exchanged, then or later. Destroying it ends the calls that still wait for
/// other ranks, and the device's graphs with them.
std::unique_ptr<collective> make_collective(backend& device, model_shard shard,
                                            const all_gather& exchange);

/// `device` is a CUDA back end. NCCL is loaded here, so a program starts without it.
std::unique_ptr<collective> make_nccl_collective(backend& device, model_shard shard,
                                                 const all_gather& exchange);

}  // namespace troupe::kernels
