// Every sequence in a test has the same tokens, so one run of the reference serves any cut of them.
#include "troupe/tests/kernels/reference/ssm.hpp"

#include <cmath>
#include <map>

#include "troupe/tests/kernels/harness/chain_step.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"
#include "troupe/tests/kernels/reference/dense.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr ssm_shape falcon{4, 128, 1, 256};
constexpr ssm_shape nemotron{8, 64, 4, 128};
/// A group has an odd number of slabs, and a block's slabs belong to different heads.
constexpr ssm_shape ragged{6, 80, 2, 128};
constexpr ssm_shape tiny{5, 16, 1, 64};

/// One layer's states, in the second half of slots that are NaN until they are written.
class layer {
public:
  layer(backend_factory make_backend, const ssm_shape& shape, std::int32_t tokens,
        std::int32_t slots = 8, std::int64_t gap_bytes = 0)
      : shape_(shape),
        device_(make_backend({.tokens = 2 * tokens + 64, .sequences = 64, .checkpoints = 16})),
        floats_(make_floats(shape)),
        device_floats_(*device_, floats_),
        inputs_(random_bf16(1, std::int64_t{tokens} * columns())),
        slot_bytes_(2 * own_bytes() + gap_bytes),
        pool_(*device_, slots * slot_bytes_) {
    device_->reserve_ssm(shape);
  }

  void prefill(const std::vector<state_share>& shares) {
    run(shares,
        [&](auto make, const state_step& step) { device_->ssm_prefill(make(step.for_prefill())); });
  }

  void decode(const std::vector<state_share>& shares) {
    run(shares,
        [&](auto make, const state_step& step) { device_->ssm_decode(make(step.for_decode())); });
  }

  void verify_and_fold(const std::vector<state_share>& shares,
                       const std::vector<std::int32_t>& rejected) {
    const chain_step chains(*device_, shares, rejected);
    run(shares, [&](auto make, const state_step& /*step*/) {
      device_->ssm_chains(make(chains.to_verify()));
      auto fold = make(chains.to_fold());
      fold.out = {};
      device_->settle();
      device_->ssm_chains(fold);
    });
    for (std::size_t index = 0; index < shares.size(); ++index) {
      lengths_[shares[index].state] -= rejected[index];
    }
  }

  /// Holds all outputs so far, and each slot's state, to the bound. Heads are taken one by one,
  /// since their states differ in size by orders of magnitude.
  void check() const {
    ssm_reference precise(shape_, weights(floats_.data()), exact);
    ssm_reference rounded(shape_, weights(floats_.data()), through_bf16);
    std::vector<comparison> outputs(shape_.heads);
    for (std::int32_t position = 0; position < std::ssize(inputs_) / columns(); ++position) {
      const bf16* const in = &inputs_[std::int64_t{position} * columns()];
      const auto precise_y = precise.advance(in);
      const auto rounded_y = rounded.advance(in);
      for (auto [found, end] = outputs_.equal_range(position); found != end; ++found) {
        add_by_head(outputs, found->second, precise_y, rounded_y);
      }
      for (const auto& [slot, length] : lengths_) {
        if (length == position + 1) {
          std::vector<comparison> states(shape_.heads);
          add_by_head(states, state_in(slot), precise.state(), rounded.state());
          require_close("the state in slot " + std::to_string(slot), states);
        }
      }
    }
    require_close("the output", outputs);
  }

private:
  struct comparison {
    std::vector<double> actual, precise, rounded;
  };

  static void add_by_head(std::vector<comparison>& heads, const std::vector<double>& actual,
                          const std::vector<double>& precise, const std::vector<double>& rounded) {
    for (std::size_t at = 0; at < actual.size(); ++at) {
      auto& head = heads[at * heads.size() / actual.size()];
      head.actual.push_back(actual[at]);
      head.precise.push_back(precise[at]);
      head.rounded.push_back(rounded[at]);
    }
  }

  static void require_close(const std::string& what, const std::vector<comparison>& heads) {
    for (const auto& head : heads) {
      const double error = relative_error(head.actual, head.precise);
      const double rounding_error = relative_error(head.rounded, head.precise);
      BOOST_TEST_REQUIRE(error <= allowed_error_ratio * rounding_error,
                         what << ", head " << &head - heads.data() << ": off by " << error
                              << ", and bf16 rounding by " << rounding_error);
    }
  }

