#include "troupe/actors/scheduler/drafting/earlier_replies.hpp"

#include <algorithm>

namespace troupe::scheduling {
namespace {

/// So much of its prompt's end is kept with a reply, that the reply's start can be matched.
constexpr std::size_t lead_in_tokens = 8;

}  // namespace

std::shared_ptr<token_window> earlier_replies::of(const cache_namespace& owner) {
  const auto found = std::ranges::find(
      windows_, owner, [](const auto& entry) -> const auto& { return entry.first; });
  if (found != windows_.end()) {
    windows_.splice(windows_.begin(), windows_, found);
  } else {
    windows_.emplace_front(owner, std::make_shared<token_window>());
    windows_.resize(std::min(windows_.size(), most_owners));
  }
  return windows_.front().second;
}

void earlier_replies::add(const sequence_spec& spec, std::span<const token_id> reply) {
  token_window& window = *of(spec.owner);
  const auto lead_in = std::span(spec.prompt).last(std::min(spec.prompt.size(), lead_in_tokens));
  for (const auto part : {lead_in, reply}) {
    std::ranges::for_each(part, [&](token_id token) { window.append(token); });
  }
  window.append(suffix_guesser::separator);
}

}  // namespace troupe::scheduling
