// A model made of hashes. It forgets nothing, so one wrong row or state changes all later output.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "troupe/protocol/inner/batch.hpp"
#include "troupe/protocol/inner/grammar.hpp"
#include "troupe/protocol/inner/sequence.hpp"

namespace troupe::simulation {

/// A token's KV is one word, and a state is a run of words.
using word = std::uint64_t;

/// Fills all that was never written.
inline constexpr word garbage = 0x7FF8DEADBEEF0001;

inline constexpr token_id vocabulary = 16;
/// The logits that follow this token are NaN.
inline constexpr token_id poison = vocabulary;

constexpr cache_geometry fake_geometry(std::int64_t state_words) {
  constexpr std::int64_t word_bytes = sizeof(word);
  return {.token_bytes = word_bytes, .state_bytes = state_words * word_bytes};
}

constexpr word mix(word left, word right) {
  const word sum = (left ^ (left >> 29U)) * 0x9E3779B97F4A7C15 + right + 1;
  return (sum ^ (sum >> 32U)) * 0xD6E8FEB86659FD93;
}

/// A sequence's forward pass.
struct fake_pass {
  bool has_state = false;
  word state = 0;
  word context = 0;  ///< Sums up the rows so far.
  std::int32_t position = 0;
  bool has_finite_logits = true;

  void attend(word row) { context += row * (2 * static_cast<word>(position++) + 1); }
  /// Returns the token's row.
  word consume(token_id token) {
    const word row = mix(logits(), token);
    state = has_state ? mix(state, token) : 0;
    attend(row);
    has_finite_logits = token != poison;
    return row;
  }
  word logits() const { return mix(state, context); }
};

/// Carries 24 bits of the logits.
token_score score_of(word logits, token_id token);

/// Stands for a grammar: the tokens that a masked sequence may draw for `position`, as bits.
std::uint32_t mask_at(std::int32_t position);
next_mask fake_mask(sequence_id id, std::int64_t prompt_tokens, std::size_t generated,
                    std::span<const token_id> drafts = {});

/// What a worker keeps in a seat.
class fake_sampler {
public:
  explicit fake_sampler(seat_setup setup);

  token_id sample(word logits, std::int32_t position, std::uint32_t allowed);
  std::optional<token_id> last() const { return last_; }
  bool is_stop(token_id token) const;
  bool scores_output() const { return setup_.output_logprobs; }

private:
  seat_setup setup_;
  word penalties_ = 0;
  std::optional<token_id> last_;
};

/// The outputs of a sequence that runs alone, in one piece and without a cache. Its seed is
/// the spec's.
std::vector<sequence_output> run_cold(sequence_id id, const sequence_spec& spec, bool has_state);
/// Compares all but how they fared with the cache.
bool same_output(const sequence_output& left, const sequence_output& right);

}  // namespace troupe::simulation
