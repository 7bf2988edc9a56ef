#include "troupe/actors/scheduler/drafting/earlier_replies.hpp"

#include <algorithm>
#include <map>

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
    make_room();
    windows_.emplace_front(owner, std::make_shared<token_window>());
  }
  return windows_.front().second;
}

void earlier_replies::make_room() {
  if (windows_.size() < most_owners) {
    return;
  }
  std::map<std::string_view, std::int32_t> salts;
  auto victim = windows_.begin();
  std::int32_t most = 0;
  for (auto entry = windows_.begin(); entry != windows_.end(); ++entry) {
    if (const std::int32_t count = ++salts[entry->first.tenant]; count >= most) {
      most = count;
      victim = entry;
    }
  }
  windows_.erase(victim);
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
