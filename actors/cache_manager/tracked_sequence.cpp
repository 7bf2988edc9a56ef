#include "troupe/actors/cache_manager/tracked_sequence.hpp"

#include <algorithm>

namespace troupe::cache {

tracked_sequence::tracked_sequence(arrival arrived)
    : spec(std::move(arrived)), prefill_tokens(static_cast<std::int32_t>(spec.tokens.size())) {
  TROUPE_ENSURE(0 < spec.prompt_tokens && spec.prompt_tokens <= prefill_tokens);
}

std::span<const token_id> tracked_sequence::first(std::int32_t count) const {
  TROUPE_ENSURE(count <= std::ssize(spec.tokens));
  return std::span(spec.tokens).first(count);
}

std::span<const token_id> tracked_sequence::reusable() const {
  return first(std::min(prefill_tokens - 1, spec.score_from.value_or(prefill_tokens)));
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
  seat_setup setup = spec.sampler;
  setup.seat = seat;
  if (setup.sampling.has_penalties()) {
    setup.history = spec.tokens;
  }
  return setup;
}

batch_sequence tracked_sequence::next_share(std::int32_t length) const {
  const std::int32_t end = computed + length;
  const auto tokens = spec.tokens.begin();
  batch_sequence share{.id = spec.id,
                       .seat = seat,
                       .position = computed,
                       .sample = spec.max_tokens > 0 && end >= prefill_tokens};
  if (end <= std::ssize(spec.tokens)) {
    share.tokens.assign(tokens + computed, tokens + end);
  } else {
    TROUPE_ENSURE(length == 1 && computed == std::ssize(spec.tokens));  // The device has it.
  }
  if (spec.score_from) {
    const std::int32_t from = std::max(*spec.score_from, computed);
    const std::int32_t to = std::min(end, spec.prompt_tokens - 1);
    if (from < to) {
      share.scored_from = from - computed;
      share.scored_tokens.assign(tokens + from + 1, tokens + to + 1);
    }
  }
  return share;
}

}  // namespace troupe::cache
