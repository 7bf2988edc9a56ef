#include "troupe/actors/tokenizer/grammar_pool.hpp"

#include <chrono>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "troupe/actors/tokenizer/grammar/grammar_compiler.hpp"

namespace troupe::tokenizer {
namespace {

class grammar_shell {
public:
  grammar_shell(grammar_actor::pointer /*self*/, std::shared_ptr<grammar_process> process)
      : process_(std::move(process)) {}

  grammar_actor::behavior_type make_behavior() {
    return {[this](const grammar_work& work) { return process_->run(work); }};
  }

private:
  std::shared_ptr<grammar_process> process_;
};

bool asks_for_masks(const grammar_work& work) {
  return !work.started.empty() || !work.steps.empty();
}

bool is_empty(const grammar_work& work) {
  return !work.compile && !asks_for_masks(work) && work.ended.empty();
}

}  // namespace

bool grammar_pool::grammar_key::operator<(const grammar_key& other) const {
  const auto fields = [](const grammar_key& key) {
    static const output_grammar none;
    const auto& [answer, calls, is_one_call, tools, callable, thinking, budget] = *key.grammar;
    return std::tuple_cat(std::tuple(answer != nullptr, calls, is_one_call, thinking, budget),
                          std::tie(key.owner, answer ? *answer : none, tools, callable));
  };
  return fields(*this) < fields(other);
}

grammar_pool::grammar_pool(tokenizer_actor::pointer self, std::shared_ptr<fork_server> server,
                           std::size_t max_in_use, callbacks notify)
    : self_(self),
      server_(std::move(server)),
      max_in_use_(max_in_use),
      notify_(std::move(notify)) {}

grammar_pool::~grammar_pool() {
  while (!entries_.empty()) {
    discard(entries_.begin()->second);
  }
}

std::size_t grammar_pool::waiting(const std::string& tenant) const {
  const auto found = tenants_.find(tenant);
  return found == tenants_.end() ? 0 : found->second.waiting_requests;
}

void grammar_pool::open(request_id id, cache_namespace owner,
                        std::shared_ptr<const reply_grammar> grammar) {
  const grammar_key key{std::move(owner), std::move(grammar)};
  if (const auto known = entries_.find(key); known != entries_.end() &&
                                             known->second->users.empty() &&
                                             known->second->process->has_ended()) {
    discard(known->second);
  }
  tenant_load& tenant = tenants_[key.owner.tenant];
  auto& slot = entries_[key];
  if (!slot) {
    slot = tenant.unstarted.emplace_back(new entry{key});
  } else if (slot->users.empty()) {
    idle_.remove(slot);
    ++tenant.in_use;
  }
  requests_.emplace(id, slot);
  slot->users.insert(id);
  if (slot->is_compiled) {
    notify_.ready(id);
  } else {
    ++tenant.waiting_requests;
    start_waiting(key.owner.tenant);
  }
}

void grammar_pool::start(guided_request request) {
  const auto& grammar = requests_.at(request.id);
  grammar->unsent.started.push_back(std::move(request));
  send(grammar);
}

void grammar_pool::add_step(request_id id, guided_step step) {
  if (const auto found = requests_.find(id); found != requests_.end()) {
    found->second->unsent.steps.push_back(std::move(step));
    with_steps_.insert(found->second);
  }
}

void grammar_pool::send_steps() {
  for (const auto& grammar : std::exchange(with_steps_, {})) {
    send(grammar);
  }
}

void grammar_pool::close(request_id id) {
  const auto closed = requests_.extract(id);
  if (!closed) {
    return;
  }
  const entry_handle& grammar = closed.mapped();
  tenant_load& tenant = tenants_.at(grammar->key.owner.tenant);
  grammar->users.erase(id);
  if (grammar->is_compiled) {
    grammar->unsent.ended.push_back(id);
    send(grammar);
  } else {
    --tenant.waiting_requests;
  }
  if (!grammar->users.empty()) {
    return;
  }
  if (grammar->has_had_turn) {
    --tenant.in_use;
  } else {
    tenant.unstarted.remove(grammar);
  }
  // A mask that nobody waits for may take seconds, and would count against no tenant.
  const bool is_busy = grammar->fills_masks || asks_for_masks(grammar->unsent);
  if (grammar->is_compiled && grammar->process && !is_busy) {
    idle_.push_back(grammar);
    trim_idle();
  } else {
    discard(grammar);
  }
  start_waiting(grammar->key.owner.tenant);
}

/// Also forgets a tenant that has no request left.
void grammar_pool::start_waiting(const std::string& name) {
  const auto found = tenants_.find(name);
  tenant_load& tenant = found->second;
  std::vector<entry_handle> unlaunched;
  while (!tenant.unstarted.empty() && tenant.in_use < max_in_use_) {
    const auto grammar = std::move(tenant.unstarted.front());
    tenant.unstarted.pop_front();
    ++tenant.in_use;
    grammar->has_had_turn = true;
    if (!launch(grammar)) {
      unlaunched.push_back(grammar);
    }
  }
  if (tenant.in_use == 0) {
    tenants_.erase(found);
  }
  for (const auto& grammar : unlaunched) {
    fail(grammar, {errc::overloaded, "the system has no thread left for another grammar"});
  }
}

bool grammar_pool::launch(const entry_handle& grammar) {
  auto process = std::make_shared<grammar_process>(server_);
  try {
    std::thread([] {}).join();  // CAF would wait at its end for a thread that it failed to start.
    grammar->actor =
        compat::spawn<grammar_actor, grammar_shell, caf::detached>(self_->system(), process);
  } catch (const std::system_error&) {
    return false;
  }
  grammar->process = std::move(process);
  grammar->unsent.compile = grammar->key.grammar;
  send(grammar);
  return true;
}

/// Work that comes while the process is busy is gathered, and goes in one message.
void grammar_pool::send(const entry_handle& grammar) {
  if (!grammar->process || grammar->is_working || is_empty(grammar->unsent)) {
    return;
  }
  using clock = std::chrono::steady_clock;
  grammar->is_working = true;
  grammar->fills_masks = asks_for_masks(grammar->unsent);
  compat::request(self_, grammar->actor, std::exchange(grammar->unsent, {}))
      .then(
          [this, grammar, sent = clock::now()](grammar_result& result) {
            const auto delay =
                std::chrono::duration_cast<std::chrono::microseconds>(clock::now() - sent);
            on_result(grammar, std::move(result), delay.count());
          },
          [this, grammar](const caf::error& cause) { fail(grammar, from_caf_error(cause)); });
}

void grammar_pool::on_result(const entry_handle& grammar, grammar_result result,
                             std::int64_t delay_us) {
  if (result.error || !grammar->process) {
    fail(grammar, result.error.value_or(error()));
    return;
  }
  grammar->is_working = grammar->fills_masks = false;
  std::vector<sequence_id> stuck;
  std::erase_if(result.masks, [&](const next_mask& mask) {
    return mask.allowed.empty() && (stuck.push_back(mask.id), true);
  });
  if (!result.masks.empty()) {
    notify_.masks({std::move(result.masks), delay_us});
  }
  if (!std::exchange(grammar->is_compiled, true)) {
    tenants_.at(grammar->key.owner.tenant).waiting_requests -= grammar->users.size();
    for (const request_id id : std::set(grammar->users)) {
      notify_.ready(id);
    }
  }
  for (const sequence_id id : stuck) {
    notify_.stuck(id,
                  {errc::invalid_request, "the grammar has led the reply to where no token fits",
                   field_of(*grammar->key.grammar)});
  }
  send(grammar);
  if (result.memory_bytes) {
    grammar->memory_bytes = *result.memory_bytes;
    trim_idle();
  }
}

void grammar_pool::fail(const entry_handle& grammar, const error& cause) {
  discard(grammar);
  while (cause.code == errc::overloaded && !idle_.empty()) {
    discard(idle_.front());  // They hold threads, processes and sockets that a retry needs.
  }
  for (const request_id id : std::set(grammar->users)) {
    notify_.failed(id, cause);
  }
}

/// Its users stay until they are closed. A later request for the same grammar gets a new process.
void grammar_pool::discard(entry_handle grammar) {  // NOLINT(performance-unnecessary-value-param)
  if (const auto found = entries_.find(grammar->key);
      found != entries_.end() && found->second == grammar) {
    entries_.erase(found);
  }
  idle_.remove(grammar);
  if (const auto process = std::exchange(grammar->process, nullptr)) {
    process->stop();
    caf::anon_send_exit(std::exchange(grammar->actor, {}), caf::exit_reason::user_shutdown);
  }
}

void grammar_pool::trim_idle() {
  std::int64_t bytes = 0;
  for (const auto& grammar : idle_) {
    bytes += grammar->memory_bytes;
  }
  while (idle_.size() > max_idle_grammars || bytes > max_idle_bytes) {
    bytes -= idle_.front()->memory_bytes;
    discard(idle_.front());
  }
}

}  // namespace troupe::tokenizer
