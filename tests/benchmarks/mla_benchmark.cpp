// Times MLA at the 48B model's shapes. With --break-even, times each path of one prefill instead.
#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/stopwatch.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace {

using namespace troupe;
using namespace troupe::kernels;
using namespace troupe::testing;

constexpr std::int32_t heads = 32;
constexpr std::int32_t layers = 7;
constexpr std::int32_t pool_pages = 16384;
constexpr std::int32_t most_rows = 40960;
constexpr step_limits limits{.tokens = 8192, .sequences = 256};
constexpr std::int64_t row_bytes = mla_row_size * sizeof(bf16);
constexpr std::int64_t weight_bytes = std::int64_t{heads} * mla_expanded_size * mla_latent_size * 2;
constexpr std::int64_t token_bytes = std::int64_t{heads} * (mla_query_size + mla_value_size) * 2;

/// Successive calls take successive layers, as in a step, so that they miss the L2 cache.
class workbench {
public:
  explicit workbench(backend& device) : device_(device) { device.reserve_mla(heads); }

  /// Each sequence has `tokens` new ones.
  double absorbed_us(std::int32_t tokens, const std::vector<std::int32_t>& contexts) {
    std::vector<paged_sequence> sequences;
    std::int32_t rows = 0;
    std::int32_t pages = 0;
    for (const std::int32_t context : contexts) {
      sequences.push_back({rows, tokens, context, pages});
      rows += tokens;
      pages += pages_for(context);
    }
    const device_table table(device_, sequences);
    return median_us(device_, layers, [&](std::int32_t layer) {
      device_.mla_absorbed({out_.row_range(0, rows), queries_.row_range(0, rows), kv_up(layer),
                            cache(layer), table.view(), pages_.data()});
    });
  }

  double expanded_us(std::int32_t sequences, std::int32_t tokens, std::int32_t rows, bool causal) {
    std::vector<context_block> blocks(sequences);
    for (std::int32_t at = 0; at < sequences; ++at) {
      blocks[at] = {at * tokens, tokens, at * rows, rows, 0, 0, causal, false, true};
    }
    const device_table table(device_, blocks);
    return median_us(device_, 2, [&](std::int32_t /*call*/) { attend(table.view()); });
  }

  double one_shot_us(std::int32_t tokens, std::int32_t context) {
    const device_table<context_block> table(device_,
                                            {{0, tokens, 0, context, 0, 0, true, false, true}});
    const auto rows = gathered_.row_range(0, context);
    return median_us(device_, 2, [&](std::int32_t layer) {
      device_.gather_rows({rows, cache(layer), table.view(), pages_.data()});
      device_.linear(
          {expanded_.row_range(0, context), rows.column_range(0, mla_latent_size), kv_up(layer)});
      attend(table.view());
    });
  }

private:
  void attend(mirrored<context_block> blocks) {
    device_.mla_expanded({out_, partial_.as_matrix(out_.columns), log_sum_.as_matrix(heads),
                          queries_, expanded_,
                          gathered_.column_range(mla_latent_size, mla_shared_key_size), blocks});
  }

  matrix<bf16> kv_up(std::int32_t layer) const {
    return weights_.row_range(layer * heads * mla_expanded_size, heads * mla_expanded_size);
  }

  paged_rows cache(std::int64_t layer) const {
    return {reinterpret_cast<std::byte*>(pool_.row(layer * page_tokens)),
            row_bytes * page_tokens * layers, mla_row_size, pool_pages};
  }

  matrix<bf16> random_matrix(std::int32_t rows, std::int32_t columns, float deviation = 1) {
    const auto values =
        owned_.emplace_back(device_, std::int64_t{rows} * columns).as_matrix(columns);
    device_.fill_random({values, owned_.size(), 0, columns, deviation});
    return values;
  }

  static std::vector<physical_page> scattered_pages() {
    std::vector<physical_page> pages;
    pages.reserve(pool_pages);
    for (std::uint32_t at = 0; at < pool_pages; ++at) {
      pages.push_back(page_at(at * 7919 % pool_pages));
    }
    return pages;
  }

