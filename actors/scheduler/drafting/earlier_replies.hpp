// The latest replies of each key and salt. Nobody drafts from another's, since speed would tell
// what they hold.
#pragma once

#include <list>
#include <memory>
#include <span>

#include "troupe/actors/scheduler/drafting/suffix_guesser.hpp"
#include "troupe/protocol/inner/sequence.hpp"

namespace troupe::scheduling {

class earlier_replies {
public:
  /// Beyond these, the key with the most salts forgets the one that it used longest ago.
  static constexpr std::size_t most_owners = 64;

  std::shared_ptr<token_window> of(const cache_namespace& owner);
  void add(const sequence_spec& spec, std::span<const token_id> reply);
  void clear() { windows_.clear(); }

private:
  void make_room();

  std::list<std::pair<cache_namespace, std::shared_ptr<token_window>>> windows_;  ///< Latest first.
};

}  // namespace troupe::scheduling
