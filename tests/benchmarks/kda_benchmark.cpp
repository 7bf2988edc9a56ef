// KDA at the 48B model's shapes. Each time covers the whole operation: the convolution, both
// low-rank gates, the recurrence and the gated norm. `--portable` leaves out the Hopper kernels.
#include <algorithm>
#include <deque>

#include <fmt/core.h>

#include "troupe/tests/kernels/harness/kda_layer.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr std::int32_t heads = 32;
constexpr std::int32_t width = heads * kda_head_size;
constexpr step_limits limits{.tokens = 8192, .sequences = 256};
/// Calls rotate through the layers and slots, so that none finds its data in the L2 cache.
constexpr std::int32_t layer_count = 32;
constexpr std::int32_t slot_count = 512;

class kda_benchmark {
public:
  explicit kda_benchmark(backend& device)
      : device_(device),
        layers_(make_layers(device)),
        pool_(device, slot_count * layers_[0].slots(nullptr).state_bytes / 2),
        in_(device, std::int64_t{limits.tokens} * layers_[0].input_columns()),
        out_(device, std::int64_t{limits.tokens} * width) {
    device.reserve_kda(heads);
    // Pairs of random bf16 are random floats too.
    device.fill_random({pool_.as_matrix(kda_head_size), 1, 0, kda_head_size, 0.1F});
    device.fill_random({in_.as_matrix(kda_head_size), 2, 0, kda_head_size, 1});
  }

  void decode(std::int32_t sequences) {
    std::vector<physical_state> states;
    states.reserve(slot_count);
    for (std::int32_t slot = 0; slot < slot_count; ++slot) {
      states.push_back(state_at(slot));
    }
    const device_array table(device_, states);
    std::vector<journal_use> uses(sequences);
    for (std::int32_t row = 0; sequences > journal_updates && row < sequences; ++row) {
      const auto noted = row % (journal_updates + 1);
      uses[row] = {row, noted, noted == journal_updates};
    }
    const device_array use_table(device_, uses);
    const std::int64_t layer_updates = std::int64_t{sequences} * heads * journal_updates;
    const device_array updates(device_, std::vector<kda_update>(4 * layer_updates));
    const double us = median_us(device_, layer_count, [&](std::int32_t call) {
      const auto& layer = layers_[call];
      device_.kda_decode({out(sequences),
                          layer.inputs(in_.data(), sequences),
                          layer.on_device(),
                          layer.slots(pool_.data()),
                          table.data() + std::int64_t{call % (slot_count / sequences)} * sequences,
                          {updates.data() + call % 4 * layer_updates, heads},
                          use_table.data()});
    });
    const auto writes = std::ranges::count(uses, true, &journal_use::writes);
    report("kda_decode", fmt::format("{}", sequences), us, sequences + writes, sequences);
  }

  void prefill(std::int32_t sequences, std::int32_t tokens) {
    constexpr std::int32_t calls = 4;
    std::deque<device_table<state_sequence>> sequence_tables;
    std::deque<device_table<state_chunk>> chunk_tables;
    for (std::int32_t call = 0; call < calls; ++call) {
      kda_tables tables;
      for (std::int32_t sequence = 0; sequence < sequences; ++sequence) {
        tables.begin_sequence(state_at(call * sequences + sequence));
        tables.append(tokens);
      }
      sequence_tables.emplace_back(device_, tables.sequences);
      chunk_tables.emplace_back(device_, tables.chunks);
    }
    const auto rows = sequences * tokens;
    const double us = median_us(device_, calls, [&](std::int32_t call) {
      const auto& layer = layers_[call];
      device_.kda_prefill({out(rows), layer.inputs(in_.data(), rows), layer.on_device(),
                           layer.slots(pool_.data()), sequence_tables[call].view(),
                           chunk_tables[call].view()});
    });
    report("kda_prefill", fmt::format("{} x {}", sequences, tokens), us,
           std::int64_t{2} * sequences, rows);
  }

private:
  static std::deque<kda_layer> make_layers(backend& device) {
    std::deque<kda_layer> layers;
    for (std::uint64_t layer = 0; layer < layer_count; ++layer) {
      layers.emplace_back(device, heads, kda_gates::released, 10 * layer);
    }
    return layers;
  }

  matrix<bf16> out(std::int32_t rows) const { return out_.as_matrix(width).row_range(0, rows); }

  /// A token costs two low-rank products and three with the state.
  void report(const char* kernel, const std::string& shape, double us, std::int64_t states_moved,
              std::int64_t tokens) const {
    const auto& layer = layers_[0];
    const auto bytes = states_moved * layer.slots(nullptr).state_bytes +
                       2 * (tokens * (layer.input_columns() + width) + 2 * layer.matrix_floats());
    fmt::print(R"({{"kernel": "{}", "shape": "{}", "us": {:.2f}, "bytes": {}, "flops": {}}})"
               "\n",
               kernel, shape, us, bytes, 10 * tokens * layer.matrix_floats());
  }

  backend& device_;
  std::deque<kda_layer> layers_;
  device_array<bf16> pool_;
  device_array<bf16> in_;
  device_array<bf16> out_;
};

void run_all(kernels::backend& device, const benchmark_arguments& /*arguments*/) {
  kda_benchmark benchmark(device);
  benchmark.prefill(1, 8192);
  benchmark.prefill(8, 1024);
  benchmark.prefill(32, 17);
  benchmark.prefill(1, 17);
  for (const std::int32_t sequences : {1, 32, 64, 256}) {
    benchmark.decode(sequences);
  }
}

}  // namespace
}  // namespace troupe::testing

int main(int argc, char** argv) {
  using namespace troupe::testing;
  return run_benchmark(argc, argv, limits, run_all);
}
