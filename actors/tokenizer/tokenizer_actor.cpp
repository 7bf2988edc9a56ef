#include "troupe/actors/tokenizer/tokenizer_actor.hpp"

#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include "troupe/actors/tokenizer/grammar_pool.hpp"
#include "troupe/actors/tokenizer/helper_pool.hpp"
#include "troupe/actors/tokenizer/request/sequence_specs.hpp"
#include "troupe/actors/tokenizer/request/validation.hpp"
#include "troupe/actors/tokenizer/stream/request_stream.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe::tokenizer {
namespace {

/// A request is admitted (encoded, its grammar compiled, then queued by the scheduler) and then
/// streams. Its id is that of its first sequence, and the others follow, so one ordered map finds
/// both.
class tokenizer_shell {
public:
  tokenizer_shell(tokenizer_actor::pointer self, engine_options options,
                  std::shared_ptr<const model_tokenizer> model,
                  std::shared_ptr<fork_server> grammar_server, scheduler_actor scheduler)
      : self_(self),
        options_(std::move(options)),
        model_(std::move(model)),
        scheduler_(std::move(scheduler)),
        max_waiting_(std::int64_t{options_.max_running_requests} + options_.max_queued_requests),
        helpers_(self, model_, max_waiting_),
        grammars_(self, std::move(grammar_server), options_.max_running_requests,
                  grammar_callbacks()) {}

  tokenizer_actor::behavior_type make_behavior() {
    self_->set_exit_handler([this](const caf::exit_msg& exit) {
      fail_all({errc::unavailable, "the engine is stopping"});
      self_->quit(exit.reason);
    });
    return {
        [this](const open_tokenizer& open) {
          context_length_ = open.context_length;
          return tokenizer_opened{model_->has_vocabulary(), model_->stop_tokens()};
        },
        [this](generate_request& request, const stream_sink& sink) {
          return admit(std::move(request), sink);
        },
        [this](const acknowledge_deltas& read) {
          update(streams_.find(read.request),
                 [&](request_stream& stream) { stream.acknowledge(read.count, effects_); });
        },
        [this](const cancel_request& cancel) {
          abort(cancel.request, {.reason = finish_reason::cancelled});
        },
        [this](tokenize_request& request) { return tokenize(std::move(request)); },
        [this](detokenize_request& request) { return detokenize(std::move(request)); },
        [this](const step_output& step) { read_step(step); },
        [this](const fail_requests& fail) {
          fail_all(fail.error);
          self_->quit();
        },
    };
  }

private:
  struct admission {
    generate_request request;  ///< Its prompt has gone to be encoded.
    stream_sink sink;
    caf::typed_response_promise<generation_accepted> promise;
    encoded_prompt prompt;
    std::int32_t max_tokens = 0;
    bool is_submitted = false;
  };

  struct open_stream {
    stream_sink sink;
    std::unique_ptr<request_stream> stream;
  };

  using stream_map = std::map<request_id, open_stream>;

  caf::typed_response_promise<generation_accepted> admit(generate_request request,
                                                         const stream_sink& sink) {
    auto promise = self_->make_response_promise<generation_accepted>();
    try {
      if (context_length_ == 0) {
        throw failure(errc::unavailable, "the engine is starting");
      }
      if (!sink) {
        throw failure(errc::invalid_request, "the request has no actor to stream to");
      }
      check_parameters(request, options_, model_->vocab_size(), model_->has_vocabulary());
    } catch (const failure& refusal) {
      promise.deliver(to_caf_error(refusal.to_error()));
      return promise;
    }
    const request_id id(std::exchange(next_id_, next_id_ + request.samples));
    if (!request.sampling.seed) {
      request.sampling.seed = seeds_();
    }
    encode_prompt work{std::exchange(request.prompt, {}),
                       encoding_limit(context_length_),
                       request.grammar,
                       {request.tenant, request.cache_salt}};
    const job_owner owner{request.tenant, request.group};
    admissions_.emplace(id, admission{std::move(request), sink, promise});
    requests_of(sink).insert(id);
    helpers_.run<encoded_prompt>(
        id.value(), owner, std::move(work),
        [this, id](encoded_prompt& prompt) { prepare(id, prompt); },
        [this, id](const error& cause) { refuse(id, cause); });
    return promise;
  }

