// The grammars that requests use or have lately used, each in its process.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

#include "troupe/actors/tokenizer/grammar/grammar_process.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe::tokenizer {

/// Waits for one process, on a thread of its own.
using grammar_actor = compat::typed_actor<caf::result<grammar_result>(grammar_work)>;

/// Part of the tokenizer actor: every callback runs in that actor. Requests with equal grammars in
/// one cache namespace share a process, which is kept for later ones.
class grammar_pool {
public:
  struct callbacks {
    std::function<void(request_id)> ready;
    std::function<void(next_masks)> masks;
    std::function<void(request_id, const error&)> failed;  ///< The request is still to be closed.
    std::function<void(sequence_id, const error&)> stuck;  ///< It gets no further mask.
  };

  static constexpr std::size_t max_idle_grammars = 128;
  static constexpr std::int64_t max_idle_bytes = std::int64_t{1} << 30U;

  /// A tenant has up to `max_in_use` grammars at work. Requests with others wait for their turn.
  grammar_pool(tokenizer_actor::pointer self, std::shared_ptr<fork_server> server,
               std::size_t max_in_use, callbacks notify);
  grammar_pool(const grammar_pool&) = delete;
  ~grammar_pool();

  /// How many requests of the tenant are not `ready` yet.
  std::size_t waiting(const std::string& tenant) const;

  /// Leads to `ready` or `failed`, which may be called before it returns.
  void open(request_id id, cache_namespace owner, std::shared_ptr<const reply_grammar> grammar);
  /// After `ready`.
  void start(guided_request request);
  /// Is held until `send_steps`. A request that is not open is ignored, here and in `close`.
  void add_step(request_id id, guided_step step);
  void send_steps();
  void close(request_id id);

private:
  struct grammar_key {
    cache_namespace owner;
    std::shared_ptr<const reply_grammar> grammar;

    bool operator<(const grammar_key& other) const;
  };

  struct entry {
    grammar_key key;
    std::shared_ptr<grammar_process> process;  ///< Null until its turn, and after its end.
    grammar_actor actor;
    std::set<request_id> users;
    grammar_work unsent;
    bool has_had_turn = false;
    bool is_compiled = false;
    bool is_working = false;
    bool fills_masks = false;
    std::int64_t memory_bytes = 0;
  };

  using entry_handle = std::shared_ptr<entry>;

  struct tenant_load {
    std::size_t in_use = 0;  ///< Entries that have had their turn, and have users.
    std::list<entry_handle> unstarted;
    std::size_t waiting_requests = 0;
  };

  void start_waiting(const std::string& name);
  bool launch(const entry_handle& grammar);
  void send(const entry_handle& grammar);
  void on_result(const entry_handle& grammar, grammar_result result, std::int64_t delay_us);
  void fail(const entry_handle& grammar, const error& cause);
  void discard(entry_handle grammar);
  void trim_idle();

  tokenizer_actor::pointer self_;
  std::shared_ptr<fork_server> server_;
  std::size_t max_in_use_;
  callbacks notify_;
  std::map<grammar_key, entry_handle> entries_;
  std::map<request_id, entry_handle> requests_;
  std::map<std::string, tenant_load> tenants_;  ///< Those with open requests.
  std::list<entry_handle> idle_;                ///< By their last use.
  std::set<entry_handle> with_steps_;
};

}  // namespace troupe::tokenizer
