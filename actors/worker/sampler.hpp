// From the last hidden rows to tokens and log-probabilities.
#pragma once

#include <vector>

#include "troupe/actors/worker/decoder/block.hpp"
#include "troupe/actors/worker/device_buffer.hpp"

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
    std::optional<std::int32_t> drawn_row;
    bool scores_output = false;
    std::int32_t top_count = 0;
    std::int32_t first_scored = 0;  ///< A range of the scored prompt rows.
    std::int32_t scored = 0;
  };

  std::vector<sequence> sequences;

  kernels::mirrored<std::int32_t> drawn_rows;  ///< Of the hidden rows.
  kernels::mirrored<kernels::sampler_row> parameters;
  const logit_bias* biases = nullptr;
  std::vector<sequence_id> masked;  ///< The sequences whose masks this rank needs, in order.
  paired<token_id> tokens;
  std::optional<score_arrays> output_scores;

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
  /// `head` is this rank's. Logits exist for `limits.sequences` rows at a time.
  sampler(const model_setup& setup, std::int32_t vocabulary,
          kernels::matrix<const kernels::bf16> head);

  /// The most that one step takes of the arenas.
  static std::int64_t table_capacity(const kernels::step_limits& limits);
  static std::int64_t result_capacity(const kernels::step_limits& limits);

  void set_up(const seat_setup& setup);

  /// The last token that each seat drew, on the device.
  const token_id* seat_tokens() const { return seat_tokens_.data(); }

  sampling_step prepare(const batch& work, const step_layout& layout, transfer_arena& tables,
                        transfer_arena& results) const;

  /// Scores the prompts, and computes the logits to draw from. They last until the next call.
  void compute(const sampling_step& step, kernels::matrix<const kernels::bf16> hidden);
  /// `masks` are those of `step.masked`. Null allows every token.
  void draw(const sampling_step& step, const std::vector<token_mask>* masks);

private:
  /// Only the first rank gets them.
  kernels::matrix<float> compute_logits(kernels::matrix<const kernels::bf16> hidden,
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
  std::int32_t max_rows_;
  std::vector<seat_setup> seats_;  ///< Without their histories.
  device_buffer<token_id> seat_tokens_;
  device_buffer<std::uint32_t> token_counts_;
  device_buffer<kernels::bf16> selected_;
  device_buffer<float> logits_;
  device_buffer<float> logit_parts_;  ///< Every rank's run of the logits, if there are several.
  std::int32_t mask_words_;
  transfer_arena masks_;
};

}  // namespace troupe::worker