  grammar_pool::callbacks grammar_callbacks() {
    const auto fail = [this](request_id id, const error& cause) {
      drop_if_submitted(id);
      refuse(id, cause);
      abort(id, {.reason = finish_reason::failed, .error = cause});
    };
    return {
        .ready = [this](request_id id) { submit(id); },
        .masks = [this](next_masks masks) { compat::send(self_, scheduler_, std::move(masks)); },
        .failed = fail,
        .stuck =
            [this, fail](sequence_id id, const error& cause) {
              if (const auto entry = find_stream(id); entry != streams_.end()) {
                fail(entry->first, cause);
              }
            }};
  }

  void prepare(request_id id, encoded_prompt& prompt) {
    auto& entry = admissions_.at(id);
    const auto& request = entry.request;
    try {
      entry.max_tokens = fit_to_context(request.stop, context_length_, prompt);
      if (prompt.grammar && grammars_.waiting(request.tenant) >= max_waiting_) {
        throw failure(errc::overloaded, "too many requests are waiting for their grammars");
      }
    } catch (const failure& refusal) {
      refuse(id, refusal.to_error());
      return;
    }
    entry.prompt = std::move(prompt);
    entry.prompt.grammar
        ? grammars_.open(id, {request.tenant, request.cache_salt}, entry.prompt.grammar)
        : submit(id);
  }

  void submit(request_id id) {
    auto& entry = admissions_.at(id);
    submit_sequences submission;
    try {
      submission = make_submission(entry.request, entry.prompt, entry.max_tokens,
                                   sequence_id(id.value()), *model_);
    } catch (const std::exception& thrown) {
      refuse(id, to_error(thrown));
      return;
    }
    entry.is_submitted = true;
    compat::request(self_, scheduler_, std::move(submission),
                    caf::actor_cast<step_output_sink>(self_))
        .then([this, id](const sequences_queued&) { accept(id); },
              [this, id](const caf::error& cause) { refuse(id, from_caf_error(cause)); });
  }

  void accept(request_id id) {
    const auto entry = admissions_.extract(id);
    if (!entry) {
      return;
    }
    auto& [request, sink, promise, prompt, max_tokens, is_submitted] = entry.mapped();
    if (prompt.grammar) {
      const auto& stop = request.stop;
      grammars_.start({id, request.samples, stop.tokens, stop.min_tokens, stop.ignore_eos,
                       options_.drafts_from_text()});
    }
    generation_accepted accepted{id, static_cast<std::int32_t>(prompt.tokens.size())};
    if (request.echo_prompt) {
      accepted.prompt.reserve(accepted.prompt_tokens);
      for (const auto token : prompt.tokens) {
        accepted.prompt.push_back(model_->spell(token));
      }
    }
    auto stream = std::make_unique<request_stream>(id, sequence_id(id.value()), request, prompt,
                                                   *model_, options_.max_unread_tokens);
    streams_.emplace(id, open_stream{sink, std::move(stream)});
    promise.deliver(std::move(accepted));
  }

  /// Ends a request that is being admitted. Any other id is ignored.
  void refuse(request_id id, const error& cause) {
    if (const auto entry = admissions_.extract(id)) {
      helpers_.cancel(id.value());
      grammars_.close(id);
      sinks_.at(entry.mapped().sink.address()).erase(id);
      entry.mapped().promise.deliver(to_caf_error(cause));
    }
  }

  stream_map::iterator find_stream(sequence_id id) {
    const auto after = streams_.upper_bound(request_id(id.value()));
    return after != streams_.begin() && std::prev(after)->second.stream->owns(id) ? std::prev(after)
                                                                                  : streams_.end();
  }

  void read_step(const step_output& step) {
    // The device waits for the next masks, so they are asked for before any text is made.
    for (const auto& output : step.sequences) {
      if (const auto entry = find_stream(output.id); entry != streams_.end() && !output.end) {
        grammars_.add_step(entry->first, {output.id, output.tokens, output.drafts});
      }
    }
    grammars_.send_steps();
    for (const auto& output : step.sequences) {
      update(find_stream(output.id),
             [&](request_stream& stream) { stream.read(output, effects_); });
    }
    send_drops();
  }

  void abort(request_id id, const generation_end& end) {
    update(streams_.find(id), [&](request_stream& stream) { stream.abort(end, effects_); });
    send_drops();
  }

  /// Applies an event to a stream, if it is still open, and sends the deltas that result.
  template <class Event>
  void update(stream_map::iterator entry, Event event) {
    if (entry == streams_.end()) {
      return;
    }
    const auto& [sink, stream] = entry->second;
    try {
      event(*stream);
    } catch (const std::exception& thrown) {
      stream->abort({.reason = finish_reason::failed, .error = to_error(thrown)}, effects_);
    }
    for (auto& delta : effects_.deltas) {
      compat::send(self_, sink, std::move(delta));
    }
    effects_.deltas.clear();
    if (stream->closed()) {
      sinks_.at(sink.address()).erase(entry->first);
      grammars_.close(entry->first);
      streams_.erase(entry);
    }
  }

