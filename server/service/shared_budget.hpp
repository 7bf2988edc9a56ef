// A limit that all tenants draw on, such as bytes or connections.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "troupe/server/service/tenant.hpp"

namespace troupe::server {

/// With several keys, half of the limit is split into equal reserves, one for each tenant, and the
/// other half goes to whoever comes first. So no key can lock another out, and nothing has to be
/// taken back.
class shared_budget {
public:
  /// A lease of up to `always_granted` is counted, but never refused.
  shared_budget(std::int64_t limit, std::size_t keys, std::int64_t always_granted = 0);

  bool is_over_reserve(tenant_id tenant) const;
  /// Whether a lease has been refused since the last call.
  bool take_shortage();

private:
  friend class lease;

  /// Needs `mutex_`.
  bool fits(tenant_id tenant, std::int64_t more) const;

  const std::int64_t limit_;
  const std::int64_t always_granted_;
  const std::int64_t reserve_;
  const std::int64_t most_for_one_;  ///< The limit, less the other tenants' reserves.

  mutable std::mutex mutex_;
  std::vector<std::int64_t> held_;  ///< By tenant.
  std::int64_t total_ = 0;
  std::int64_t claimed_;  ///< `total_` and the unused part of every reserve.
  bool shortage_ = false;
};

/// What one request or connection holds of a budget. It may be destroyed on any thread.
class lease {
public:
  lease(std::shared_ptr<shared_budget> budget, tenant_id tenant)
      : budget_(std::move(budget)), tenant_(tenant) {}
  lease(const lease&) = delete;
  lease& operator=(const lease&) = delete;
  ~lease() { add(-size_); }

  /// A lease that is too large for a tenant's part may still grow while others hold at most half of
  /// the limit. Otherwise its request could never be served.
  bool can_grow_by(std::int64_t amount) const;
  /// Counts `amount`, which may be negative, whether it fits or not.
  void add(std::int64_t amount);
  /// Returns false, and changes nothing, if there is no room.
  bool resize(std::int64_t size);

  /// Whether the tenant holds all that it may, so that only the smallest leases are granted.
  bool is_budget_spent() const;
  std::int64_t size() const { return size_; }
  tenant_id tenant() const { return tenant_; }

private:
  std::shared_ptr<shared_budget> budget_;
  tenant_id tenant_;
  std::int64_t size_ = 0;
};

}  // namespace troupe::server
