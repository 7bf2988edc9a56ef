#include "troupe/tests/kernels/reference/kda.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "troupe/tests/kernels/harness/chain_step.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/kda_layer.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

/// Tokens of one sequence, and the slot of the checkpoint that follows them, if any.
struct piece {
  std::int32_t tokens;
  std::optional<std::uint32_t> checkpoint;
};

struct prompt {
  std::uint32_t slot;
  std::vector<piece> pieces;
  std::int32_t rejected = 0;  ///< Of a chain's tokens, which are one piece.
};

/// Runs each operation on the device and in both references, and compares all that it wrote.
/// Whatever it must neither read nor write is NaN.
class checked_layer {
public:
  checked_layer(backend_factory make_backend, std::int32_t heads, std::uint32_t slots,
                kda_gates gates = kda_gates::released, kda_form form = {})
      : device_(make_backend({.tokens = 2304, .sequences = 128, .checkpoints = 16})),
        layer_(*device_, heads, gates, 7, form),
        slot_count_(slots),
        pool_(*device_, slots * layer_.slots(nullptr).state_bytes) {
    device_->reserve_kda(heads);
  }

  /// Gives a slot a random state, or with a deviation of 0 a fresh one.
  void start(std::uint32_t slot, float deviation = 1) {
    const auto matrices = random_floats(++seed_, layer_.matrix_floats(), deviation / 16);
    const auto history = random_bf16(++seed_, layer_.history_values(), deviation);
    device_->upload(slots().matrices(state_at(slot)), matrices.data(), slots().history_offset);
    device_->upload(slots().history(state_at(slot)), history.data(), history_bytes());
    device_->synchronize();
    expected_[slot].fill({widen(matrices), widen(history)});
  }

  /// The operations that follow take their inputs from these rows, in order.
  void feed(std::uint64_t seed, std::int32_t tokens, float deviation = 1) {
    rows_ = random_bf16(seed, std::int64_t{tokens} * layer_.input_columns(), deviation);
    const auto used = layer_.used_columns();
    for (auto row = rows_.begin(); row != rows_.end(); row += layer_.input_columns()) {
      std::fill(row + used, row + layer_.input_columns(), bf16{0xffff});
    }
  }

  /// Makes every row that is still to come equal to the next one.
  void repeat_one_token() {
    const auto columns = layer_.input_columns();
    for (auto row = rows_.begin() + columns; row != rows_.end(); row += columns) {
      std::copy_n(rows_.begin(), columns, row);
    }
  }

  void prefill(const std::vector<prompt>& prompts) {
    kda_tables tables;
    for (const auto& [slot, pieces, rejected] : prompts) {
      tables.begin_sequence(state_at(slot));
      for (const auto& [tokens, checkpoint] : pieces) {
        tables.append(tokens, checkpoint ? std::optional(state_at(*checkpoint)) : std::nullopt);
      }
    }
    const device_table sequences(*device_, tables.sequences);
    const device_table chunks(*device_, tables.chunks);
    run(prompts, tables.tokens, [&](matrix<bf16> out, const kda_inputs& in) {
      device_->kda_prefill({out, in, layer_.on_device(), slots(), sequences.view(), chunks.view()});
    });
  }

  void decode(const std::vector<std::uint32_t>& batch) {
    std::vector<prompt> prompts;
    std::vector<physical_state> states;
    for (const auto slot : batch) {
      prompts.push_back({slot, {{1}}});
      states.push_back(state_at(slot));
    }
    const device_array table(*device_, states);
    run(prompts, static_cast<std::int32_t>(batch.size()), [&](auto out, const auto& in) {
      device_->kda_decode({out, in, layer_.on_device(), slots(), table.data()});
    });
  }

  void verify_and_fold(const std::vector<prompt>& chains) {
    std::vector<state_share> shares;
    std::vector<std::int32_t> rejected;
    std::int32_t tokens = 0;
    for (const auto& chain : chains) {
      shares.push_back({static_cast<std::int32_t>(chain.slot), 0, chain.pieces.front().tokens});
      rejected.push_back(chain.rejected);
      tokens += shares.back().tokens;
    }
    const chain_step step(*device_, shares, rejected);
    run(chains, tokens, [&](matrix<bf16> out, const kda_inputs& in) {
      device_->kda_chains({out, in, layer_.on_device(), slots(), step.to_verify()});
      device_->settle();
      device_->kda_chains({{}, in, layer_.on_device(), slots(), step.to_fold()});
    });
  }

