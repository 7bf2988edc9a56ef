// Runs long encodings and decodings away from the tokenizer's mailbox and CAF's shared threads.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "troupe/actors/tokenizer/request/job_queue.hpp"
#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe::tokenizer {

// clang-format off
using helper_actor = compat::typed_actor<
    caf::result<encoded_prompt>(encode_prompt),
    caf::result<detokenized>(detokenize_request)>;
// clang-format on

/// Part of the tokenizer actor: every callback runs in that actor. A job ends with one call of
/// `done` or `failed`, unless it is cancelled; a small one has ended when `run` returns.
///
/// Helpers have a thread each and come in two size classes, so that an ordinary prompt never waits
/// behind huge ones.
class helper_pool {
public:
  using on_failure = std::function<void(const error&)>;

  /// Up to this size a job costs about as much as the messages to a helper would.
  static constexpr std::size_t max_inline_bytes = 2048;
  static constexpr std::size_t max_ordinary_bytes = std::size_t{1} << 20U;
  static constexpr std::size_t helpers_per_class = 2;

  /// A job fails with `errc::overloaded` if `max_waiting` of its own tenant's wait in its size
  /// class.
  helper_pool(tokenizer_actor::pointer self, std::shared_ptr<const model_tokenizer> model,
              std::size_t max_waiting);
  helper_pool(const helper_pool&) = delete;
  ~helper_pool();

  /// Turns an `encode_prompt` into an `encoded_prompt`, or a `detokenize_request` into
  /// `detokenized`.
  template <class Result, class Work>
  void run(job_id id, const job_owner& owner, Work work, std::function<void(Result&)> done,
           on_failure failed);

  /// A job that has started runs on, and its result is dropped. An unknown id is ignored.
  void cancel(job_id id);

  void fail_all(const error& cause);

private:
  struct size_class {
    std::vector<helper_actor> idle;
    job_queue waiting;
  };

  struct job {
    std::function<void(const helper_actor&)> start;
    on_failure failed;
  };

  void start_waiting_jobs(size_class& queue);
  /// Frees the helper. Returns the job, unless it was cancelled.
  std::map<job_id, job>::node_type retire(job_id id, size_class& queue, const helper_actor& helper);

  tokenizer_actor::pointer self_;
  std::shared_ptr<const model_tokenizer> model_;
  std::size_t max_waiting_;
  std::vector<helper_actor> helpers_;
  std::array<size_class, 2> classes_;  ///< Ordinary, and huge.
  std::map<job_id, job> jobs_;
};

}  // namespace troupe::tokenizer
