// The output of one request: its samples, and the window of its reader.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "troupe/actors/tokenizer/stream/sample_decoder.hpp"

namespace troupe::tokenizer {

/// What is to be sent as the result of an event.
struct stream_effects {
  std::vector<generation_delta> deltas;
  std::vector<sequence_id> dropped;  ///< Ended here, while the scheduler still runs them.
};

/// Every sample gets exactly one delta with an end, and none after it.
class request_stream {
public:
  /// The samples' sequences have consecutive ids from `first_sequence` on. `model` outlives this.
  request_stream(request_id id, sequence_id first_sequence, const generate_request& request,
                 const encoded_prompt& prompt, const model_tokenizer& model,
                 std::int32_t max_unread_tokens);

  request_stream(const request_stream&) = delete;  // The decoders point to `rules_`.

  bool owns(sequence_id sequence) const;
  /// Whether every end has been sent.
  bool closed() const { return unsent_ends_ == 0; }

  /// Output for a sample that has ended is surplus, and is dropped.
  void read(const sequence_output& output, stream_effects& effects);

  void acknowledge(std::int32_t count, stream_effects& effects);

  /// Gives `end` to the samples that are running, and sends all that is held, whatever the window.
  void abort(const generation_end& end, stream_effects& effects);

private:
  struct sample {
    sample_decoder decoder;
    std::optional<generation_delta> unsent;
  };

  generation_delta& unsent_delta(std::size_t index);
  void send_while_window_is_open(stream_effects& effects);

  request_id id_;
  sequence_id first_sequence_;
  decoding_rules rules_;
  std::vector<sample> samples_;
  std::deque<std::size_t> waiting_;  ///< The samples with an unsent delta, oldest first.
  std::optional<std::int32_t> window_;
  std::int64_t unacknowledged_ = 0;
  std::int64_t unread_tokens_ = 0;  ///< In the unsent deltas.
  std::int32_t token_weight_;  ///< Against the limit, eight alternatives weigh as much as a token.
  std::int32_t max_unread_tokens_;
  std::int32_t unsent_ends_;
};

}  // namespace troupe::tokenizer
