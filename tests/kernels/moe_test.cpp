#include "troupe/tests/kernels/reference/moe.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <set>

#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/reference/quantized.hpp"

using namespace troupe::kernels;
using namespace troupe::testing;

namespace {

constexpr moe_shape demo_shape{.hidden = 128, .inner = 128, .routed = 8, .shared = 1, .top_k = 2};
constexpr moe_shape odd_shape{.hidden = 328, .inner = 136, .routed = 13, .shared = 2, .top_k = 3};
constexpr moe_shape released_shape{
    .hidden = 2304, .inner = 1024, .routed = 256, .shared = 1, .top_k = 8};
constexpr bf16 poison{0xffff};

using rows = std::vector<std::vector<bf16>>;

bool same_bits(const std::vector<bf16>& left, const std::vector<bf16>& right) {
  return std::memcmp(left.data(), right.data(), left.size() * sizeof(bf16)) == 0;
}

std::set<std::int32_t> experts_of(std::span<const moe_token> tokens) {
  std::set<std::int32_t> experts;
  for (const auto& token : tokens) {
    experts.insert(token.routing.experts.begin(), token.routing.experts.end());
  }
  return experts;
}

/// A model on a device. In bf16, the experts that none of `tokens` picks are NaN.
class layer {
public:
  layer(backend_factory make_backend, const moe_model& model, std::span<const moe_token> tokens,
        const weight_layout& layout = {})
      : model_(model),
        device_(make_backend({.tokens = static_cast<std::int32_t>(tokens.size()), .sequences = 1})),
        router_(*device_, model.router),
        bias_(*device_, model.bias),
        gate_up_bias_(*device_, model.gate_up_bias),
        down_bias_(*device_, model.down_bias),
        gate_up_(*device_, layout, experts() * model.first_rows(), model.shape.hidden),
        down_(*device_, layout, experts() * model.shape.hidden, model.shape.inner) {
    device_->reserve_moe(model.shape);
    if (gate_up_.view.is_quantized()) {
      model_.gate_up = fill_quantized(gate_up_.view);
      model_.down = fill_quantized(down_.view);
      return;
    }
    for (const auto expert : experts_of(tokens)) {
      device_->fill_random(
          model.fill_gate_up(reinterpret_cast<bf16*>(gate_up_.memory.data()), expert));
      device_->fill_random(model.fill_down(reinterpret_cast<bf16*>(down_.memory.data()), expert));
    }
  }

  /// Runs `tokens` in calls of `batch`, between margins of NaN which must stay untouched.
  rows run(std::span<const moe_token> tokens, std::int32_t batch = 1 << 30) {
    const auto count = static_cast<std::int32_t>(tokens.size());
    const auto hidden = model_.shape.hidden;
    const auto stride = hidden + row_alignment;
    std::vector padded(std::int64_t{count + 1} * stride, poison);
    for (std::int64_t token = 0; token < count; ++token) {
      std::memcpy(&padded[token * stride], tokens[token].in.data(), hidden * sizeof(bf16));
    }
    const device_array<bf16> in(*device_, padded);
    const device_array<bf16> out(*device_, in.size());
    const device_array<std::int32_t> distinct(*device_, 1);
    for (std::int32_t first = 0; first < count; first += batch) {
      const auto part = [&](const device_array<bf16>& array) {
        return array.as_matrix(stride).column_range(0, hidden).row_range(
            first, std::min(batch, count - first));
      };
      device_->moe({part(out), part(in), weights(), distinct.data(),
                    model_.adds_input ? part(in) : matrix<bf16>{}});
    }
    distinct_ = distinct.download()[0];

    auto written = out.download();
    rows result;
    for (std::int64_t token = 0; token < count; ++token) {
      result.emplace_back(&written[token * stride], &written[token * stride + hidden]);
      std::memset(&written[token * stride], 0xff, hidden * sizeof(bf16));
    }
    BOOST_TEST(same_bits(written, std::vector(written.size(), poison)));
    return result;
  }

  /// Replays a graph of `calls` operations on one token, `times` times.
  std::vector<bf16> repeat(const moe_token& token, int calls, int times) {
    const auto hidden = model_.shape.hidden;
    const device_array<bf16> in(*device_, token.in);
    const device_array<bf16> out(*device_, hidden);
    const device_array<std::int32_t> distinct(*device_, 1);
    for (int time = 0; time < times; ++time) {
      device_->run_recorded(calls, [&] {
        for (int call = 0; call < calls; ++call) {
          device_->moe({out.as_matrix(hidden), in.as_matrix(hidden), weights(), distinct.data()});
        }
      });
    }
    return out.download();
  }