  backend& device_;
  std::vector<device_array<bf16>> owned_;
  matrix<bf16> pool_ = random_matrix(pool_pages * layers * page_tokens, mla_row_size);
  matrix<bf16> weights_ =
      random_matrix(layers * heads * mla_expanded_size, mla_latent_size, 0.044F);
  matrix<bf16> queries_ = random_matrix(limits.tokens, heads* mla_query_size);
  matrix<bf16> out_ = random_matrix(limits.tokens, heads* mla_value_size);
  matrix<bf16> gathered_ = random_matrix(most_rows, mla_row_size);
  matrix<bf16> expanded_ = random_matrix(most_rows, heads* mla_expanded_size);
  device_array<float> partial_{device_, std::int64_t{limits.tokens} * out_.columns};
  device_array<float> log_sum_{device_, std::int64_t{limits.tokens} * heads};
  device_array<physical_page> pages_{device_, scattered_pages()};
};

void report(const char* kernel, const char* shape, double us, std::int64_t bytes,
            std::int64_t flops) {
  fmt::print(R"({{"kernel": "{}", "shape": "{}", "us": {:.2f}, "bytes": {}, "flops": {}}})"
             "\n",
             kernel, shape, us, bytes, flops);
}

void time_kernels(workbench& bench) {
  const auto absorbed = [&](const char* kernel, const char* shape, std::int32_t tokens,
                            const std::vector<std::int32_t>& contexts) {
    const auto rows = std::accumulate(contexts.begin(), contexts.end(), std::int64_t{0});
    const auto all_tokens = tokens * std::ssize(contexts);
    report(
        kernel, shape, bench.absorbed_us(tokens, contexts),
        rows * row_bytes + weight_bytes + all_tokens * token_bytes,
        2 * rows * tokens * heads * (mla_row_size + mla_latent_size) + all_tokens * weight_bytes);
  };
  const auto expanded = [&](const char* kernel, const char* shape, std::int32_t sequences,
                            std::int32_t tokens, std::int32_t rows, bool causal) {
    const std::int64_t row_values = heads * mla_expanded_size + mla_shared_key_size;
    const std::int64_t pairs = std::int64_t{tokens} * rows / (causal ? 2 : 1);
    report(kernel, shape, bench.expanded_us(sequences, tokens, rows, causal),
           sequences * (2 * row_values * rows + tokens * token_bytes),
           sequences * pairs * token_bytes);
  };
  std::vector<std::int32_t> unequal(64, 100);
  unequal[20] = 500000;
  absorbed("mla_decode", "1 x 1024", 1, {1024});
  absorbed("mla_decode", "1 x 32768", 1, {32768});
  absorbed("mla_decode", "64 x 1024", 1, std::vector(64, 1024));
  absorbed("mla_decode", "256 x 1024", 1, std::vector(256, 1024));
  absorbed("mla_decode", "64 x 8192", 1, std::vector(64, 8192));
  absorbed("mla_decode", "63 x 100 + 500000", 1, unequal);
  absorbed("mla_suffix", "17 x 32768", 17, {32768 + 17});
  expanded("mla_prefill", "8192 causal", 1, 8192, 8192, true);
  expanded("mla_prefill", "8 x 1024 causal", 8, 1024, 1024, true);
  expanded("mla_prefix", "2048 x 32768", 1, 2048, 32768, false);
}

void time_paths(workbench& bench) {
  for (const std::int32_t prefix : {0, 1024, 4096, 32768}) {
    for (const std::int32_t tokens : {1, 16, 32, 64, 128, 192, 256, 320, 384, 512}) {
      fmt::print(R"({{"prefix": {}, "tokens": {}, "absorbed_us": {:.1f}, "one_shot_us": {:.1f}}})"
                 "\n",
                 prefix, tokens, bench.absorbed_us(tokens, {prefix + tokens}),
                 bench.one_shot_us(tokens, prefix + tokens));
    }
  }
}

void run_all(backend& device, const benchmark_arguments& arguments) {
  workbench bench(device);
  (arguments.has("--break-even") ? time_paths : time_kernels)(bench);
}

}  // namespace

int main(int argc, char** argv) {
  return run_benchmark(argc, argv, limits, run_all);
}
