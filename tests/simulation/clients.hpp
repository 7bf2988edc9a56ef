// The simulation's users, who know what every answer must be.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "troupe/protocol/control.hpp"
#include "troupe/protocol/inner/grammar.hpp"
#include "troupe/protocol/inner/plan.hpp"
#include "troupe/tests/simulation/scenario.hpp"

namespace troupe::simulation {

/// What happened, so that a run can show that it reached each path.
using coverage = std::map<std::string, std::int64_t>;

/// Each method throws if what it is shown breaks an invariant.
class clients {
public:
  clients(dice& random, const scenario& shape, coverage& seen);

  bool has_requests_left() const { return requests_left_ > 0; }
  bool has_open_sequences() const { return open_ > 0; }

  submit_sequences next_request();
  void on_refused(const std::vector<sequence_id>& ids);
  /// Cancels an open sequence, at whatever stage it is.
  std::optional<sequence_id> drop_one();

  /// What the cache manager is about to be told.
  void note(const step_plan& plan);
  /// Plays a grammar: a masked sequence is owed a mask after it is queued, and after each output.
  void owe_mask(sequence_id id);
  bool owes_masks() const { return !owed_masks_.empty(); }
  /// Some of those that are owed, in any order. Their forced tokens are mostly right.
  next_masks pay_masks();

  /// The cache manager has forgotten every sequence.
  void on_restart();

  void check(const step_plan& plan, const step_planned& planned);
  void check(const step_output& output);
  void check(const engine_stats& stats) const;
  /// After every sequence has ended, and a flush.
  void check_clean(const engine_stats& stats);

private:
  struct sequence {
    sequence_spec spec;
    std::vector<sequence_output> expected;
    std::size_t received = 0;
    std::int32_t known = 0;  ///< The tokens that the cache manager has been told.
    std::int32_t prefill_tokens = 0;
    /// As the cache manager knows them. After a cancellation they may be drawn without a mask.
    std::vector<token_id> generated;
    std::vector<token_id> drafts;  ///< Of its last output.
    bool admitted = false;
    bool dropped = false;

    bool is_open() const { return !dropped && received < expected.size(); }
  };

  void check_progress(const step_plan& plan, const step_planned& planned);
  void check_fairness(const step_plan& plan, const step_planned& planned);
  void check(const sequence_output& output);
  std::int32_t most_shared_with(const sequence& reader) const;

  dice& random_;
  const scenario& shape_;
  coverage& seen_;
  request_source source_;
  std::int32_t requests_left_;
  std::int32_t open_ = 0;
  std::map<sequence_id, sequence> sequences_;
  std::vector<sequence_id> owed_masks_;
  std::set<sequence_id> running_;
  std::set<sequence_id> waiting_;
  /// For each tenant, the steps that it has waited without a seat while another had several.
  std::map<std::string, std::int32_t> steps_starved_;
};

}  // namespace troupe::simulation
