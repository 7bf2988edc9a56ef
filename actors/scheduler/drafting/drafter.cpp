#include "troupe/actors/scheduler/drafting/drafter.hpp"

#include <algorithm>
#include <numeric>

namespace troupe::scheduling {
namespace {

/// Prompt tokens that one plan may index, which takes about 0.1 ms.
constexpr std::int32_t most_skimmed_tokens = 1 << 14;
constexpr float least_chance = 0.1F;
/// Times are noisy, so drafts must promise this much more than a plain step.
constexpr double least_gain = 1.04;
/// The device idles while a step is planned from the last one's result. This is well above that.
constexpr double least_saving_us = 2000;

/// What a sequence's record with the head loses in each step, so that a bad stretch is forgotten.
constexpr float head_fading = 1.0F / 128;
/// Only a trial shows how good the head is, so one that fails still gets this share of the time.
constexpr double head_probe_share = 0.002;
/// The head's drafts take time to make, so it is compared with a guess by its first few.
constexpr std::size_t usual_head_drafts = 3;

float expected_tokens(std::span<const float> chances, std::size_t most = max_drafts) {
  chances = chances.first(std::min(chances.size(), most));
  return std::accumulate(chances.begin(), chances.end(), 0.0F);
}

bool is_from_head(const guess& offer) {
  return !offer.tokens.empty() && offer.tokens.front() == head_draft;
}

/// The part of `ahead` that a step can verify. The step in flight draws its first tokens: those of
/// its own drafts that agree, and one more. All of them must be right for a draft to count.
guess drafts_within(const guess& ahead, const scheduled_sequence& sequence, std::int32_t most) {
  std::size_t first = 0;
  if (sequence.steps_in_flight > 0) {
    const auto agrees = [](token_id draft, token_id token) {
      return draft == token || draft == head_draft;
    };
    const auto& in_flight = sequence.drafting.drafts;
    first = std::ranges::mismatch(in_flight, ahead.tokens, agrees).in1 - in_flight.begin() + 1;
  }
  guess offer;
  float chance = 1;
  for (std::size_t at = 0; at < std::min(ahead.tokens.size(), first + most); ++at) {
    if (std::ranges::binary_search(sequence.spec().stop_tokens, ahead.tokens[at])) {
      break;
    }
    chance *= ahead.chances[at];
    if (at >= first) {
      offer.tokens.push_back(ahead.tokens[at]);
      offer.chances.push_back(chance);
    }
  }
  return offer;
}

/// Its chances stay above 0, so that it can be probed or forced.
guess head_offer(float rate, std::int32_t most) {
  guess offer{std::vector(most, head_draft), std::vector(most, std::max(rate, least_chance / 2))};
  std::partial_sum(offer.chances.begin(), offer.chances.end(), offer.chances.begin(),
                   std::multiplies());
  return offer;
}

struct candidate {
  float chance;
  std::size_t offer;
};

/// Likeliest first. An offer's drafts keep their order.
std::vector<candidate> rank(std::span<const guess> offers, float least) {
  std::vector<candidate> ranked;
  for (std::size_t index = 0; index < offers.size(); ++index) {
    for (const float chance : offers[index].chances) {
      if (chance >= least) {
        ranked.push_back({chance, index});
      }
    }
  }
  std::ranges::stable_sort(ranked, std::greater(), &candidate::chance);
  return ranked;
}

}  // namespace

drafter::drafter(const engine_options& options)
    : is_on_(!options.disable_speculation),
      drafts_from_text_(options.drafts_from_text()),
      keeps_replies_(drafts_from_text_ && !options.disable_radix_cache),
      fixed_count_(options.speculative_num_steps) {}

void drafter::choose(std::span<scheduled_sequence* const> decodes, std::uint64_t step,
                     std::int32_t most_tokens) {
  doubt_ = 0;
  if (!is_on_ || decodes.empty()) {
    return;
  }
  std::int32_t skim_budget = most_skimmed_tokens;
  std::vector<guess> offers;
  offers.reserve(decodes.size());
  step_size plain;
  for (scheduled_sequence* sequence : decodes) {
    offers.push_back(offer_for(*sequence, skim_budget));
    plain.add_sequence(sequence->planned, sequence->spec().masked);
  }
  auto counts = choose_counts(offers, plain, most_tokens);
  if (const auto head = std::ranges::find_if(offers, is_from_head);
      head != offers.end() && most_tokens > 0 && std::ranges::max(counts) == 0 &&
      is_time_to_probe_head(plain)) {
    counts[head - offers.begin()] = 1;
    steps_without_head_ = 0;
  }
  for (std::size_t index = 0; index < decodes.size(); ++index) {
    // Masked sequences draft only behind a step in flight, so they must not be made to wait.
    if (counts[index] > 0 && !is_from_head(offers[index]) && !plain.is_masked && !fixed_count_) {
      doubt_ += (1.0 - offers[index].chances[counts[index] - 1]) / plain.sequences;
    }
    offers[index].tokens.resize(counts[index]);
    decodes[index]->drafting.drafts = std::move(offers[index].tokens);
    decodes[index]->drafting.step = step;
  }
}

bool drafter::should_await_result(std::int64_t step_us) const {
  return doubt_ * static_cast<double>(step_us) > least_saving_us;
}

bool drafter::is_time_to_probe_head(step_size plain) {
  plain.drafts = plain.head_rounds = 1;
  return ++steps_without_head_ * head_probe_share >=
         std::max(costs_.slowdown(plain), least_gain) - 1;
}

void drafter::observe_head(draft_state& state, std::int32_t drafted, std::int32_t accepted) {
  steps_without_head_ = 0;
  head_odds_.observe(state.head, drafted, accepted);
}

void drafter::observe_forced(scheduled_sequence& sequence, std::span<const token_id> drawn) {
  if (sequence.mask) {
    const auto& forced = sequence.mask->forced;
    forced_odds_.observe(sequence.drafting.forced, std::min(std::ssize(forced), std::ssize(drawn)),
                         std::ranges::mismatch(forced, drawn).in1 - forced.begin());
  }
}

void drafter::remember_reply(const scheduled_sequence& sequence) {
  if (keeps_replies_ && std::ssize(sequence.generated) > token_window::shortest_match) {
    replies_.add(sequence.spec(), sequence.generated);
  }
}

/// Returns whether the guesser has read all that is known. A long prompt takes several steps.
bool drafter::catch_up(scheduled_sequence& sequence, std::int32_t& skim_budget) {
  draft_state& state = sequence.drafting;
  if (!state.guesser) {
    state.guesser.emplace(keeps_replies_ ? replies_.of(sequence.spec().owner) : nullptr);
    state.read = static_cast<std::int32_t>(
        std::max<std::int64_t>(sequence.known() - token_window::capacity, 0));
  }
  while (state.read < sequence.prefill_tokens && skim_budget > 0) {
    const auto rest = state.read < sequence.prompt_tokens
                          ? std::span(sequence.spec().prompt).subspan(state.read)
                          : std::span<const token_id>(sequence.generated)
                                .subspan(state.read - sequence.prompt_tokens);
    const auto count = std::min(static_cast<std::int32_t>(rest.size()), skim_budget);
    state.guesser->skim(rest.first(count));
    state.read += count;
    skim_budget -= count;
  }
  for (; state.read >= sequence.prefill_tokens && state.read < sequence.known(); ++state.read) {
    state.guesser->read(sequence.generated[state.read - sequence.prompt_tokens], odds_);
  }
  return state.read == sequence.known();
}

// A masked sequence's drafts reach its grammar with the output of the step before, so there must be
// such a step. The head's are made too late for that.
guess drafter::offer_for(scheduled_sequence& sequence, std::int32_t& skim_budget) {
  const sequence_spec& spec = sequence.spec();
  draft_state& state = sequence.drafting;
  const bool has_caught_up = drafts_from_text_ && catch_up(sequence, skim_budget);
  if (spec.masked && sequence.steps_in_flight == 0) {
    return {};
  }
  // The decode's own token is at `planned`, and a chain draws one more than its drafts.
  const std::int32_t draws_left = sequence.prompt_tokens + spec.max_tokens - (sequence.planned + 1);
  const std::int32_t most = std::clamp(draws_left - 1, 0, fixed_count_.value_or(max_drafts));
  guess offer;
  if (has_caught_up) {
    offer = drafts_within(state.guesser->next(max_chain_tokens + most, odds_), sequence, most);
  }
  const auto prefer = [&](guess other, std::size_t compared) {
    if (expected_tokens(other.chances, compared) > expected_tokens(offer.chances)) {
      offer = std::move(other);
    }
  };
  if (sequence.mask) {
    const auto& forced = sequence.mask->forced;
    const guess ahead{forced, std::vector(forced.size(), forced_odds_.of(state.forced))};
    prefer(drafts_within(ahead, sequence, most), max_drafts);
  }
  if (has_head_ && !spec.masked) {
    state.head.fade(head_fading);
    prefer(head_offer(head_odds_.of(state.head), most), usual_head_drafts);
  }
  return offer;
}

/// Takes drafts in the order of their chances, up to where tokens for time are most.
std::vector<std::int32_t> drafter::choose_counts(std::span<const guess> offers, step_size size,
                                                 std::int32_t most_tokens) const {
  std::vector<std::int32_t> counts(offers.size());
  if (!fixed_count_ && !costs_.knows_plain_step(size)) {
    return counts;
  }
  const auto ranked = rank(offers, fixed_count_ ? 0 : least_chance);
  std::int32_t chains = 0;
  double tokens = size.sequences;
  double best_speed = least_gain * tokens;
  std::int32_t best_drafts = 0;
  for (const auto& [chance, offer] : ranked) {
    chains += ++counts[offer] == 1 ? 1 : 0;
    if (++size.drafts > most_tokens || chains + size.drafts > max_batch_chain_tokens) {
      break;
    }
    size.head_rounds = std::max(size.head_rounds, is_from_head(offers[offer]) ? counts[offer] : 0);
    tokens += chance;
    if (const double speed = tokens / costs_.slowdown(size); fixed_count_ || speed > best_speed) {
      best_speed = speed;
      best_drafts = size.drafts;
    }
  }
  std::ranges::fill(counts, 0);
  for (const candidate& taken : std::span(ranked).first(best_drafts)) {
    ++counts[taken.offer];
  }
  return counts;
}

}  // namespace troupe::scheduling