  /// Heads range from memories of thousands of tokens to log-decays of thousands in one.
  static std::vector<float> make_floats(const ssm_shape& shape) {
    auto values = random_floats(2, std::int64_t{ssm_conv_width + 1} * shape.channels(), 0.5F);
    for (const auto& by_head : {std::array{-5.0F, -1.0F, 1.0F, 9.0F},
                                {-3.0F, -2.0F, -1.0F, 0.0F},
                                {1.0F, 0.5F, -1.5F, 2.0F}}) {
      for (std::int32_t head = 0; head < shape.heads; ++head) {
        values.push_back(by_head.at(head % 4));
      }
    }
    return values;
  }

  ssm_weights weights(const float* floats) const {
    const float* const bias = floats + std::int64_t{ssm_conv_width} * shape_.channels();
    const float* const a_log = bias + shape_.channels();
    return {floats, bias, a_log, a_log + shape_.heads, a_log + shape_.heads + shape_.heads, 0.75F};
  }

  std::int32_t columns() const { return round_up(shape_.channels() + shape_.heads, row_alignment); }
  std::int64_t matrix_bytes() const { return 4 * shape_.head_floats() * shape_.heads; }
  std::int64_t own_bytes() const {
    return matrix_bytes() + std::int64_t{2} * ssm_conv_width * shape_.channels();
  }
  state_slots slots() const { return {pool_.data() + own_bytes(), slot_bytes_, matrix_bytes()}; }

  std::vector<double> state_in(std::int32_t slot) const {
    std::vector<float> state(shape_.heads * shape_.head_floats());
    device_->download(state.data(), slots().matrices(state_at(slot)), matrix_bytes());
    device_->synchronize();
    return widen(state);
  }

  template <class Launch>
  void run(const std::vector<state_share>& shares, Launch launch) {
    std::vector<bf16> rows;
    for (const auto& share : shares) {
      const auto first = inputs_.begin() + std::int64_t{share.position} * columns();
      rows.insert(rows.end(), first, first + std::int64_t{share.tokens} * columns());
      if (share.position == 0) {
        device_->fill(slots().matrices(state_at(share.state)), 0, own_bytes());
      }
      lengths_[share.state] = share.position + share.tokens;
      for (const auto [length, slot] : share.checkpoints) {
        lengths_[slot] = length;
      }
    }
    const state_step step(*device_, shares);
    const padded_matrix in(*device_, rows, columns());
    const padded_matrix<bf16> out(*device_, step.rows(), shape_.width());
    launch(
        [&]<class Tables>(Tables tables) {
          return ssm_op<Tables>{shape_,
                                out.view(),
                                in.view().column_range(0, shape_.channels()),
                                in.view().column_range(shape_.channels(), shape_.heads),
                                weights(device_floats_.data()),
                                slots(),
                                tables};
        },
        step);
    const auto written = widen(out.download());
    auto row = written.begin();
    for (const auto& share : shares) {
      for (std::int32_t token = 0; token < share.tokens; ++token, row += shape_.width()) {
        outputs_.emplace(share.position + token, std::vector(row, row + shape_.width()));
      }
    }
  }

  ssm_shape shape_;
  std::unique_ptr<backend> device_;
  std::vector<float> floats_;
  device_array<float> device_floats_;
  std::vector<bf16> inputs_;
  std::int64_t slot_bytes_;
  device_array<std::byte> pool_;
  std::multimap<std::int32_t, std::vector<double>> outputs_;  ///< By position.
  std::map<std::int32_t, std::int32_t> lengths_;              ///< What each slot has consumed.
};

void check_gate(backend& device, ssm_gate_op op, std::int32_t width, bool has_norm,
                std::int32_t sharers) {
  constexpr std::int32_t tokens = 5;
  auto y = random_bf16(1, std::int64_t{tokens} * width, 3);
  const auto gates = random_bf16(2, std::ssize(y), 3);
  const auto norm = random_floats(3, width, 0.3F, 1);
  op.y = {y.data(), tokens, width, width};
  op.gates = {gates.data(), tokens, width, width};
  op.norm = has_norm ? norm.data() : nullptr;
  const auto expected = reference_gate(op);

  const padded_matrix device_y(device, y, width);
  const padded_matrix device_gates(device, gates, width);
  const device_array device_norm(device, norm);
  const auto part = width / sharers;
  const auto part_of = [&](std::int32_t rank, const device_array<float>& mean_squares) {
    op.y = device_y.view().column_range(rank * part, part);
    op.gates = device_gates.view().column_range(rank * part, part);
    op.norm = has_norm ? device_norm.data() + std::int64_t{rank} * part : nullptr;
    op.mean_squares = mean_squares.as_matrix(2);
    op.own_column = 1;
    op.sharers = sharers;
    return op;
  };
  std::vector<float> sums(std::int64_t{2} * tokens);
  for (std::int32_t rank = 0; sharers > 1 && rank < sharers; ++rank) {
    const device_array<float> terms(device, std::ssize(sums));
    device.ssm_measure(part_of(rank, terms));
    std::ranges::transform(sums, terms.download(), sums.begin(), std::plus());
  }
  BOOST_TEST(sums.front() == 0);
  const device_array summed(device, sums);
  for (std::int32_t rank = 0; rank < sharers; ++rank) {
    device.ssm_gate(part_of(rank, summed));
  }
  BOOST_TEST(relative_error(widen(device_y.download()), expected) <=
             allowed_error_ratio * reference::rounding_error(expected));
}

}  // namespace