  /// Runs the same tokens through slot 0 as decodes, and through slot 1 in random chains.
  void race_chains_with_decodes(std::int32_t tokens) {
    const device_array in(*device_, rows_);
    const auto inputs = layer_.inputs(in.data(), tokens + max_chain_tokens);
    const auto width = heads() * kda_head_size;
    const device_array<bf16> out(*device_, std::int64_t{max_chain_tokens} * width);
    const device_array first_state(*device_, std::vector{state_at(0)});
    std::mt19937 random(1);
    for (std::int32_t position = 0; position < tokens;) {
      const auto length = static_cast<std::int32_t>(2 + random() % max_drafts);
      const auto rejected = static_cast<std::int32_t>(random() % length);
      const chain_step step(*device_, {{1, position, length}}, {rejected});
      device_->kda_chains(
          {{}, inputs.row_range(position, length), layer_.on_device(), slots(), step.to_fold()});
      for (const auto end = position + length - rejected; position < end; ++position) {
        device_->kda_decode({out.as_matrix(width).row_range(0, 1), inputs.row_range(position, 1),
                             layer_.on_device(), slots(), first_state.data()});
      }
      device_->synchronize();
    }
  }

  /// Decodes the same tokens on the first `rows` slots, and with journals on as many more.
  void race_journals_with_writes(std::int32_t rows, std::int32_t steps) {
    const device_array in(*device_, rows_);
    const auto width = heads() * kda_head_size;
    const device_array<kda_update> updates(*device_,
                                           std::int64_t{rows} * heads() * journal_updates);
    const kda_journals journals{updates.data(), heads()};
    std::vector<physical_state> states;
    for (std::int32_t slot = 0; slot < 2 * rows; ++slot) {
      states.push_back(state_at(slot));
    }
    const device_array state_table(*device_, states);
    std::vector<journal_use> uses(rows);
    for (std::int32_t step = 0; step < steps; ++step) {
      for (std::int32_t row = 0; row < rows; ++row) {
        uses[row] = {rows - 1 - row, noted_after(uses[row]), (step + row) % (2 + row % 3) == 0};
      }
      const device_array use_table(*device_, uses);
      const device_array<bf16> written(*device_, std::int64_t{rows} * width);
      const device_array<bf16> noted(*device_, std::int64_t{rows} * width);
      const auto inputs = layer_.inputs(in.data(), rows * steps).row_range(rows * step, rows);
      device_->kda_decode(
          {written.as_matrix(width), inputs, layer_.on_device(), slots(), state_table.data()});
      device_->kda_decode({noted.as_matrix(width), inputs, layer_.on_device(), slots(),
                           state_table.data() + rows, journals, use_table.data()});
      BOOST_TEST(relative_error(widen(noted.download()), widen(written.download())) == 0);
    }
    std::vector<lagging_state> lagging;
    for (std::int32_t row = 0; row < rows; ++row) {
      if (!uses[row].writes) {
        BOOST_TEST(relative_error(state(rows + row).matrices, state(row).matrices) > 0);
        lagging.push_back({states[rows + row], uses[row].journal, noted_after(uses[row])});
      }
    }
    device_->kda_catch_up({slots(), journals, lagging});
  }

  void copy_state(std::uint32_t to, std::uint32_t from) {
    device_->copy(slots().matrices(state_at(to)), slots().matrices(state_at(from)),
                  slots().state_bytes);
  }

  kda_reference_state state(std::uint32_t slot) {
    std::vector<float> matrices(layer_.matrix_floats());
    std::vector<bf16> history(layer_.history_values());
    device_->download(matrices.data(), slots().matrices(state_at(slot)), slots().history_offset);
    device_->download(history.data(), slots().history(state_at(slot)), history_bytes());
    device_->synchronize();
    return {widen(matrices), widen(history)};
  }

private:
  static constexpr std::array<rounding, 2> roundings{exact, through_bf16};
  using outputs = std::array<std::vector<double>, roundings.size()>;

