#include "troupe/actors/worker/draft_layout.hpp"

namespace troupe::worker {
namespace {

using kernels::earlier_output;

void add_rounds(std::vector<draft_round>& rounds, const batch_sequence& sequence,
                std::int32_t first_row) {
  std::int32_t earlier = earlier_output::in_state;
  for (std::int32_t at = 0; at < std::ssize(sequence.drafts) && sequence.drafts[at] == head_draft;
       ++at) {
    draft_round& round = at < std::ssize(rounds) ? rounds[at] : rounds.emplace_back();
    round.earlier.push_back({earlier, sequence.state.value()});
    earlier = static_cast<std::int32_t>(round.sequences.size());
    round.chain_starts.push_back(first_row);
    round.sequences.push_back(sequence);
    round.sequences.back().position += at;
    round.sequences.back().drafts.clear();
  }
}

}  // namespace

draft_layout lay_out_drafts(const std::vector<batch_sequence>& sequences, const step_layout& step) {
  draft_layout layout;
  const physical_state any_state = sequences.front().state.value();
  for (std::int32_t row = 0; row < step.rows; ++row) {
    layout.earlier.push_back({row - 1, any_state});
  }
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    const batch_sequence& sequence = sequences[index];
    const physical_state state = sequence.state.value();
    const std::int32_t first = step.first_rows[index];
    layout.earlier[first] = {earlier_output::in_state, state};
    layout.last_outputs.push_back(
        {first + sequence.length() - 1, state, !sequence.drafts.empty(), sequence.seat});
    for (const checkpoint_write& checkpoint : sequence.checkpoints) {
      layout.last_outputs.push_back(
          {first + checkpoint.length - sequence.position - 1, checkpoint.state, false});
    }
    add_rounds(layout.rounds, sequence, first);
  }
  for (std::size_t at = 0; at < layout.rounds.size(); ++at) {
    draft_round& round = layout.rounds[at];
    round.layout = lay_out(round.sequences, {});
    for (std::size_t row = 0; row < round.sequences.size(); ++row) {
      round.layout.sources[row] = step.sources[round.chain_starts[row] + at];
    }
  }
  return layout;
}

}  // namespace troupe::worker
