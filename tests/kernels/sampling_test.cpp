#include "troupe/tests/kernels/reference/sampling.hpp"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <limits>

#include "troupe/kernels/random.hpp"
#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/numerics.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr step_limits limits{.tokens = 4096, .sequences = 4096};
constexpr float infinity = std::numeric_limits<float>::infinity();

struct filters {
  float temperature = 1;
  std::int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
};

constexpr filters greedy{.temperature = 0};
constexpr filters varied_filters[] = {
    greedy,
    {},
    {.temperature = 0.6F, .top_p = 0.9F},
    {.temperature = 2, .top_p = 0.05F},
    {.temperature = 3, .top_k = 7},
    {.temperature = 1.5F, .top_k = 40, .top_p = 0.6F},
    {.temperature = 1.2F, .min_p = 0.1F},
    {.temperature = 4, .top_k = 100, .top_p = 0.8F, .min_p = 0.5F},
    {.top_k = 1},
    {.top_p = 0},
    {.temperature = 1e-5F, .top_k = 1 << 30},
};

/// Rows of logits with their samplers. Seats run against the order of the rows.
struct sampling_case {
  std::int32_t vocabulary;
  std::vector<float> logits;
  std::vector<sampler_row> rows;
  std::vector<logit_bias> biases;
  std::vector<std::uint32_t> counts;
  std::int32_t mask_words = ceil_div(vocabulary, 32);
  std::vector<std::uint32_t> masks;

  sampling_case(std::vector<float> values, std::int32_t size, std::span<const filters> choices)
      : vocabulary(size), logits(std::move(values)), counts(logits.size()) {
    const auto count = static_cast<std::int32_t>(logits.size() / vocabulary);
    for (std::int32_t row = 0; row < count; ++row) {
      const auto& choice = choices[row % choices.size()];
      rows.push_back({seat_id(count - 1 - row), row / 7, static_cast<std::uint64_t>(row % 7),
                      choice.temperature, choice.top_k, choice.top_p, choice.min_p, false, 0, 0, 1,
                      0, 0});
    }
  }

  std::span<float> logits_of(std::size_t row) {
    return std::span(logits).subspan(row * vocabulary, vocabulary);
  }

  std::span<std::uint32_t> counts_of(std::size_t row) {
    return std::span(counts).subspan(std::int64_t{rows[row].seat.value()} * vocabulary, vocabulary);
  }

  std::vector<double> distribution(std::size_t row) {
    std::vector<float> allowed(logits_of(row).begin(), logits_of(row).end());
    for (std::int32_t token = 0; rows[row].mask != no_mask && token < vocabulary; ++token) {
      if (!std::bitset<32>(masks[rows[row].mask * mask_words + token / 32])[token % 32]) {
        allowed[token] = -infinity;
      }
    }
    return reference::token_distribution(allowed, rows[row], counts_of(row), biases);
  }

  /// Also checks what the seats get, and leaves `counts` as the device has.
  std::vector<token_id> draw(backend& device) {
    device.reserve_sampling(vocabulary);
    const padded_matrix<float> values(device, logits, vocabulary);
    const padded_matrix<std::uint32_t> token_counts(device, counts, vocabulary);
    const device_table<sampler_row> table(device, rows);
    const device_array<logit_bias> bias_table(device, biases);
    const device_array<std::uint32_t> mask_table(device, masks);
    const device_array<token_id> tokens(device, std::ssize(rows));
    const device_array<seat_state> seats(device, std::ssize(rows));
    device.sample({tokens.data(), values.view(), table.view(), bias_table.data(), seats.data(),
                   token_counts.view(), mask_table.as_matrix(mask_words)});
    auto drawn = tokens.download();
    std::vector<token_id> of_seat(rows.size());
    for (std::size_t row = 0; row < rows.size(); ++row) {
      of_seat[rows[row].seat.value()] = std::max(drawn[row], 0);
      if (rows[row].has_penalties && drawn[row] != no_token) {
        ++counts_of(row)[drawn[row]];
      }
    }
    BOOST_TEST(std::ranges::equal(seats.download(), of_seat, {},
                                  [](const seat_state& seat) { return seat.tokens[0]; }));
    BOOST_TEST((token_counts.download() == counts));
    return drawn;
  }

  void check_against_reference(backend& device) {
    std::vector<token_id> expected(rows.size());
    for_each_in_parallel(static_cast<std::int32_t>(rows.size()), [&](std::int32_t row) {
      expected[row] = reference::noisiest_token(distribution(row), rows[row]);
    });
    BOOST_TEST(draw(device) == expected, boost::test_tools::per_element());
  }
};

