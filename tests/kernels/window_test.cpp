// Every sequence in a test has the same tokens. A ring is checked through what later steps read.
#include "troupe/tests/kernels/harness/chain_step.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"
#include "troupe/tests/kernels/reference/gqa.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

struct window_form {
  gqa_shape shape;
  std::int32_t window;
};

constexpr std::array forms{window_form{{16, 2, 64}, 128}, window_form{{6, 2, 128}, 40},
                           window_form{{20, 1, 64}, 3}, window_form{{2, 2, 256}, 70}};

/// One layer's rings, in the second half of slots that are NaN until they are written.
class layer {
public:
  layer(backend_factory make_backend, const window_form& form, std::int32_t tokens,
        std::int64_t gap_bytes = 0)
      : form_(form),
        device_(make_backend({.tokens = 1024, .sequences = 8})),
        floats_(make_floats()),
        device_floats_(*device_, floats_),
        given_(random_bf16(1, std::int64_t{tokens} * columns(), 1.4F)),
        precise_(reference(exact)),
        rounded_(reference(through_bf16)),
        slot_bytes_(2 * ring_bytes() + gap_bytes),
        pool_(*device_, 6 * slot_bytes_) {}

  void prefill(const std::vector<state_share>& shares) {
    check(shares, [&](auto make, const state_step& step) {
      device_->window_prefill(make(step.for_prefill()));
    });
  }

  void decode(const std::vector<state_share>& shares) {
    check(shares, [&](auto make, const state_step& step) {
      device_->window_decode(make(step.for_decode()));
    });
  }

  void verify_and_fold(const std::vector<state_share>& shares,
                       const std::vector<std::int32_t>& rejected) {
    const chain_step chains(*device_, shares, rejected);
    check(shares, [&](auto make, const state_step& /*step*/) {
      device_->window_chains(make(chains.to_verify()));
      device_->settle();
      device_->window_chains(make(chains.to_fold()));
    });
  }

private:
  std::int32_t columns() const { return form_.shape.query_width() + form_.shape.cached_width(); }
  std::int64_t ring_bytes() const {
    return std::int64_t{2} * form_.window * form_.shape.cached_width();
  }

  /// The bias, the frequencies, and the sinks.
  std::vector<float> make_floats() const {
    auto values = random_floats(2, columns() + 32, 0.3F);
    std::ranges::copy(random_floats(3, form_.shape.heads, 2, 3), std::back_inserter(values));
    return values;
  }

  gqa_encoding encoding(const float* floats) const {
    return {.frequencies = floats + columns(), .pairs = 32, .bias = floats};
  }
  gqa_scoring scoring(const float* floats) const { return {0.8F, 0.3F, floats + columns() + 32}; }

  gqa_reference reference(rounding round) const {
    const auto tokens = static_cast<std::int32_t>(std::ssize(given_) / columns());
    return {form_.shape,
            encoding(floats_.data()),
            {given_.data(), tokens, columns(), columns()},
            0,
            round};
  }

  template <class Launch>
  void check(const std::vector<state_share>& shares, Launch launch) {
    std::vector<bf16> rows;
    for (const auto& share : shares) {
      const auto first = given_.begin() + std::int64_t{share.position} * columns();
      rows.insert(rows.end(), first, first + std::int64_t{share.tokens} * columns());
    }
    const state_step step(*device_, shares);
    const padded_matrix qkv(*device_, rows, columns());
    const auto width = form_.shape.query_width();
    const padded_matrix<bf16> out(*device_, step.rows(), width);
    const device_array<row_slot> unused_slots(*device_, step.rows());
    device_->gqa_store({.shape = form_.shape,
                        .qkv = qkv.view(),
                        .encoding = encoding(device_floats_.data()),
                        .positions = step.for_decode().positions,
                        .slots = unused_slots.data()});
    const state_rings rings{pool_.data() + ring_bytes(), slot_bytes_, form_.window,
                            form_.shape.cached_width()};
    launch(
        [&]<class Tables>(Tables tables) {
          return window_op<Tables>{
              form_.shape, out.view(), qkv.view(), scoring(device_floats_.data()), rings, tables};
        },
        step);

    const auto written = widen(out.download());
    auto row = written.begin();
    for (const auto& share : shares) {
      for (auto at = share.position; at < share.position + share.tokens; ++at, row += width) {
        const auto precise = precise_.attend(at, nullptr, scoring(floats_.data()), form_.window);
        const auto rounded = rounded_.attend(at, nullptr, scoring(floats_.data()), form_.window);
        BOOST_TEST_REQUIRE(
            relative_error({row, row + width}, precise) <=
                allowed_error_ratio * relative_error(rounded, precise),
            "position " << at << " in slot " << share.state << ", a window of " << form_.window);
      }
    }
  }

  window_form form_;
  std::unique_ptr<backend> device_;
  std::vector<float> floats_;
  device_array<float> device_floats_;
  std::vector<bf16> given_;
  gqa_reference precise_;
  gqa_reference rounded_;
  std::int64_t slot_bytes_;
  device_array<std::byte> pool_;
};

}  // namespace

TROUPE_DEVICE_CASE(ragged_prefills_match_the_reference) {
  for (const auto& form : forms) {
    layer tested(make_backend, form, 600);
    tested.prefill({{3, 0, 530}, {0, 0, 1}, {5, 0, 64}, {1, 0, 127}});
    tested.prefill({{0, 1, 2}, {3, 530, 70}, {1, 127, 3}, {5, 64, 150}});
  }
}

TROUPE_DEVICE_CASE(decodes_go_round_the_ring) {
  for (const auto& form : forms) {
    layer tested(make_backend, form, 300);
    tested.prefill({{2, 0, 2 * form.window - 3}, {4, 0, form.window - 2}});
    for (std::int32_t step = 0; step < 6; ++step) {
      tested.decode({{2, 2 * form.window - 3 + step}, {0, step}, {4, form.window - 2 + step}});
    }
    tested.prefill({{2, 2 * form.window + 3, 20}, {0, 6, 3}});
  }
}

// A rejected row would take the place of one that the next tokens still see.
TROUPE_DEVICE_CASE(chains_file_only_what_was_accepted) {
  for (const auto& form : forms) {
    layer tested(make_backend, form, 300);
    tested.prefill({{2, 0, 2 * form.window - 3}, {4, 0, 150}, {1, 0, 1}});
    tested.verify_and_fold({{2, 2 * form.window - 3, 8}, {4, 150, 8}, {1, 1, 3}}, {0, 7, 1});
    tested.decode({{2, 2 * form.window + 5}, {4, 151}, {1, 3}});
    tested.verify_and_fold({{4, 152, 6}}, {2});
    tested.prefill({{4, 156, 5}});
  }
}

// The first one needs rows of the ring that the step itself replaces.
TROUPE_DEVICE_CASE(checkpoints_can_be_written_and_resumed_at_any_token) {
  for (const auto& form : forms) {
    layer tested(make_backend, form, 400);
    tested.prefill({{0, 0, 150, {{2, 5}}}});
    tested.prefill({{0, 150, 230, {{151, 1}, {213, 2}, {350, 3}, {380, 4}}}});
    tested.decode({{1, 151}, {3, 350}, {5, 2}});
    tested.prefill({{2, 213, 9}, {4, 380, 20}, {0, 380, 2}});
  }
}

TROUPE_GPU_CASE(large_offsets) {
  layer tested(make_backend, {{64, 8, 64}, 128}, 200, std::int64_t{1} << 30);
  tested.prefill({{5, 0, 190, {{150, 4}}}});
  tested.decode({{5, 190}, {4, 150}});
}

}  // namespace troupe::testing