  static std::int32_t noted_after(const journal_use& use) { return use.writes ? 0 : use.noted + 1; }

  std::int32_t heads() const { return layer_.on_host().heads; }
  state_slots slots() const { return layer_.slots(pool_.data()); }
  std::int64_t history_bytes() const { return slots().state_bytes - slots().history_offset; }

  void run(const std::vector<prompt>& prompts, std::int32_t tokens,
           const std::function<void(matrix<bf16>, const kda_inputs&)>& operation) {
    const auto used = std::int64_t{tokens} * layer_.input_columns();
    BOOST_REQUIRE(used <= std::ssize(rows_));
    const std::vector<bf16> rows(rows_.begin(), rows_.begin() + used);
    rows_.erase(rows_.begin(), rows_.begin() + used);
    const auto width = heads() * kda_head_size;
    const auto stride = width + row_alignment;
    const device_array in(*device_, rows);
    const device_array<bf16> out(*device_, std::int64_t{tokens} * stride);
    operation(out.as_matrix(stride).column_range(0, width), layer_.inputs(in.data(), tokens));

    const auto padded = out.download();
    auto next = padded.begin();
    std::int32_t first = 0;
    for (const auto& [slot, pieces, rejected] : prompts) {
      for (const auto& part : pieces) {
        BOOST_TEST_CONTEXT(part.tokens << " tokens from row " << first) {
          std::vector<bf16> actual;
          for (std::int32_t token = 0; token < part.tokens; ++token, next += stride) {
            actual.insert(actual.end(), next, next + width);
            BOOST_REQUIRE(next[width].bits == 0xffff);
          }
          const auto inputs = layer_.inputs(rows.data(), tokens);
          const auto before = expected_.at(slot);
          const auto wanted = expect(slot, inputs.row_range(first, part.tokens));
          check_close("output", widen(actual), wanted[0], wanted[1]);
          if (rejected > 0) {
            expected_[slot] = before;
            expect(slot, inputs.row_range(first, part.tokens - rejected));
          }
        }
        if (part.checkpoint) {
          expected_[*part.checkpoint] = expected_.at(slot);
        }
        first += part.tokens;
      }
    }
    check_pool();
  }

  outputs expect(std::uint32_t slot, const kda_inputs& in) {
    outputs wanted;
    for (std::size_t at = 0; at < roundings.size(); ++at) {
      wanted[at] = reference_kda(layer_.on_host(), in, expected_.at(slot)[at], roundings[at]);
    }
    return wanted;
  }

  void check_pool() {
    const auto bytes = pool_.download();
    const std::vector<std::uint8_t> untouched(slots().state_bytes, 0xff);
    for (std::uint32_t slot = 0; slot < slot_count_; ++slot) {
      BOOST_TEST_CONTEXT("slot " << slot) {
        if (const auto wanted = expected_.find(slot); wanted != expected_.end()) {
          const auto actual = state(slot);
          const auto& [precise, rounded] = wanted->second;
          check_close("state", actual.matrices, precise.matrices, rounded.matrices);
          BOOST_TEST(relative_error(actual.history, precise.history) == 0);
        } else {
          BOOST_CHECK(
              std::equal(untouched.begin(), untouched.end(), &bytes[slot * untouched.size()]));
        }
      }
    }
  }

  static void check_close(const char* what, const std::vector<double>& actual,
                          const std::vector<double>& precise, const std::vector<double>& rounded) {
    const double error = relative_error(actual, precise);
    const double rounding_error = relative_error(rounded, precise);
    BOOST_TEST(error <= allowed_error_ratio * rounding_error,
               what << " is off by " << error << ", and bf16 rounding by " << rounding_error);
  }

  std::unique_ptr<backend> device_;
  kda_layer layer_;
  std::uint32_t slot_count_;
  device_array<std::uint8_t> pool_;
  std::uint64_t seed_ = 100;
  std::vector<bf16> rows_;
  std::map<std::uint32_t, std::array<kda_reference_state, roundings.size()>> expected_;
};

/// Starts the slots from `count` down to 1, so that slot 0 stays untouched.
std::vector<std::uint32_t> start_slots(checked_layer& layer, std::uint32_t count) {
  std::vector<std::uint32_t> slots;
  for (auto slot = count; slot > 0; --slot) {
    layer.start(slot);
    slots.push_back(slot);
  }
  return slots;
}

