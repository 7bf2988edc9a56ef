// What each tenant and each request holds, and whose turn is next.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "troupe/actors/scheduler/scheduled_sequence.hpp"

namespace troupe::scheduling {

struct account {
  std::int64_t sequences = 0;      ///< Running or not.
  std::int64_t prompt_tokens = 0;  ///< Each prompt counts once, however many samples it has.
  std::int64_t running = 0;
  std::int64_t memory = 0;  ///< Of the running ones, in tokens of KV, when it was last needed.
};

struct group_account;

/// Groups go by fewest seats, and sequences by earliest deadline.
struct turn_order {
  bool operator()(const scheduled_sequence* left, const scheduled_sequence* right) const;
  bool operator()(const group_account* left, const group_account* right) const;
};

/// Whether the submission named a group, then that group, or else its first sequence.
using group_key = std::pair<bool, std::uint64_t>;

/// One request as its client sees it: all samples of all prompts of a batch.
struct group_account : account {
  tenant_account* tenant = nullptr;
  group_key key;
  std::int64_t next_start = 0;  ///< Where the deadline of its next prompt is counted from.
  std::set<scheduled_sequence*, turn_order> waiting;
};

struct tenant_account : account {
  std::int64_t clock = 0;       ///< Counts the prefill that it has been served.
  std::uint64_t last_turn = 0;  ///< The step at which a seat was last lent to it.
  std::int64_t seated_groups = 0;
  std::map<group_key, group_account> groups;
  std::set<group_account*, turn_order> waiting;  ///< The groups that have a sequence waiting.
};

/// A free seat goes to the tenant with the fewest, and there to the group with the fewest. Prefill
/// goes to the tenant that has had the least, and there by deadline: the tenant's clock at the
/// submission plus a multiple of the tokens to compute. So short and cached prompts overtake long
/// and cold ones, but each only for a bounded amount of work.
class fair_queue {
public:
  /// How many tokens of others may pass a prompt for each token that it has to compute.
  static constexpr std::int64_t patience = 4;
  /// What an admission adds to the clock, so that fully cached prompts cannot pass without end.
  static constexpr std::int64_t admission_ticks = 256;

  /// Whether `spec`'s tenant may add `amount` to a `measure` of which all may hold `limit`. One
  /// that finds the limit reached by others still gets its equal part, on top.
  bool has_room(const sequence_spec& spec, std::int64_t account::*measure, std::int64_t amount,
                std::int64_t limit) const;
  /// Counts the request's samples, until each is passed to `close`.
  std::shared_ptr<submission> open(sequence_spec submitted, sequence_id first_id,
                                   std::int64_t samples);
  void close(const scheduled_sequence& sequence);

  void enqueue(scheduled_sequence& sequence, std::int32_t expected_hit);
  /// Returns whether it was waiting.
  bool dequeue(scheduled_sequence& sequence);
  void take_seat(scheduled_sequence& sequence);
  void leave_seat(scheduled_sequence& sequence);
  void charge_prefill(const scheduled_sequence& sequence, std::int64_t tokens);

  std::int64_t waiting() const { return waiting_; }
  /// The `count` waiting sequences that would get the next seats, in that order.
  std::vector<scheduled_sequence*> next(std::int64_t count) const;
  /// The first waiting sequence of each tenant that may be owed a seat, the poorest tenant's first.
  std::vector<scheduled_sequence*> claimants() const;
  /// Of the groups without a seat, the one that has waited longest, taking tenants in rotation.
  scheduled_sequence* longest_unseated() const;

private:
  void add_seats(scheduled_sequence& sequence, std::int32_t count);

  std::map<std::string, tenant_account> tenants_;  ///< Only those that have a sequence.
  account total_;
  std::int64_t waiting_ = 0;
  /// The clock of the tenant that prefill last went to. One that was idle catches up to this, so
  /// that idleness earns no credit.
  std::int64_t least_clock_ = 0;
};

/// Whether `left` is served first when both have prompt tokens to compute.
bool prefills_first(const scheduled_sequence* left, const scheduled_sequence* right);

}  // namespace troupe::scheduling
