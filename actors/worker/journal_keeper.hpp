// Knows which states lag behind their journals (kernels/kda_journal.hpp), and keeps that from all
// but consecutive decodes. No device is involved.
#pragma once

#include <optional>
#include <vector>

#include "troupe/kernels/kda_journal.hpp"
#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

class journal_keeper {
public:
  /// Fewer decodes are bound by latency, and not by their states' bytes.
  static constexpr std::int32_t fewest_decodes = 4;

  journal_keeper(const cache_geometry& geometry, std::int32_t seats, std::int32_t journals);

  /// The states that must catch up before this batch's transfers. Call it for every batch.
  std::vector<kernels::lagging_state> take_due(const batch& work);
  /// Then, for a batch that has sequences: one for each of its decodes, in order.
  std::vector<kernels::journal_use> plan(const batch& work);

private:
  /// A seat's decodes in consecutive steps, on a state that nothing else has touched.
  struct streak {
    physical_state state;
    std::optional<std::int32_t> journal;
    std::int32_t noted = 0;
  };

  /// The sorted indices of the states that share a byte with any entry in the batch's transfers.
  std::vector<std::int64_t> states_touched_by(const batch& work) const;
  /// By seat.
  std::vector<bool> streaks_continued_by(const batch& work) const;

  cache_geometry geometry_;
  std::int32_t journals_;
  std::vector<std::optional<streak>> streaks_;  ///< By seat.
  std::vector<std::int32_t> free_journals_;
  std::uint64_t steps_ = 0;
};

}  // namespace troupe::worker