  void send_drops() {
    if (!effects_.dropped.empty()) {
      compat::send(self_, scheduler_, drop_sequences{std::exchange(effects_.dropped, {})});
    }
  }

  /// A sink is watched once, however many requests it makes, and is not kept alive between them.
  std::set<request_id>& requests_of(const stream_sink& sink) {
    const auto [entry, is_new] = sinks_.try_emplace(sink.address());
    if (is_new) {
      monitors_.watch(self_, sink,
                      [this, address = sink.address()](const caf::error&) { forget(address); });
    }
    return entry->second;
  }

  /// For a request that is being admitted. The next `abort` tells the scheduler.
  void drop_if_submitted(request_id id) {
    if (const auto entry = admissions_.find(id);
        entry != admissions_.end() && entry->second.is_submitted) {
      for (std::int32_t sample = 0; sample < entry->second.request.samples; ++sample) {
        effects_.dropped.emplace_back(id.value() + sample);
      }
    }
  }

  void forget(const caf::actor_addr& sink) {
    for (const auto id : std::set(sinks_.at(sink))) {
      drop_if_submitted(id);
      refuse(id, {errc::unavailable, "the actor that was to receive the stream has ended"});
      abort(id, {.reason = finish_reason::cancelled});
    }
    sinks_.erase(sink);
  }

  void fail_all(const error& cause) {
    helpers_.fail_all(cause);
    while (!admissions_.empty()) {
      refuse(admissions_.begin()->first, cause);
    }
    while (!streams_.empty()) {
      abort(streams_.begin()->first, {.reason = finish_reason::failed, .error = cause});
    }
  }

  caf::typed_response_promise<tokenized> tokenize(tokenize_request request) {
    auto promise = self_->make_response_promise<tokenized>();
    helpers_.run<encoded_prompt>(
        next_id_++, {request.tenant},
        encode_prompt{.prompt = std::move(request.prompt), .owner = {request.tenant}},
        [promise](encoded_prompt& prompt) mutable {
          promise.deliver(tokenized{std::move(prompt.tokens)});
        },
        [promise](const error& cause) mutable { promise.deliver(to_caf_error(cause)); });
    return promise;
  }

  caf::typed_response_promise<detokenized> detokenize(detokenize_request request) {
    auto promise = self_->make_response_promise<detokenized>();
    const job_owner owner{request.tenant};
    helpers_.run<detokenized>(
        next_id_++, owner, std::move(request),
        [promise](detokenized& text) mutable { promise.deliver(std::move(text)); },
        [promise](const error& cause) mutable { promise.deliver(to_caf_error(cause)); });
    return promise;
  }

  tokenizer_actor::pointer self_;
  engine_options options_;
  std::shared_ptr<const model_tokenizer> model_;
  scheduler_actor scheduler_;
  std::size_t max_waiting_;  ///< Of one tenant, for a helper or for a grammar.
  helper_pool helpers_;
  grammar_pool grammars_;
  compat::monitors monitors_;
  std::int32_t context_length_ = 0;  ///< 0 until `open_tokenizer`.
  std::uint64_t next_id_ = 1;        ///< Of requests, sequences and helpers' jobs.
  std::mt19937_64 seeds_{std::random_device()()};
  std::map<request_id, admission> admissions_;
  stream_map streams_;
  std::map<caf::actor_addr, std::set<request_id>> sinks_;
  stream_effects effects_;  ///< Empty between messages.
};

}  // namespace
}  // namespace troupe::tokenizer

namespace troupe {

tokenizer_actor spawn_tokenizer(caf::actor_system& system, const engine_options& options,
                                const model_config& model, scheduler_actor scheduler) {
  auto loaded = std::make_shared<const tokenizer::model_tokenizer>(options, model);
  if (loaded->has_unknown_call_format()) {
    log::warning("the chat template's format for tool calls is not supported: tools are refused");
  }
  // Now, since the weights have yet to load, and a small process is quick to copy.
  auto grammar_server = loaded->has_vocabulary() ? tokenizer::make_grammar_server(loaded) : nullptr;
  return compat::spawn<tokenizer_actor, tokenizer::tokenizer_shell>(
      system, options, std::move(loaded), std::move(grammar_server), std::move(scheduler));
}

}  // namespace troupe
