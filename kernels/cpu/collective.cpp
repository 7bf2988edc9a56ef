#include "troupe/kernels/collective.hpp"

#include <algorithm>
#include <cstring>

namespace troupe::kernels {
namespace {

/// Every rank gathers all parts and adds them in rank order.
class gathering_collective final : public collective {
public:
  gathering_collective(model_shard shard, all_gather exchange)
      : shard_(shard), exchange_(std::move(exchange)) {}

  void gather_columns(matrix<float> whole, matrix<float> parts) override {
    const auto bytes = whole.rows * parts.stride * sizeof(float);
    const auto* own = reinterpret_cast<const char*>(parts.row(shard_.rank * whole.rows));
    const auto gathered = exchange_({own, shard_.rank == 0 ? 0 : bytes});
    for (std::int32_t rank = 0; shard_.rank == 0 && rank < shard_.ranks; ++rank) {
      TROUPE_ENSURE(rank == 0 || gathered[rank].size() == bytes);
      const char* const part = rank == 0 ? own : gathered[rank].data();
      const auto first = rank * parts.columns;
      for (std::int32_t row = 0; row < whole.rows; ++row) {
        std::memcpy(whole.row(row) + first, part + row * parts.stride * sizeof(float),
                    std::min(parts.columns, whole.columns - first) * sizeof(float));
      }
    }
  }

private:
  void sum(bf16* values, std::int64_t count) override {
    add_parts(values, count, to_float, to_bf16);
  }
  void sum(float* values, std::int64_t count) override {
    add_parts(values, count, std::identity{}, std::identity{});
  }
  void sum(std::int32_t* values, std::int64_t count) override {
    add_parts(values, count, std::identity{}, std::identity{});
  }

  template <class T, class Widen, class Narrow>
  void add_parts(T* values, std::int64_t count, Widen widen, Narrow narrow) {
    if (shard_.ranks == 1) {
      return;
    }
    std::vector<std::decay_t<decltype(widen(*values))>> totals(count);
    for (const auto& part : exchange_({reinterpret_cast<const char*>(values), count * sizeof(T)})) {
      TROUPE_ENSURE(part.size() == count * sizeof(T));
      std::memcpy(values, part.data(), part.size());
      for (std::int64_t at = 0; at < count; ++at) {
        totals[at] += widen(values[at]);
      }
    }
    std::transform(totals.begin(), totals.end(), values, narrow);
  }

  model_shard shard_;
  all_gather exchange_;
};

}  // namespace

std::unique_ptr<collective> make_collective(backend& device, model_shard shard,
                                            const all_gather& exchange) {
  if (shard.ranks > 1) {
    const auto kinds = exchange(device.is_gpu() ? "GPU" : "CPU");
    if (std::count(kinds.begin(), kinds.end(), kinds.front()) != shard.ranks) {
      throw failure(errc::invalid_options, "some workers have a GPU and some have none");
    }
    if (device.is_gpu()) {
      return make_nccl_collective(device, shard, exchange);
    }
  }
  return std::make_unique<gathering_collective>(shard, exchange);
}

}  // namespace troupe::kernels