sampling_case random_case(std::int32_t rows, std::int32_t vocabulary, float mean = 0) {
  return {random_floats(vocabulary, std::int64_t{rows} * vocabulary, 3, mean), vocabulary,
          varied_filters};
}

std::vector<float> repeat(const std::vector<float>& row, std::int32_t times) {
  std::vector<float> rows;
  for (std::int32_t time = 0; time < times; ++time) {
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

struct scores {
  std::vector<float> logprobs;
  std::vector<token_logprob> top;
};

scores score(backend& device, const std::vector<float>& logits, const std::vector<token_id>& tokens,
             std::int32_t alternatives) {
  const auto rows = static_cast<std::int32_t>(tokens.size());
  const auto vocabulary = static_cast<std::int32_t>(logits.size() / rows);
  device.reserve_sampling(vocabulary);
  const padded_matrix<float> values(device, logits, vocabulary);
  const device_array<token_id> scored(device, tokens);
  const device_array<float> logprobs(device, rows);
  const device_array<token_logprob> top(device, std::int64_t{rows} * alternatives);
  device.score({logprobs.data(),
                {top.data(), rows, alternatives, alternatives},
                values.view(),
                scored.data()});
  return {logprobs.download(), top.download()};
}

void check_scores(backend& device, std::int32_t rows, std::int32_t vocabulary,
                  std::int32_t alternatives) {
  auto logits = random_floats(5, std::int64_t{rows} * vocabulary, 4, 100);
  for (auto& logit : logits) {
    logit = std::round(logit * 8) / 8;  // Makes ties.
  }
  std::vector<token_id> tokens(rows);
  for (std::int32_t row = 0; row < rows; ++row) {
    tokens[row] = (vocabulary - 1 + row * 7919) % vocabulary;
  }
  const auto actual = score(device, logits, tokens, alternatives);
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto expected =
        reference::log_softmax(std::span(logits).subspan(row * vocabulary, vocabulary));
    const auto order = reference::ranking(expected);
    BOOST_TEST_REQUIRE(std::abs(actual.logprobs[row] - expected[tokens[row]]) < 1e-5);
    for (std::int32_t rank = 0; rank < alternatives; ++rank) {
      const auto& entry = actual.top[row * alternatives + rank];
      BOOST_TEST_REQUIRE(entry.token == order[rank]);
      BOOST_TEST_REQUIRE(std::abs(entry.logprob - expected[entry.token]) < 1e-5);
      BOOST_TEST_REQUIRE((entry.token != tokens[row] || entry.logprob == actual.logprobs[row]));
    }
  }
}

}  // namespace

TROUPE_DEVICE_CASE(draws_equal_those_of_a_sorting_sampler) {
  const auto device = make_backend(limits);
  random_case(11, 1).check_against_reference(*device);
  random_case(110, 301).check_against_reference(*device);
  random_case(22, 9001, -50).check_against_reference(*device);
}

TROUPE_GPU_CASE(large_vocabulary) {
  const auto device = make_backend(limits);
  random_case(55, 163840).check_against_reference(*device);
  check_scores(*device, 20, 163840, 20);
}

TROUPE_DEVICE_CASE(draws_follow_the_filtered_distribution) {
  constexpr std::int32_t vocabulary = 120;
  constexpr double most_deviations = 4;
  const auto device = make_backend(limits);
  const auto logits = repeat(random_floats(1, vocabulary, 2), 1100);
  for (const auto& choice : varied_filters) {
    sampling_case draws(logits, vocabulary, {&choice, 1});
    BOOST_TEST(reference::misfit(draws.distribution(0), draws.draw(*device)) < most_deviations,
               "filters " << &choice - varied_filters);
  }
}

TROUPE_DEVICE_CASE(filters_keep_ties_and_greedy_takes_the_first) {
  constexpr std::int32_t vocabulary = 4200;
  const auto device = make_backend(limits);
  std::vector<float> row(vocabulary, -0.5F);
  row[4100] = row[300] = 0.0F;
  row[17] = -0.0F;
  const auto logits = repeat(row, 30);
  for (const filters choice : {greedy, filters{.top_k = 2}, filters{.top_p = 1e-4F}}) {
    auto drawn = sampling_case(logits, vocabulary, {&choice, 1}).draw(*device);
    std::sort(drawn.begin(), drawn.end());
    drawn.erase(std::unique(drawn.begin(), drawn.end()), drawn.end());
    const auto tied = choice.temperature == 0 ? std::vector{17} : std::vector{17, 300, 4100};
    BOOST_TEST(drawn == tied, boost::test_tools::per_element());
  }
}

