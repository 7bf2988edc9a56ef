// Grouped-query attention at the shapes of Llama-3.1-8B and Qwen3.5-9B. Each time covers
// `gqa_store` and `gqa_attend`. `--portable` leaves out the Hopper kernel.
#include <fmt/core.h>

#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/numerics.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr step_limits limits{.tokens = 8192, .sequences = 256};
constexpr std::int64_t pool_bytes = std::int64_t{2} << 30;
constexpr std::int32_t pairs = 32;

struct sequence_shape {
  std::int32_t tokens;
  std::int32_t context;
};

class gqa_benchmark {
public:
  gqa_benchmark(backend& device, const char* model, gqa_shape shape)
      : device_(device),
        model_(model),
        shape_(shape),
        pool_(device, pool_bytes / 2),
        qkv_(device, std::int64_t{limits.tokens} * (shape.query_width() + shape.cached_width())),
        out_(device, std::int64_t{limits.tokens} * shape.query_width()),
        frequencies_(device, random_floats(1, pairs)) {
    device.reserve_gqa(shape);
    device.fill_random({pool_.as_matrix(1024), 1, 0, 1024, 1});
    device.fill_random({qkv_.as_matrix(1024), 2, 0, 1024, 1});
  }

  void run(const std::string& name, const std::vector<sequence_shape>& shapes) {
    std::vector<paged_sequence> sequences;
    std::vector<physical_page> pages;
    std::vector<std::int32_t> positions;
    std::vector<row_slot> slots;
    std::int64_t bytes = 0;
    std::int64_t flops = 0;
    for (const auto& [tokens, context] : shapes) {
      const auto first_page = static_cast<std::int32_t>(pages.size());
      sequences.push_back({static_cast<std::int32_t>(slots.size()), tokens, context, first_page});
      for (std::int32_t page = 0; page < pages_for(context); ++page) {
        pages.push_back(page_at(pages.size()));
      }
      for (auto position = context - tokens; position < context; ++position) {
        positions.push_back(position);
        slots.push_back({pages[first_page + position / page_tokens], position % page_tokens});
        flops += std::int64_t{4} * (position + 1) * shape_.query_width();
      }
      bytes += std::int64_t{2} * context * shape_.cached_width();
    }
    const device_table sequence_table(device_, sequences);
    const device_array page_table(device_, pages);
    const device_array position_table(device_, positions);
    const device_array slot_table(device_, slots);

    // Calls rotate through as many layers as fit, so that none finds its pages in the L2 cache.
    const std::int64_t layer_bytes = std::int64_t{2} * page_tokens * shape_.cached_width();
    const auto layers = std::min<std::int64_t>(pool_bytes / layer_bytes / std::ssize(pages), 32);
    const auto rows = static_cast<std::int32_t>(slots.size());
    const auto width = shape_.query_width();
    const auto qkv = qkv_.as_matrix(width + shape_.cached_width()).row_range(0, rows);
    const double us = median_us(device_, static_cast<std::int32_t>(layers), [&](std::int32_t call) {
      const paged_rows cache{reinterpret_cast<std::byte*>(pool_.data()) + call * layer_bytes,
                             layers * layer_bytes, shape_.cached_width(),
                             static_cast<std::int32_t>(pages.size())};
      device_.gqa_store({shape_,
                         cache,
                         qkv,
                         {.frequencies = frequencies_.data(), .pairs = pairs},
                         position_table.data(),
                         slot_table.data()});
      device_.gqa_attend({shape_,
                          out_.as_matrix(width).row_range(0, rows),
                          qkv.column_range(0, width),
                          {},
                          cache,
                          sequence_table.view(),
                          page_table.data()});
    });
    fmt::print(R"({{"kernel": "gqa", "shape": "{}, {}", "us": {:.2f}, "bytes": {}, "flops": {}}})"
               "\n",
               model_, name, us, bytes, flops);
  }

private:
  backend& device_;
  const char* model_;
  gqa_shape shape_;
  device_array<bf16> pool_;
  device_array<bf16> qkv_;
  device_array<bf16> out_;
  device_array<float> frequencies_;
};

void run_all(gqa_benchmark benchmark) {
  for (const auto& [sequences, tokens, context] :
       std::initializer_list<std::array<int, 3>>{{1, 1, 1025},
                                                 {1, 1, 32768},
                                                 {64, 1, 1025},
                                                 {256, 1, 1025},
                                                 {1, 17, 32785},
                                                 {1, 512, 512},
                                                 {8, 1024, 1024},
                                                 {1, 8192, 8192}}) {
    benchmark.run(fmt::format("{} x {} of {}", sequences, tokens, context),
                  std::vector<sequence_shape>(sequences, {tokens, context}));
  }
  std::vector<sequence_shape> ragged(64, {1, 512});
  ragged.back().context = 65536;
  benchmark.run("63 x 1 of 512 and 1 of 65536", ragged);
}

void run_models(backend& device, const benchmark_arguments& /*arguments*/) {
  run_all({device, "Llama-3.1-8B", {32, 8, 128}});
  run_all({device, "Qwen3.5-9B", {16, 4, 256}});
}

}  // namespace
}  // namespace troupe::testing

int main(int argc, char** argv) {
  using namespace troupe::testing;
  return run_benchmark(argc, argv, limits, run_models);
}
