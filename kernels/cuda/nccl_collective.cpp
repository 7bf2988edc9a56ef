#include "troupe/kernels/collective.hpp"

#if __has_include(<nccl.h>)

#include <algorithm>
#include <cstring>

#include <dlfcn.h>
#include <nccl.h>

#include "troupe/kernels/cuda/cuda_backend.hpp"

namespace troupe::kernels {
namespace {

/// The library stays loaded for the life of the process.
template <class Function>
Function* find_in_nccl(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) {
    throw failure(errc::invalid_options, "several GPUs need NCCL, but libnccl.so.2 did not load");
  }
  return reinterpret_cast<Function*>(symbol);
}

#define TROUPE_NCCL(name) find_in_nccl<decltype(name)>(#name)

void check(ncclResult_t status, const char* action) {
  if (status != ncclSuccess) {
    throw failure(errc::worker_failed, std::string("NCCL failed to ") + action + ": " +
                                           TROUPE_NCCL(ncclGetErrorString)(status));
  }
}

class nccl_collective final : public collective {
public:
  nccl_collective(cuda::cuda_backend& device, model_shard shard, const all_gather& exchange)
      : device_(device), shard_(shard) {
    ncclUniqueId id{};
    if (shard.rank == 0) {
      check(TROUPE_NCCL(ncclGetUniqueId)(&id), "make an id");
    }
    const auto ids = exchange({id.internal, sizeof id.internal});
    TROUPE_ENSURE(ids.front().size() == sizeof id.internal);
    std::memcpy(id.internal, ids.front().data(), sizeof id.internal);
    check(TROUPE_NCCL(ncclCommInitRank)(&communicator_, shard.ranks, id, shard.rank), "connect");
  }

  /// Aborts, since an orderly end would wait for ranks that may be dead. NCCL's abort in turn waits
  /// until every graph that recorded one of its calls is gone.
  ~nccl_collective() override {
    device_.drop_graphs();
    abort_(communicator_);
  }

  /// NCCL picks an algorithm by the size of a call, and allocates its buffers at its first use.
  void try_all_sizes() {
    constexpr std::int32_t most = 1 << 24;
    const auto buffer = device_.allocate(most * sizeof(float));
    device_.fill(buffer.get(), 0, most * sizeof(float));
    for (std::int32_t count = most; count >= shard_.ranks; count /= 4) {
      reduce(buffer.get(), 2 * count, ncclBfloat16);
      gather(reinterpret_cast<float*>(buffer.get()), count / shard_.ranks);
    }
    device_.synchronize();
  }

  void gather_columns(matrix<float> whole, matrix<float> parts) override {
    gather(parts.data, whole.rows * parts.stride);
    for (std::int32_t rank = 0; shard_.rank == 0 && rank < shard_.ranks; ++rank) {
      const auto first = rank * parts.columns;
      const auto columns = std::min(parts.columns, whole.columns - first);
      cuda::check(
          cudaMemcpy2DAsync(whole.data + first, whole.stride * sizeof(float),
                            parts.row(rank * whole.rows), parts.stride * sizeof(float),
                            columns * sizeof(float), whole.rows, cudaMemcpyDeviceToDevice, stream_),
          "copy memory");
    }
  }

private:
  void sum(bf16* values, std::int64_t count) override { reduce(values, count, ncclBfloat16); }
  void sum(float* values, std::int64_t count) override { reduce(values, count, ncclFloat32); }
  void sum(std::int32_t* values, std::int64_t count) override { reduce(values, count, ncclInt32); }

  void reduce(void* values, std::int64_t count, ncclDataType_t type) {
    check(all_reduce_(values, values, count, type, ncclSum, communicator_, stream_), "reduce");
  }

  /// In place: `all` has `count` values of each rank.
  void gather(float* all, std::int64_t count) {
    check(all_gather_(all + shard_.rank * count, all, count, ncclFloat32, communicator_, stream_),
          "gather");
  }

  decltype(ncclAllGather)* all_gather_ = TROUPE_NCCL(ncclAllGather);
  decltype(ncclAllReduce)* all_reduce_ = TROUPE_NCCL(ncclAllReduce);
  decltype(ncclCommAbort)* abort_ = TROUPE_NCCL(ncclCommAbort);
  cuda::cuda_backend& device_;
  model_shard shard_;
  cudaStream_t stream_ = device_.on().stream();
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<collective> make_nccl_collective(backend& device, model_shard shard,
                                                 const all_gather& exchange) {
  auto ranks =
      std::make_unique<nccl_collective>(dynamic_cast<cuda::cuda_backend&>(device), shard, exchange);
  ranks->try_all_sizes();
  return ranks;
}

}  // namespace troupe::kernels

#else

namespace troupe::kernels {

std::unique_ptr<collective> make_nccl_collective(backend& /*device*/, model_shard /*shard*/,
                                                 const all_gather& /*exchange*/) {
  throw failure(errc::invalid_options,
                "several GPUs need NCCL; install its development package and build again");
}

}  // namespace troupe::kernels

#endif