TROUPE_DEVICE_CASE(penalties_and_biases_apply_before_the_filters) {
  constexpr std::int32_t vocabulary = 5000;
  const auto device = make_backend(limits);
  for (const float mean : {0.0F, -20.0F}) {
    auto draws = random_case(33, vocabulary, mean);
    for (std::size_t at = 0; at < draws.counts.size(); ++at) {
      draws.counts[at] = at % 3 | (at % 7 < 3 ? in_prompt_flag : 0);
    }
    for (std::size_t index = 0; index < draws.rows.size(); ++index) {
      auto& row = draws.rows[index];
      row.has_penalties = index % 3 != 0;
      row.frequency_penalty = -0.7F;
      row.presence_penalty = 0.9F;
      row.repetition_penalty = 1.1F;
      row.first_bias = static_cast<std::int32_t>(draws.biases.size());
      row.biases = index % 2 == 0 ? max_logit_biases : 0;
      for (std::int32_t at = 0; at < row.biases; ++at) {
        draws.biases.push_back({at * 13 % vocabulary, at % 2 == 0 ? -infinity : 2.5F});
      }
    }
    draws.check_against_reference(*device);
    draws.check_against_reference(*device);
  }
}

TROUPE_DEVICE_CASE(banned_tokens_are_not_drawn_even_if_too_few_are_left) {
  const auto device = make_backend(limits);
  auto draws = random_case(22, 10);
  for (token_id token = 0; token < 10; ++token) {
    draws.biases.push_back({token, -infinity});
  }
  for (auto& row : draws.rows) {
    row.biases = 9;
  }
  draws.rows.back().biases = 10;
  std::vector<token_id> expected(22, 9);
  expected.back() = no_token;
  BOOST_TEST(draws.draw(*device) == expected, boost::test_tools::per_element());
}

TROUPE_DEVICE_CASE(masks_apply_before_the_filters_and_to_their_rows_only) {
  const auto device = make_backend(limits);
  auto draws = random_case(33, 9001);
  draws.biases = {{7, 100}};
  for (std::int32_t index = 32, mask = 0; index >= 0; --index) {
    draws.rows[index].biases = index % 2;
    draws.rows[index].mask = index % 3 == 0 ? no_mask : mask++;
  }
  for (std::int32_t word = 0; word < 22 * draws.mask_words; ++word) {
    draws.masks.push_back(random_bits(1, word) & random_bits(2, word) & random_bits(3, word));
  }
  draws.check_against_reference(*device);
}

TROUPE_DEVICE_CASE(a_mask_hides_no_nan_and_an_empty_one_gives_no_token) {
  const auto device = make_backend(limits);
  auto draws = random_case(3, 40);
  draws.masks = {0, 1U << 7U, 0, ~0U << 8U};  // Token 39, and only tokens that do not exist.
  draws.rows[0].mask = draws.rows[1].mask = 0;
  draws.rows[2].mask = 1;
  draws.logits_of(1)[5] = std::nanf("");
  BOOST_TEST(draws.draw(*device) == (std::vector{39, no_token, no_token}),
             boost::test_tools::per_element());
}

TROUPE_DEVICE_CASE(logits_that_are_not_finite_spoil_only_their_row) {
  const auto device = make_backend(limits);
  auto draws = random_case(5, 5000);
  auto expected = draws.draw(*device);
  draws.logits_of(0)[4999] = std::nanf("");
  draws.logits_of(1)[0] = infinity;
  draws.logits_of(2)[77] = -infinity;
  draws.rows[1].has_penalties = true;
  draws.counts_of(1)[0] = 1;
  std::fill_n(expected.begin(), 3, no_token);
  BOOST_TEST(draws.draw(*device) == expected, boost::test_tools::per_element());

  const auto actual = score(*device, draws.logits, {1, 1, 1, no_token, 1}, 2);
  for (std::size_t row = 0; row < 5; ++row) {
    BOOST_TEST(std::isnan(actual.logprobs[row]) == (row < 4));
    BOOST_TEST(std::isnan(actual.top[2 * row + 1].logprob) == (row < 3));
  }
}

TROUPE_DEVICE_CASE(scores_are_the_log_softmax) {
  const auto device = make_backend(limits);
  check_scores(*device, 520, 5, 5);
  check_scores(*device, 3, 301, 0);
  check_scores(*device, 2, 9001, max_top_logprobs);
}

}  // namespace troupe::testing