void check_journals(backend_factory make_backend, std::int32_t heads, std::int32_t rows) {
  constexpr std::int32_t steps = 10;
  for (const kda_form form : {kda_form{}, {delta_rule::gated, 2}}) {
    checked_layer layer(make_backend, heads, 2 * rows, kda_gates::released, form);
    for (std::int32_t row = 0; row < rows; ++row) {
      layer.start(row);
      layer.copy_state(rows + row, row);
    }
    layer.feed(16, rows * steps);
    layer.race_journals_with_writes(rows, steps);
    for (std::int32_t row = 0; row < rows; ++row) {
      const auto noted = layer.state(rows + row);
      const auto written = layer.state(row);
      BOOST_TEST(relative_error(noted.matrices, written.matrices) == 0);
      BOOST_TEST(relative_error(noted.history, written.history) == 0);
    }
  }
}

}  // namespace

TROUPE_DEVICE_CASE(decode_matches_the_reference) {
  checked_layer layer(make_backend, 3, 7);
  start_slots(layer, 4);
  layer.start(6, 0);
  layer.feed(1, 11);
  layer.decode({6});
  layer.decode({3, 6, 1});
  layer.decode({1, 2, 3, 4, 6});
  layer.decode({6, 2});
}

TROUPE_DEVICE_CASE(ragged_prefill_matches_the_reference) {
  checked_layer layer(make_backend, 3, 10);
  start_slots(layer, 6);
  layer.start(8, 0);
  layer.feed(2, 246);
  layer.prefill(
      {{4, {{1}}}, {8, {{131}}}, {2, {{2}}}, {6, {{64}}}, {1, {{17}}}, {3, {{15}}}, {5, {{16}}}});
}

TROUPE_DEVICE_CASE(checkpoints_stand_anywhere) {
  checked_layer layer(make_backend, 2, 12);
  start_slots(layer, 3);
  layer.feed(3, 180);
  layer.prefill({{2, {{1, 4}, {1, 5}, {70, 6}, {2, 7}, {64, 8}, {19}}},
                 {1, {{2, 10}}},
                 {3, {{16, 11}, {5}}}});
}

TROUPE_DEVICE_CASE(a_checkpoint_equals_the_state_of_a_pass_that_ends_there) {
  checked_layer layer(make_backend, 2, 3);
  for (const std::int32_t position : {2, 64, 83}) {
    layer.start(0, 0);
    layer.feed(4, 100);
    layer.prefill({{0, {{position, 1}, {100 - position}}}});
    layer.start(2, 0);
    layer.feed(4, position);
    layer.prefill({{2, {{position}}}});
    BOOST_TEST(relative_error(layer.state(1).matrices, layer.state(2).matrices) < 1e-6);
    BOOST_TEST(relative_error(layer.state(1).history, layer.state(2).history) == 0);
  }
}

TROUPE_DEVICE_CASE(prefill_and_decode_continue_each_other) {
  checked_layer layer(make_backend, 4, 3);
  layer.start(2, 0);
  layer.feed(5, 72);
  layer.prefill({{2, {{30, 0}, {7}}}});
  layer.decode({2, 0});
  layer.prefill({{0, {{1}}}, {2, {{2}}}});
  layer.decode({0, 2});
  layer.prefill({{0, {{28}}}});
}

TROUPE_DEVICE_CASE(long_memories_do_not_drift) {
  checked_layer layer(make_backend, 2, 1, kda_gates::slow);
  layer.start(0, 0);
  layer.feed(6, 600);
  layer.prefill({{0, {{536}, {64}}}});
}

// Equal keys make the triangular system of the chunked form as ill-conditioned as it gets.
TROUPE_DEVICE_CASE(one_token_repeats) {
  checked_layer layer(make_backend, 6, 1, kda_gates::slow);
  layer.start(0, 0);
  layer.feed(7, 96, 2);
  layer.repeat_one_token();
  layer.prefill({{0, {{96}}}});
}

