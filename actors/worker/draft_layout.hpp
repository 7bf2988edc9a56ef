// What a draft head does in a step. No device is involved.
#pragma once

#include "troupe/actors/worker/step_layout.hpp"
#include "troupe/kernels/draft_head.hpp"

namespace troupe::worker {

/// Round r guesses draft r + 1 of each chain that wants it. Its rows are decodes.
struct draft_round {
  std::vector<batch_sequence> sequences;
  step_layout layout;
  std::vector<kernels::earlier_output> earlier;
  std::vector<std::int32_t> chain_starts;  ///< Each sequence's first row in the step itself.
};

struct draft_layout {
  std::vector<draft_round> rounds;
  std::vector<kernels::earlier_output> earlier;  ///< For each row of the step.
  std::vector<kernels::last_output> last_outputs;
};

/// Every sequence has a state.
draft_layout lay_out_drafts(const std::vector<batch_sequence>& sequences, const step_layout& step);

}  // namespace troupe::worker