TROUPE_DEVICE_CASE(ragged_prefills_match_the_reference) {
  for (const auto& shape : {falcon, nemotron, ragged, tiny}) {
    layer tested(make_backend, shape, 200);
    tested.prefill({{3, 0, 131}, {0, 0, 1}, {5, 0, 32}, {1, 0, 2}, {7, 0, 64}, {2, 0, 33}});
    tested.prefill({{0, 1, 1}, {3, 131, 69}, {1, 2, 17}, {7, 64, 2}});
    tested.check();
  }
}

TROUPE_DEVICE_CASE(decodes_match_the_reference) {
  for (const auto& shape : {falcon, nemotron, ragged, tiny}) {
    layer tested(make_backend, shape, 60);
    tested.prefill({{2, 0, 41}, {4, 0, 2}});
    for (std::int32_t step = 0; step < 10; ++step) {
      tested.decode({{2, 41 + step}, {0, step}, {4, 2 + step}});
    }
    tested.prefill({{2, 51, 9}, {0, 10, 3}});
    tested.check();
  }
}

TROUPE_DEVICE_CASE(chains_give_every_output_and_keep_only_what_was_accepted) {
  for (const auto& shape : {falcon, nemotron, ragged, tiny}) {
    layer tested(make_backend, shape, 60);
    tested.prefill({{2, 0, 41}, {4, 0, 2}, {1, 0, 9}});
    tested.verify_and_fold({{2, 41, 8}, {4, 2, 8}, {1, 9, 3}}, {0, 7, 1});
    tested.check();
    tested.decode({{2, 49}, {4, 3}, {1, 11}});
    tested.verify_and_fold({{4, 4, 6}}, {2});
    tested.prefill({{4, 8, 5}});
    tested.check();
  }
}

// The first ones need rows of the history that the step itself replaces.
TROUPE_DEVICE_CASE(checkpoints_can_be_written_and_resumed_at_any_token) {
  for (const auto& shape : {falcon, ragged}) {
    layer tested(make_backend, shape, 170);
    tested.prefill({{0, 0, 9, {{1, 6}}}});
    tested.prefill({{0, 9, 150, {{10, 1}, {11, 2}, {43, 3}, {140, 4}, {159, 5}}}});
    tested.check();
    tested.decode({{1, 10}, {4, 140}, {6, 1}});
    tested.prefill({{2, 11, 5}, {3, 43, 40}, {5, 159, 11}, {0, 159, 2}});
    tested.check();
  }
}

TROUPE_DEVICE_CASE(the_gate_norms_each_group) {
  const auto device = make_backend({});
  for (const bool norms_first : {false, true}) {
    ssm_gate_op op{
        .gate_scale = 0.5F, .out_scale = 3, .norm_epsilon = 0.25F, .norms_first = norms_first};
    check_gate(*device, op, 3072, false, 1);
    check_gate(*device, op, ssm_max_group_width, true, 1);
    check_gate(*device, op, 3072, true, 4);
    op.groups = 3;
    check_gate(*device, op, 240, true, 1);
  }
}

TROUPE_GPU_CASE(large_shapes) {
  for (const ssm_shape shape : {ssm_shape{24, 128, 1, 256}, {64, 64, 8, 128}}) {
    layer tested(make_backend, shape, 400);
    tested.prefill({{1, 0, 390}, {2, 0, 100}});
    tested.decode({{1, 390}, {2, 100}});
    tested.check();
  }
  layer tested(make_backend, tiny, 8200);
  tested.prefill({{1, 0, 8192}});
  tested.check();
}

TROUPE_GPU_CASE(large_offsets) {
  layer tested(make_backend, nemotron, 50, 6, std::int64_t{1} << 30);
  tested.prefill({{5, 0, 40, {{20, 4}}}});
  tested.decode({{5, 40}, {4, 20}});
  tested.check();
}

}  // namespace troupe::testing