  /// Checks every `step`th token against the reference, and returns the largest error allowed.
  double check(std::span<const moe_token> tokens, std::size_t step = 1) {
    BOOST_TEST_INFO_SCOPE(tokens.size() << " tokens, hidden " << model_.shape.hidden << ", "
                                        << name_of(down_.view));
    const auto actual = run(tokens);
    BOOST_TEST(distinct_ == std::ssize(experts_of(tokens)) - model_.shape.shared);
    std::vector<moe_token> sample;
    for (std::size_t token = 0; token < tokens.size(); token += step) {
      sample.push_back(tokens[token]);
    }
    const bool in_fp8 =
        device_->is_gpu() && down_.view.fp8_inputs && std::ssize(tokens) > most_tokens_without_fp8;
    const auto expected = reference_moe(model_, sample, in_fp8);
    double allowed = 0;
    for (std::size_t at = 0; at < sample.size(); ++at) {
      allowed += allowed_error_ratio * relative_error(expected.rounded[at], expected.exact[at]);
    }
    allowed /= static_cast<double>(sample.size());
    for (std::size_t at = 0; at < sample.size(); ++at) {
      BOOST_TEST_INFO("token " << at * step);
      BOOST_TEST_REQUIRE(relative_error(widen(actual[at * step]), expected.exact[at]) <= allowed);
    }
    return allowed;
  }

private:
  std::int32_t experts() const { return model_.shape.routed + model_.shape.shared; }

  /// Returns the weights that it stands for.
  std::vector<bf16> fill_quantized(const weight_matrix& weight) {
    const quantized_tensor tensor(weight, weight.rows, weight.columns,
                                  1 / std::sqrt(static_cast<float>(weight.columns)));
    tensor.pack(*device_, {.to = weight, .rows = weight.rows});
    return tensor.dequantize();
  }

  moe_weights weights() const {
    const bool has_biases = !model_.down_bias.empty();
    return {model_.shape,
            router_.as_matrix(model_.shape.hidden),
            model_.uses_bias() ? bias_.data() : nullptr,
            gate_up_.view,
            down_.view,
            model_.renormalize,
            model_.scale,
            model_.scoring,
            model_.activation,
            has_biases ? gate_up_bias_.data() : nullptr,
            has_biases ? down_bias_.data() : nullptr};
  }

  moe_model model_;
  std::unique_ptr<backend> device_;
  device_array<bf16> router_;
  device_array<float> bias_;
  device_array<float> gate_up_bias_;
  device_array<float> down_bias_;
  device_weights gate_up_;
  device_weights down_;
  std::int32_t distinct_ = 0;
};

void check_batches(backend_factory make_backend, const moe_model& model,
                   std::initializer_list<std::int32_t> sizes, const weight_layout& layout = {}) {
  const auto tokens = draw_moe_tokens(model, std::max(sizes));
  layer tested(make_backend, model, tokens, layout);
  for (const auto size : sizes) {
    tested.check(std::span(tokens).first(size), model.shape.hidden > 1000 ? size / 16 + 1 : 1);
  }
}

/// Its limit is low enough to cut off many values.
moe_model like_gpt_oss(const moe_shape& shape) {
  moe_model model(shape);
  model.scoring = moe_scoring::softmax;
  model.activation = {.gate_scale = 1.702F, .up_scale = 0.6F, .up_offset = 1, .limit = 1.25F};
  model.draw_biases();
  return model;
}

}  // namespace

TROUPE_DEVICE_CASE(matches_the_reference) {
  check_batches(make_backend, moe_model(demo_shape), {1, 2, 4, 5, 16, 17, 40, 161, 300, 1100});
}

TROUPE_DEVICE_CASE(takes_sizes_that_fill_no_tile) {
  check_batches(make_backend, moe_model(odd_shape), {1, 2, 3, 9, 203});
}

TROUPE_DEVICE_CASE(takes_the_most_experts) {
  const moe_shape widest{.hidden = 72,
                         .inner = 24,
                         .routed = moe_max_experts,
                         .shared = 1,
                         .top_k = moe_max_active_experts - 1};
  check_batches(make_backend, moe_model(widest), {2, 21});
}

