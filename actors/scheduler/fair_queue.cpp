#include "troupe/actors/scheduler/fair_queue.hpp"

#include <algorithm>
#include <tuple>

namespace troupe::scheduling {
namespace {

/// A waiting sequence, with the seats that its owner would hold by its turn and a tie-break.
struct ranked {
  std::int64_t seats = 0;
  std::int64_t time = 0;
  scheduled_sequence* sequence = nullptr;
};

void keep_first(std::vector<ranked>& entries, std::int64_t count) {
  const auto end = entries.begin() + std::min(count, std::ssize(entries));
  std::partial_sort(entries.begin(), end, entries.end(), [](const ranked& a, const ranked& b) {
    return std::tie(a.seats, a.time, a.sequence->id) < std::tie(b.seats, b.time, b.sequence->id);
  });
  entries.erase(end, entries.end());
}

std::vector<ranked> next_of(const tenant_account& tenant, std::int64_t count) {
  std::vector<ranked> entries;
  std::int64_t groups = 0;
  for (auto next = tenant.waiting.begin(); next != tenant.waiting.end() && groups++ < count;
       ++next) {
    const group_account& group = **next;
    std::int64_t ahead = 0;
    for (auto one = group.waiting.begin(); one != group.waiting.end() && ahead < count; ++one) {
      entries.push_back({group.running + ahead++, (*one)->deadline, *one});
    }
  }
  keep_first(entries, count);
  return entries;
}

/// Makes a change that may alter the group's place among its tenant's waiting groups.
template <class Change>
void reorder(group_account& group, Change change) {
  if (!group.waiting.empty()) {
    group.tenant->waiting.erase(&group);
  }
  change();
  if (!group.waiting.empty()) {
    group.tenant->waiting.insert(&group);
  }
}

}  // namespace

bool turn_order::operator()(const scheduled_sequence* left, const scheduled_sequence* right) const {
  return std::tie(left->deadline, left->id) < std::tie(right->deadline, right->id);
}

bool turn_order::operator()(const group_account* left, const group_account* right) const {
  return left->running != right->running ? left->running < right->running
                                         : (*this)(*left->waiting.begin(), *right->waiting.begin());
}

bool prefills_first(const scheduled_sequence* left, const scheduled_sequence* right) {
  return std::tie(left->tenant().clock, left->deadline, left->id) <
         std::tie(right->tenant().clock, right->deadline, right->id);
}

bool fair_queue::has_room(const sequence_spec& spec, std::int64_t account::*measure,
                          std::int64_t amount, std::int64_t limit) const {
  if (total_.*measure + amount <= limit) {
    return true;
  }
  const auto known = tenants_.find(spec.owner.tenant);
  if (known == tenants_.end()) {
    return amount <= limit / (std::ssize(tenants_) + 1);
  }
  const tenant_account& tenant = known->second;
  const std::int64_t part = limit / std::ssize(tenants_);
  const auto group = spec.group ? tenant.groups.find({true, *spec.group}) : tenant.groups.end();
  const bool is_new = group == tenant.groups.end();
  const std::int64_t group_part = part / (std::ssize(tenant.groups) + (is_new ? 1 : 0));
  // Requests within their own parts may take a tenant to twice its part, and no further.
  const bool group_has_room = (is_new ? 0 : group->second.*measure) + amount <= group_part;
  return tenant.*measure + amount <= (group_has_room ? 2 * part : part);
}

std::shared_ptr<submission> fair_queue::open(sequence_spec submitted, sequence_id first_id,
                                             std::int64_t samples) {
  auto spec = std::make_shared<const sequence_spec>(std::move(submitted));
  tenant_account& tenant = tenants_[spec->owner.tenant];
  const group_key key{spec->group.has_value(), spec->group.value_or(first_id.value())};
  group_account& group = tenant.groups[key];
  group.tenant = &tenant;
  group.key = key;
  for (account* holder : std::initializer_list<account*>{&total_, &tenant, &group}) {
    holder->sequences += samples;
    holder->prompt_tokens += std::ssize(spec->prompt);
  }
  // The prompts of a batch fall due one after another, like the parts of one long prompt.
  tenant.clock = std::max(tenant.clock, least_clock_);
  const std::int64_t start = std::max(tenant.clock, group.next_start);
  group.next_start = start + patience * std::ssize(spec->prompt);
  return std::make_shared<submission>(submission{.spec = std::move(spec),
                                                 .tenant = &tenant,
                                                 .group = &group,
                                                 .start = start,
                                                 .sequences = samples});
}

void fair_queue::close(const scheduled_sequence& sequence) {
  tenant_account& tenant = sequence.tenant();
  group_account& group = sequence.group();
  const bool is_last_sample = --sequence.request->sequences == 0;
  for (account* holder : std::initializer_list<account*>{&total_, &tenant, &group}) {
    --holder->sequences;
    holder->prompt_tokens -= is_last_sample ? sequence.prompt_tokens : 0;
  }
  if (tenant.sequences == 0) {
    tenants_.erase(sequence.spec().owner.tenant);
  } else if (group.sequences == 0) {
    tenant.groups.erase(tenant.groups.find(group.key));
  }
}

void fair_queue::enqueue(scheduled_sequence& sequence, std::int32_t expected_hit) {
  // A preempted sequence has had its wait, so it goes ahead of all that were submitted after it.
  const std::int32_t cold_tokens =
      sequence.cache.preemptions > 0 ? 0 : sequence.prefill_tokens - expected_hit;
  sequence.deadline = sequence.request->start + patience * cold_tokens;
  reorder(sequence.group(), [&] { sequence.group().waiting.insert(&sequence); });
  ++waiting_;
}

bool fair_queue::dequeue(scheduled_sequence& sequence) {
  group_account& group = sequence.group();
  if (!group.waiting.contains(&sequence)) {
    return false;
  }
  reorder(group, [&] { group.waiting.erase(&sequence); });
  --waiting_;
  return true;
}

void fair_queue::take_seat(scheduled_sequence& sequence) {
  add_seats(sequence, 1);
  charge_prefill(sequence, admission_ticks);
}

void fair_queue::leave_seat(scheduled_sequence& sequence) {
  add_seats(sequence, -1);
}

void fair_queue::add_seats(scheduled_sequence& sequence, std::int32_t count) {
  sequence.request->running += count;
  sequence.tenant().running += count;
  group_account& group = sequence.group();
  sequence.tenant().seated_groups += group.running == 0 || group.running + count == 0 ? count : 0;
  reorder(group, [&] { group.running += count; });
}

void fair_queue::charge_prefill(const scheduled_sequence& sequence, std::int64_t tokens) {
  std::int64_t& clock = sequence.tenant().clock;
  least_clock_ = std::max(least_clock_, clock);
  clock += tokens;
}

std::vector<scheduled_sequence*> fair_queue::next(std::int64_t count) const {
  std::vector<ranked> entries;
  for (const auto& [name, tenant] : tenants_) {
    std::int64_t seats = tenant.running;
    for (const ranked& entry : next_of(tenant, count)) {
      entries.push_back({seats++, tenant.clock, entry.sequence});
    }
  }
  keep_first(entries, count);
  std::vector<scheduled_sequence*> sequences(entries.size());
  std::ranges::transform(entries, sequences.begin(), &ranked::sequence);
  return sequences;
}

std::vector<scheduled_sequence*> fair_queue::claimants() const {
  std::int64_t most_seats = 0;
  for (const auto& [name, tenant] : tenants_) {
    most_seats = std::max(most_seats, tenant.running);
  }
  std::vector<scheduled_sequence*> sequences;
  for (const auto& [name, tenant] : tenants_) {
    const bool is_uneven = most_seats > tenant.running + 1 || tenant.running > tenant.seated_groups;
    if (is_uneven && !tenant.waiting.empty()) {
      sequences.push_back(*(*tenant.waiting.begin())->waiting.begin());
    }
  }
  std::ranges::stable_sort(sequences, {}, [](const auto* one) { return one->tenant().running; });
  return sequences;
}

scheduled_sequence* fair_queue::longest_unseated() const {
  const auto rank = [](const scheduled_sequence* one) {
    return std::tie(one->tenant().last_turn, one->since, one->id);
  };
  scheduled_sequence* longest = nullptr;
  for (const auto& [name, tenant] : tenants_) {
    for (const group_account* group : tenant.waiting) {
      scheduled_sequence* head = *group->waiting.begin();
      if (group->running == 0 && (longest == nullptr || rank(head) < rank(longest))) {
        longest = head;
      }
    }
  }
  return longest;
}

}  // namespace troupe::scheduling
