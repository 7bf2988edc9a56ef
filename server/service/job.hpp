// One generation call, from the engine's first answer to the last byte of its reply.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/server/dialects/call.hpp"
#include "troupe/server/service/engine_client.hpp"
#include "troupe/server/service/metrics.hpp"
#include "troupe/server/service/refusal_log.hpp"
#include "troupe/server/service/reply_channel.hpp"

namespace troupe::server {

/// All of it outlives every job.
struct job_context {
  const server_options& options;
  event_loop& loop;
  engine_client& engine;
  request_metrics& metrics;
  refusal_log& refusals;
};

/// A stream has one write under way at a time. Deltas that arrive meanwhile are merged, and the
/// engine's window reopens only as writes complete, so a slow reader holds little here. Nothing is
/// sent before every prompt has been accepted: a bad one gets a status, not a broken stream.
///
/// The channel owns the job. Destroying it cancels whatever still runs.
class job : public std::enable_shared_from_this<job> {
public:
  struct hooks {
    task on_success;  ///< Runs once the reply is written, and before its end is sent. Optional.
    task on_close;    ///< Runs exactly once, however the job ends.
  };

  /// `places` has one for each sample, which is given back when that ends.
  job(const job_context& context, generation_call call, std::unique_ptr<reply_channel> channel,
      std::unique_ptr<lease> places, hooks callbacks);
  job(const job&) = delete;
  job& operator=(const job&) = delete;
  ~job();

  /// `group` tells the engine that the prompts belong together. No two jobs have the same.
  void start(std::uint64_t group);
  /// The prompts with that id end in good order, as aborted.
  void abort(std::string_view id);
  void fail(const api_error& cause);

private:
  struct prompt_state {
    std::unique_ptr<generation> running;  ///< Null before it is submitted, and after its end.
    std::optional<request_id> id;         ///< Set once accepted.
    bool abort_wanted = false;
    std::int32_t open_samples = 0;
    std::int32_t unacknowledged = 0;
    std::int32_t prompt_tokens = 0;
    std::int32_t cached_tokens = 0;
    std::int64_t generated_tokens = 0;
    std::optional<clock::time_point> last_output;  ///< Of the first sample.
  };

  /// Wraps a member function so that it is skipped once the job has closed.
  template <class Method, class... Bound>
  auto callback(Method method, Bound... bound);

  void submit_next();
  void on_answer(std::size_t prompt, outcome<generation_accepted> answer);
  void on_delta(std::size_t prompt, generation_delta delta);
  void on_written(std::int64_t freed_bytes, outcome<event_list> events);
  void on_whole_written(outcome<std::string> body);
  void on_sent();
  void on_keep_alive_due();

  void fail_with(error cause);
  /// These two fail the job, and return false, if a limit is passed.
  bool reserve_entries(std::size_t prompt, std::int64_t count);
  bool check_memory(std::int64_t bytes);
  void record(prompt_state& state, const generation_delta& delta);
  void record_end(std::size_t prompt, finish_reason reason);
  bool is_heavy_to_write() const;
  void write();
  void close(bool succeeded);
  tenant_id tenant() const { return places_->tenant(); }
  std::int32_t samples() const { return call_.prompts.front().samples; }

  job_context context_;
  generation_call call_;
  std::shared_ptr<reply> reply_;  ///< Shared with the thread that writes a large piece of it.
  std::unique_ptr<reply_channel> channel_;
  std::unique_ptr<lease> places_;
  hooks hooks_;
  std::uint64_t group_ = 0;
  clock::time_point arrival_ = clock::now();

  std::vector<prompt_state> prompts_;
  std::vector<generation_accepted> accepted_;
  std::size_t submitted_prompts_ = 0;
  std::size_t unanswered_prompts_;
  std::size_t open_prompts_;

  choice_deltas unwritten_;
  std::int64_t entries_ = 0;  ///< Counted against `max_reply_entries`.
  std::int64_t written_entries_ = 0;
  std::int64_t unwritten_bytes_ = 0;  ///< An estimate, counted against `max_buffered_size`.
  bool writing_ = false;
  bool writing_the_end_ = false;
  bool sending_ = false;
  bool stream_begun_ = false;
  bool closed_ = false;
  std::optional<api_error> postponed_failure_;  ///< Waits for another thread to leave `reply_`.
};

}  // namespace troupe::server
