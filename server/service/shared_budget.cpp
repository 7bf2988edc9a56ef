#include "troupe/server/service/shared_budget.hpp"

#include <algorithm>
#include <utility>

namespace troupe::server {
namespace {

/// Clients without a key have a reserve too, for probes and for the admin.
std::int64_t reserve_for_each(std::int64_t limit, std::size_t keys) {
  const auto tenants = static_cast<std::int64_t>(keys) + 1;
  return keys > 1 ? std::min((limit / 2 + tenants - 1) / tenants, limit / tenants) : 0;
}

}  // namespace

shared_budget::shared_budget(std::int64_t limit, std::size_t keys, std::int64_t always_granted)
    : limit_(limit),
      always_granted_(always_granted),
      reserve_(reserve_for_each(limit, keys)),
      most_for_one_(limit - reserve_ * static_cast<std::int64_t>(keys)),
      held_(keys + 1),
      claimed_(reserve_ * std::ssize(held_)) {}

bool shared_budget::is_over_reserve(tenant_id tenant) const {
  const std::scoped_lock lock(mutex_);
  return held_.at(tenant) > reserve_;
}

bool shared_budget::take_shortage() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(shortage_, false);
}

bool shared_budget::fits(tenant_id tenant, std::int64_t more) const {
  const auto held = held_.at(tenant);
  return held + more <= reserve_ || claimed_ - std::max(held, reserve_) + held + more <= limit_;
}

bool lease::can_grow_by(std::int64_t amount) const {
  auto& budget = *budget_;
  const std::scoped_lock lock(budget.mutex_);
  const auto wanted = size_ + amount;
  const bool granted =
      amount <= 0 || wanted <= budget.always_granted_ || budget.fits(tenant_, amount) ||
      (wanted > budget.most_for_one_ && budget.total_ - size_ <= budget.limit_ / 2);
  budget.shortage_ |= !granted;
  return granted;
}

void lease::add(std::int64_t amount) {
  auto& budget = *budget_;
  const std::scoped_lock lock(budget.mutex_);
  auto& held = budget.held_[tenant_];
  budget.claimed_ += std::max(held + amount, budget.reserve_) - std::max(held, budget.reserve_);
  budget.total_ += amount;
  held += amount;
  size_ += amount;
}

bool lease::resize(std::int64_t size) {
  const bool granted = can_grow_by(size - size_);
  if (granted) {
    add(size - size_);
  }
  return granted;
}

bool lease::is_budget_spent() const {
  const std::scoped_lock lock(budget_->mutex_);
  return !budget_->fits(tenant_, 1);
}

}  // namespace troupe::server
