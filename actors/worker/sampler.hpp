// From the last hidden rows to tokens and log-probabilities.
#pragma once

#include <vector>

#include "troupe/actors/worker/decoder/block.hpp"
#include "troupe/actors/worker/device_buffer.hpp"
#include "troupe/actors/worker/draft_layout.hpp"

namespace troupe::worker {

/// Where the log-probabilities of some rows arrive.
struct score_arrays {
  paired<float> logprobs;
  paired<token_logprob> top;
  std::int32_t top_count = 0;  ///< The most that any of the rows asks for.
};

/// One step's sampling, from its preparation until its results are read. It holds all that reading
/// needs, since by then the seats may belong to other sequences.
struct sampling_step {
  struct sequence {
    sequence_id id;
    std::optional<std::int32_t> first_draw;
    std::optional<std::int32_t> chain;
    bool scores_output = false;
    std::int32_t top_count = 0;
    std::int32_t first_scored = 0;  ///< A range of the scored prompt rows.
    std::int32_t scored = 0;
  };

  struct masked_sequence {
    sequence_id id;
    std::int32_t draws = 0;
  };

  std::vector<sequence> sequences;

  kernels::weight_matrix head;                 ///< What gives the logits.
  kernels::mirrored<std::int32_t> drawn_rows;  ///< Of the hidden rows.
  kernels::mirrored<kernels::sampler_row> parameters;
  const logit_bias* biases = nullptr;
  const kernels::token_source* sources = nullptr;
  std::vector<masked_sequence> masked;  ///< Those whose masks this rank needs, in order.
  paired<token_id> tokens;
  std::optional<score_arrays> output_scores;

  kernels::mirrored<kernels::drawn_chain> chains;
  const token_id* stop_tokens = nullptr;
  paired<std::int32_t> accepted;

  kernels::mirrored<std::int32_t> scored_rows;  ///< Of the hidden rows.
  kernels::mirrored<token_id> scored_tokens;
  score_arrays prompt_scores;

  /// Valid once the step has run, until its arenas are reused.
  std::vector<sequence_result> read() const;
};

/// Every rank computes the logits of its run of the vocabulary. The first gathers them, draws and
/// scores, and gives the others its tokens, so that all agree whatever their hardware.
class sampler {
public:
  /// `head` is this rank's. Logits exist for as many rows at a time as a step can draw from.
  sampler(const model_setup& setup, std::int32_t vocabulary,
          kernels::matrix<const kernels::bf16> head);

  /// The most that one step takes of the arenas.
  static std::int64_t table_capacity(const kernels::step_limits& limits);
  static std::int64_t result_capacity(const kernels::step_limits& limits);

  void set_up(const seat_setup& setup);

  /// On the device.
  const kernels::seat_state* seats() const { return seat_states_.data(); }

  /// `sources` are the layout's, on the device.
  sampling_step prepare(const std::vector<batch_sequence>& sequences, const step_layout& layout,
                        const kernels::token_source* sources, transfer_arena& tables,
                        transfer_arena& results) const;
  /// A guess is drawn with the noise that the token itself will be, so that they agree most often.
  sampling_step prepare_guesses(const draft_round& round, std::int32_t index,
                                const kernels::token_source* sources, transfer_arena& tables,
                                transfer_arena& results) const;

  /// Scores the prompts, and computes the logits to draw from. They last until the next call.
  void compute(const sampling_step& step, kernels::matrix<const kernels::bf16> hidden);
  /// Draws, and accepts drafts. `masks` are those of `step.masked`. Null allows every token.
  void draw(const sampling_step& step, const std::vector<token_mask>* masks);

private:
  /// Only the first rank gets them.
  kernels::matrix<float> compute_logits(const kernels::weight_matrix& head,
                                        kernels::matrix<const kernels::bf16> hidden,
                                        kernels::mirrored<std::int32_t> rows);
  /// The tokens in each rank's run of the vocabulary. The last run may be shorter.
  std::int32_t run_width() const;
  kernels::matrix<const std::uint32_t> upload_masks(const sampling_step& step,
                                                    const std::vector<token_mask>* masks);

  kernels::backend& device_;
  kernels::collective& ranks_;
  model_shard shard_;
  std::int32_t vocabulary_;
  kernels::matrix<const kernels::bf16> head_;
  std::int32_t seat_count_;
  std::int32_t max_rows_;
  std::vector<seat_setup> seats_;  ///< Without their histories.
  device_buffer<kernels::seat_state> seat_states_;
  device_buffer<std::uint32_t> token_counts_;
  device_buffer<kernels::bf16> selected_;
  device_buffer<float> logits_;
  device_buffer<float> logit_parts_;  ///< Every rank's run of the logits, if there are several.
  std::int32_t mask_words_;
  transfer_arena masks_;
};

}  // namespace troupe::worker
