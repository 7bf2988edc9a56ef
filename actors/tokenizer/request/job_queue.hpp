// The order in which waiting jobs get a helper.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>

namespace troupe::tokenizer {

using job_id = std::uint64_t;

/// As in `generate_request`.
struct job_owner {
  std::string tenant;
  std::optional<std::uint64_t> group;
};

/// Tenants take turns, and within a tenant its groups do. A group's jobs go in their order.
class job_queue {
public:
  bool empty() const { return tenants_.empty(); }
  std::size_t count(const std::string& tenant) const;

  void push(const job_owner& owner, job_id job);
  /// The queue must not be empty.
  job_id pop();
  /// A job that does not wait is ignored.
  void erase(job_id job);

private:
  struct group_jobs {
    std::optional<std::uint64_t> name;
    std::list<job_id> jobs;
  };

  struct tenant_jobs {
    std::string name;
    std::list<group_jobs> groups;
    std::size_t count = 0;
  };

  /// The first tenant's first group has the next turn. None is empty.
  std::list<tenant_jobs> tenants_;
};

}  // namespace troupe::tokenizer
