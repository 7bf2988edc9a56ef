#include "troupe/actors/worker/journal_keeper.hpp"

#include <algorithm>
#include <numeric>

#include "troupe/actors/worker/step_layout.hpp"

namespace troupe::worker {

journal_keeper::journal_keeper(const cache_geometry& geometry, std::int32_t seats,
                               std::int32_t journals)
    : geometry_(geometry), journals_(journals), streaks_(seats), free_journals_(journals) {
  std::iota(free_journals_.begin(), free_journals_.end(), 0);
}

// A state is found under its id in the last step. That is safe even if the cache has moved or freed
// it since: its bytes can only have changed in a transfer or a pass, and this precedes both.
std::vector<kernels::lagging_state> journal_keeper::take_due(const batch& work) {
  std::vector<kernels::lagging_state> due;
  if (journals_ == 0) {
    return due;
  }
  const auto touched = states_touched_by(work);
  const auto continued = streaks_continued_by(work);
  for (std::size_t seat = 0; seat < streaks_.size(); ++seat) {
    auto& own = streaks_[seat];
    if (!own || (continued[seat] && !std::ranges::binary_search(touched, own->state.index()))) {
      continue;
    }
    if (const auto journal = own->journal) {
      free_journals_.push_back(*journal);
      if (own->noted > 0) {
        due.push_back({own->state, *journal, own->noted});
      }
    }
    own.reset();
  }
  return due;
}

// Catching up costs more than one write spares, so a streak's first decode writes: its sequence may
// well draft again in the next step. Seats write in turns, so that all steps take equally long.
std::vector<kernels::journal_use> journal_keeper::plan(const batch& work) {
  const auto decodes = std::ranges::count_if(work.sequences, is_decode);
  if (journals_ == 0) {
    return std::vector<kernels::journal_use>(decodes);
  }
  ++steps_;
  std::vector<kernels::journal_use> uses;
  for (const batch_sequence& sequence : work.sequences) {
    if (!is_decode(sequence)) {
      continue;
    }
    auto& own = streaks_[sequence.seat.value()];
    if (!own) {
      own = streak{sequence.state.value()};
    } else if (!own->journal && !free_journals_.empty()) {
      own->journal = free_journals_.back();
      free_journals_.pop_back();
    }
    const bool has_turn = (steps_ + sequence.seat.value()) % (kernels::journal_updates + 1) == 0;
    const bool writes = has_turn || !own->journal || decodes < fewest_decodes;
    uses.push_back({own->journal.value_or(0), own->noted, writes});
    own->noted = writes ? 0 : own->noted + 1;
    TROUPE_ENSURE(own->noted <= kernels::journal_updates);
  }
  return uses;
}

std::vector<std::int64_t> journal_keeper::states_touched_by(const batch& work) const {
  std::vector<std::int64_t> touched;
  const auto add = [&]<class Entry>(Entry entry) {
    const std::int64_t bytes =
        std::is_same_v<Entry, physical_page> ? geometry_.page_bytes() : geometry_.state_bytes;
    for (auto state = entry.index() * bytes / geometry_.state_bytes;
         state * geometry_.state_bytes < (entry.index() + 1) * bytes; ++state) {
      touched.push_back(state);
    }
  };
  const auto add_entries = [&]<class Transfer>(const Transfer& transfer) {
    if constexpr (std::is_same_v<Transfer, host_copy>) {
      std::ranges::for_each(transfer.pages, add);
      add(transfer.state.value());
    } else if constexpr (std::is_same_v<Transfer, state_clear>) {
      add(transfer.state);
    } else if constexpr (!std::is_same_v<Transfer, copy_fence>) {
      add(transfer.from);
      add(transfer.to);
    }
  };
  for (const pool_transfer& transfer : work.transfers) {
    std::visit(add_entries, transfer);
  }
  std::ranges::sort(touched);
  return touched;
}

std::vector<bool> journal_keeper::streaks_continued_by(const batch& work) const {
  std::vector continued(streaks_.size(), work.sequences.empty());
  for (const batch_sequence& sequence : work.sequences) {
    const auto& own = streaks_[sequence.seat.value()];
    continued[sequence.seat.value()] = own && is_decode(sequence) && sequence.state == own->state;
  }
  return continued;
}

}  // namespace troupe::worker