TROUPE_DEVICE_CASE(inputs_may_be_zero_tiny_or_huge) {
  checked_layer layer(make_backend, 2, 1);
  for (const float deviation : {0.0F, 1e-4F, 50.0F}) {
    BOOST_TEST_CONTEXT("deviation " << deviation) {
      layer.start(0, deviation);
      layer.feed(8, 41, deviation);
      layer.prefill({{0, {{40}}}});
      layer.decode({0});
    }
  }
}

TROUPE_DEVICE_CASE(the_gated_rule_matches_the_reference) {
  for (const auto& [heads, group] : {std::pair{3, 1}, {4, 2}, {6, 3}}) {
    BOOST_TEST_CONTEXT(heads << " heads in groups of " << group) {
      checked_layer layer(make_backend, heads, 9, kda_gates::released, {delta_rule::gated, group});
      start_slots(layer, 3);
      layer.start(4, 0);
      layer.feed(11, 118);
      layer.prefill({{2, {{1, 5}, {1, 6}, {70, 7}, {17}}}, {4, {{2}}}, {1, {{16, 8}}}});
      layer.decode({7});
      layer.decode({5, 4, 3, 8, 2});
      layer.prefill({{4, {{1}}}, {6, {{4}}}});
    }
  }
}

TROUPE_DEVICE_CASE(the_gated_rule_remembers_and_takes_huge_inputs) {
  checked_layer layer(make_backend, 2, 1, kda_gates::slow, {delta_rule::gated, 2});
  for (const auto& [tokens, deviation] : {std::pair{300, 1.0F}, {40, 50.0F}}) {
    layer.start(0, 0);
    layer.feed(12, tokens + 1, deviation);
    layer.prefill({{0, {{tokens}}}});
    layer.decode({0});
  }
}

// A decode follows, for https://github.com/vllm-project/vllm/issues/52942 and 39273.
TROUPE_DEVICE_CASE(chains_give_every_output_and_keep_only_what_was_accepted) {
  for (const kda_form form : {kda_form{}, {delta_rule::gated, 2}}) {
    checked_layer layer(make_backend, 4, 7, kda_gates::released, form);
    start_slots(layer, 5);
    layer.feed(14, 40);
    layer.verify_and_fold(
        {{2, {{8}}, 0}, {5, {{2}}, 1}, {1, {{8}}, 7}, {4, {{5}}, 3}, {3, {{4}}, 1}});
    layer.decode({1, 2, 3, 4, 5});
    layer.verify_and_fold({{1, {{7}}, 3}});
  }
}

// https://github.com/sgl-project/sglang/issues/33630, and 28695
TROUPE_DEVICE_CASE(folds_do_not_drift_from_decodes) {
  constexpr std::int32_t tokens = 5000;
  for (const kda_form form : {kda_form{}, {delta_rule::gated, 1}}) {
    checked_layer layer(make_backend, 2, 2, kda_gates::slow, form);
    layer.start(0, 0);
    layer.start(1, 0);
    layer.feed(15, tokens + max_chain_tokens);
    layer.race_chains_with_decodes(tokens);
    BOOST_TEST(relative_error(layer.state(1).matrices, layer.state(0).matrices) < 1e-5);
    BOOST_TEST(relative_error(layer.state(1).history, layer.state(0).history) == 0);
  }
}

TROUPE_DEVICE_CASE(journals_change_no_bit) {
  check_journals(make_backend, 2, 12);
}

TROUPE_GPU_CASE(large_journals) {
  check_journals(make_backend, 32, 67);
}

TROUPE_GPU_CASE(large_gated_rule) {
  checked_layer layer(make_backend, 32, 69, kda_gates::released, {delta_rule::gated, 2});
  const auto slots = start_slots(layer, 67);
  layer.feed(13, 867);
  layer.decode(slots);
  layer.prefill({{3, {{500, 68}, {283}}}, {1, {{17}}}});
}

TROUPE_GPU_CASE(large_decode) {
  checked_layer layer(make_backend, 32, 68);
  const auto slots = start_slots(layer, 67);
  layer.feed(9, 67);
  layer.decode(slots);
}

TROUPE_GPU_CASE(large_prefill) {
  checked_layer layer(make_backend, 32, 6);
  start_slots(layer, 3);
  layer.feed(10, 2304);
  layer.prefill({{3, {{1000, 4}, {1024, 5}, {23}}}, {1, {{17}}}, {2, {{240}}}});
}

}  // namespace troupe::testing