TROUPE_DEVICE_CASE(takes_rows_longer_than_the_released_ones) {
  const moe_shape shape{.hidden = 2568, .inner = 40, .routed = 3, .shared = 1, .top_k = 3};
  check_batches(make_backend, moe_model(shape), {1, 6});
}

TROUPE_DEVICE_CASE(works_without_shared_experts_or_renormalising) {
  moe_model model({.hidden = 192, .inner = 64, .routed = 6, .shared = 0, .top_k = 1});
  model.renormalize = false;
  check_batches(make_backend, model, {1, 40});
}

TROUPE_DEVICE_CASE(reads_no_expert_that_is_not_picked) {
  moe_model model(odd_shape);
  model.bias[1] = model.bias[7] = model.bias[12] = 5;
  check_batches(make_backend, model, {2, 170});
}

TROUPE_DEVICE_CASE(gives_a_tie_to_the_lower_index) {
  moe_model model({.hidden = 64, .inner = 32, .routed = 70, .shared = 1, .top_k = 3});
  std::fill(model.router.begin(), model.router.end(), bf16{0});
  std::fill(model.bias.begin(), model.bias.end(), -1.0F);
  model.bias[5] = model.bias[34] = model.bias[37] = model.bias[64] = model.bias[66] = -0.75F;
  check_batches(make_backend, model, {1, 12});
}

TROUPE_DEVICE_CASE(picks_any_number_of_experts) {
  for (const std::int32_t top_k : {8, 9, 16, 17, 31}) {
    moe_model model({.hidden = 64, .inner = 16, .routed = 250, .shared = 1, .top_k = top_k}, true);
    model.scoring = top_k % 2 == 0 ? moe_scoring::softmax : moe_scoring::sigmoid;
    model.renormalize = top_k < 16;
    check_batches(make_backend, model, {1, 16, 17});
  }
}

TROUPE_DEVICE_CASE(routes_by_softmax_and_gates_the_shared_experts) {
  for (const auto& layout : {weight_layout{}, int4_by(32, false)}) {
    for (const bool renormalize : {true, false}) {
      moe_model model(
          {.hidden = 128, .inner = 32, .routed = 512, .shared = renormalize ? 1 : 0, .top_k = 10},
          true);
      model.scoring = moe_scoring::softmax;
      model.renormalize = renormalize;
      model.adds_input = !renormalize;
      check_batches(make_backend, model, {1, 3, 9, renormalize ? 1030 : 70}, layout);
    }
  }
}

TROUPE_DEVICE_CASE(adds_a_shared_expert_that_was_computed_elsewhere) {
  for (const bool gated : {false, true}) {
    moe_model model(demo_shape, gated);
    model.adds_input = true;
    check_batches(make_backend, model, {1, 2, 40});
    check_batches(make_backend, model, {1, 2, 70}, fp8_by_row);
  }
}

TROUPE_DEVICE_CASE(takes_quantised_experts) {
  const moe_model ragged({.hidden = 352, .inner = 144, .routed = 13, .shared = 2, .top_k = 3});
  for (const auto& layout :
       {fp8_by_group, with_fp8_inputs(fp8_by_row), int4_by(32, true), int4_by(128, false)}) {
    check_batches(make_backend, ragged, {1, 2, 4, 5, 20, 50, 70, 130, 420}, layout);
  }
  check_batches(make_backend, moe_model(demo_shape), {1, 17, 161, 700},
                with_fp8_inputs(fp8_by_block));
}

TROUPE_DEVICE_CASE(takes_biases_and_a_clamped_activation) {
  const auto model = like_gpt_oss({.hidden = 352, .inner = 160, .routed = 9, .top_k = 3});
  for (const auto& layout : {weight_layout{}, mxfp4_layout, with_fp8_inputs(fp8_by_row)}) {
    check_batches(make_backend, model, {1, 2, 5, 50, 100, 420}, layout);
  }
}

TROUPE_DEVICE_CASE(takes_experts_without_a_gate) {
  moe_model model({.hidden = 160, .inner = 416, .routed = 9, .top_k = 3});
  model.activation.gated = false;
  for (const auto& layout : {weight_layout{}, int4_by(32, false), with_fp8_inputs(fp8_by_row)}) {
    check_batches(make_backend, model, {1, 2, 5, 50, 100, 420}, layout);
  }
}

