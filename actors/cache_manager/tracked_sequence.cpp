#include "troupe/actors/cache_manager/tracked_sequence.hpp"

#include <algorithm>

namespace troupe::cache {

tracked_sequence::tracked_sequence(arrival arrived)
    : arrival(std::move(arrived)),
      prompt_tokens(static_cast<std::int32_t>(spec->prompt.size())),
      prefill_tokens(known()) {
  TROUPE_ENSURE(prompt_tokens > 0);
}

std::vector<token_id> tracked_sequence::copy(std::int32_t begin, std::int32_t end) const {
  TROUPE_ENSURE(begin <= end && end <= known());
  std::vector<token_id> tokens;
  tokens.reserve(end - begin);
  tokens.assign(spec->prompt.begin() + std::min(begin, prompt_tokens),
                spec->prompt.begin() + std::min(end, prompt_tokens));
  tokens.insert(tokens.end(), generated.begin() + std::max(begin - prompt_tokens, 0),
                generated.begin() + std::max(end - prompt_tokens, 0));
  return tokens;
}

std::int32_t tracked_sequence::reusable() const {
  return std::min(prefill_tokens - 1, score_from.value_or(prefill_tokens));
}

void tracked_sequence::share_at(std::int32_t length, std::int32_t slack) {
  const auto after = std::find_if(wishes.begin(), wishes.end(),
                                  [&](const auto& wish) { return wish.length > length; });
  const std::int32_t previous = after == wishes.begin() ? held.hit : std::prev(after)->length;
  if (after == wishes.begin() || length - previous > slack) {
    wishes.insert(after, {length, checkpoint_kind::shared, length - previous});
  } else {
    std::prev(after)->kind = checkpoint_kind::shared;
  }
}

seat_setup tracked_sequence::set_up_seat() const {
  seat_setup setup{.seat = seat,
                   .sampling = spec->sampling,
                   .output_logprobs = spec->logprobs.output,
                   .top_logprobs = spec->logprobs.top,
                   .stop_tokens = spec->stop_tokens,
                   .prompt_tokens = prompt_tokens};
  setup.sampling.seed = seed;
  if (spec->min_tokens > 0) {
    setup.banned_until = prompt_tokens + std::min(spec->min_tokens, spec->max_tokens);
  }
  if (setup.sampling.has_penalties()) {
    setup.history = copy(0, known());
  }
  return setup;
}

batch_sequence tracked_sequence::next_share(std::int32_t length,
                                            std::span<const token_id> drafts) const {
  const std::int32_t end = computed + length - static_cast<std::int32_t>(drafts.size());
  batch_sequence share{.id = id,
                       .seat = seat,
                       .position = computed,
                       .sample = spec->max_tokens > 0 && end >= prefill_tokens,
                       .drafts = {drafts.begin(), drafts.end()}};
  share.masked = share.sample && spec->masked;
  if (end <= known()) {
    share.tokens = copy(computed, end);
  } else {
    TROUPE_ENSURE(end == computed + 1);  // The device has that token.
  }
  if (score_from) {
    const std::int32_t from = std::max(*score_from, computed);
    const std::int32_t to = std::min(end, prompt_tokens - 1);
    if (from < to) {
      share.scored_from = from - computed;
      share.scored_tokens = copy(from + 1, to + 1);
    }
  }
  return share;
}

}  // namespace troupe::cache
