#pragma once

#include <deque>
#include <map>
#include <utility>

#include "troupe/server/service/tenant.hpp"

namespace troupe::server {

/// Tenants take turns. The items of one leave in the order in which they came.
template <class Item>
class fair_queue {
public:
  bool empty() const { return waiting_.empty(); }

  void push(tenant_id tenant, Item item) { waiting_[tenant].push_back(std::move(item)); }

  Item pop() {
    auto next = waiting_.upper_bound(last_served_);
    if (next == waiting_.end()) {
      next = waiting_.begin();
    }
    last_served_ = next->first;
    auto item = std::move(next->second.front());
    next->second.pop_front();
    if (next->second.empty()) {
      waiting_.erase(next);
    }
    return item;
  }

private:
  std::map<tenant_id, std::deque<Item>> waiting_;
  tenant_id last_served_ = keyless;
};

}  // namespace troupe::server