TROUPE_GPU_CASE(takes_mxfp4_experts_of_the_released_size) {
  check_batches(make_backend,
                like_gpt_oss({.hidden = 2880, .inner = 2880, .routed = 8, .top_k = 4}),
                {1, 3, 33, 700}, mxfp4_layout);
}

TROUPE_GPU_CASE(takes_quantised_experts_of_the_released_size) {
  const moe_model model({.hidden = 2304, .inner = 1024, .routed = 24, .shared = 1, .top_k = 8});
  for (const auto& layout : {with_fp8_inputs(fp8_by_block), int4_by(32, false)}) {
    check_batches(make_backend, model, {1, 4, 30, 100, 1500}, layout);
  }
}

TROUPE_GPU_CASE(takes_many_quantised_tasks_for_each_block) {
  const moe_model model({.hidden = 2304, .inner = 16, .routed = 400, .shared = 1, .top_k = 8});
  check_batches(make_backend, model, {32, 200}, int4_by(32, false));
}

TROUPE_DEVICE_CASE(tile_heights_all_work) {
  const moe_model model({.hidden = 64, .inner = 64, .routed = 2, .shared = 1, .top_k = 1});
  const auto tokens = draw_moe_tokens(model, 168);
  layer tested(make_backend, model, tokens);
  for (std::size_t size = 7; size <= tokens.size(); size += 8) {
    tested.check(std::span(tokens).first(size));
  }
}

TROUPE_DEVICE_CASE(a_row_of_nan_spoils_only_itself) {
  const moe_model model(odd_shape);
  const auto all = draw_moe_tokens(model, 50);
  layer tested(make_backend, model, all);
  for (const auto size : {3, 50}) {
    std::vector tokens(all.begin(), all.begin() + size);
    const auto clean = tested.run(tokens);
    std::fill(tokens[1].in.begin(), tokens[1].in.end(), poison);
    const auto spoilt = tested.run(tokens);
    BOOST_TEST(std::isnan(to_float(spoilt[1][0])));
    for (std::int32_t token = 0; token < size; ++token) {
      BOOST_TEST((token == 1 || same_bits(spoilt[token], clean[token])), "token " << token);
    }
  }
}

TROUPE_GPU_CASE(engines_that_share_a_gpu_do_not_block_each_other) {
  const moe_model model({.hidden = 2304, .inner = 1024, .routed = 16, .shared = 1, .top_k = 8});
  const auto tokens = draw_moe_tokens(model, 1);
  layer engines[] = {
      {make_backend, model, tokens}, {make_backend, model, tokens}, {make_backend, model, tokens}};
  const auto expected = engines[0].run(tokens)[0];
  alarm(60);  // Kernels that wait for each other cannot be stopped in any other way.
  std::vector<std::future<std::vector<bf16>>> results;
  for (auto& engine : engines) {
    results.push_back(
        std::async(std::launch::async, [&] { return engine.repeat(tokens[0], 26, 200); }));
  }
  for (auto& result : results) {
    BOOST_TEST(same_bits(result.get(), expected));
  }
  alarm(0);
}

TROUPE_GPU_CASE(large_batches_match_the_reference) {
  const moe_model model(released_shape);
  const auto tokens = draw_moe_tokens(model, 8192);
  layer tested(make_backend, model, tokens);
  tested.check(std::span(tokens).first(1));
  const double allowed = tested.check(std::span(tokens).first(4));
  tested.check(tokens, 1170);

  // The reference is too slow for every row. Batches of four take another kernel, which has just
  // been checked, and two results that are both right differ by at most the sum of their errors.
  const auto expected = tested.run(tokens, 4);
  for (const std::size_t size : {17, 256, 8192}) {
    const auto batch = std::span(tokens).first(size);
    const auto actual = tested.run(batch);
    const auto again = tested.run(batch);
    for (std::size_t token = 0; token < size; ++token) {
      BOOST_TEST_INFO_SCOPE("token " << token << " of " << size);
      BOOST_TEST_REQUIRE(relative_error(widen(actual[token]), widen(expected[token])) <=
                         2 * allowed);
      BOOST_TEST_REQUIRE(same_bits(actual[token], again[token]));
    }
  }
}
