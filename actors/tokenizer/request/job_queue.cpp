#include "troupe/actors/tokenizer/request/job_queue.hpp"

#include <algorithm>

namespace troupe::tokenizer {
namespace {

/// Moves the first entry to the end, or removes it if it has nothing left.
template <class Entry>
void end_turn(std::list<Entry>& entries, bool has_more) {
  has_more ? entries.splice(entries.end(), entries, entries.begin()) : entries.pop_front();
}

}  // namespace

std::size_t job_queue::count(const std::string& tenant) const {
  const auto found = std::ranges::find(tenants_, tenant, &tenant_jobs::name);
  return found == tenants_.end() ? 0 : found->count;
}

void job_queue::push(const job_owner& owner, job_id job) {
  auto tenant = std::ranges::find(tenants_, owner.tenant, &tenant_jobs::name);
  if (tenant == tenants_.end()) {
    tenant = tenants_.insert(tenant, {owner.tenant});
  }
  auto& groups = tenant->groups;
  auto group =
      owner.group ? std::ranges::find(groups, owner.group, &group_jobs::name) : groups.end();
  if (group == groups.end()) {
    group = groups.insert(group, {owner.group});
  }
  group->jobs.push_back(job);
  ++tenant->count;
}

job_id job_queue::pop() {
  auto& tenant = tenants_.front();
  auto& jobs = tenant.groups.front().jobs;
  const auto job = jobs.front();
  jobs.pop_front();
  end_turn(tenant.groups, !jobs.empty());
  end_turn(tenants_, --tenant.count > 0);
  return job;
}

void job_queue::erase(job_id job) {
  for (auto& tenant : tenants_) {
    for (auto& group : tenant.groups) {
      tenant.count -= group.jobs.remove(job);
    }
    tenant.groups.remove_if([](const group_jobs& group) { return group.jobs.empty(); });
  }
  tenants_.remove_if([](const tenant_jobs& tenant) { return tenant.count == 0; });
}

}  // namespace troupe::tokenizer
