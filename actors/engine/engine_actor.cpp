// The engine: starts the other actors, passes requests on to them, replaces workers that die, and
// stops them all together.
#include <algorithm>
#include <vector>

#include "troupe/actors/cache_manager/cache_manager_actor.hpp"
#include "troupe/actors/engine/context_length.hpp"
#include "troupe/actors/engine/restart_limit.hpp"
#include "troupe/actors/engine/settle_device.hpp"
#include "troupe/actors/engine/spawn.hpp"
#include "troupe/actors/engine/worker_group.hpp"
#include "troupe/actors/scheduler/scheduler_actor.hpp"
#include "troupe/actors/tokenizer/tokenizer_actor.hpp"
#include "troupe/actors/worker/weights/fingerprint.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe {
namespace {

/// Added to the wait after each restart that fails before the workers are back.
constexpr std::chrono::seconds back_off{2};

class engine_shell {
public:
  engine_shell(engine_actor::pointer self, engine_options options)
      : self_(self),
        options_(std::move(options)),
        restarts_(options_.max_restarts, std::chrono::seconds(options_.restart_window)) {
    guarded([&] { start(); });
  }

  engine_shell(const engine_shell&) = delete;
  engine_shell& operator=(const engine_shell&) = delete;

  ~engine_shell() { stop({errc::unavailable, "the engine is shutting down"}); }

  engine_actor::behavior_type make_behavior() {
    return {
        [this](await_ready) -> caf::result<model_info> {
          if (stopped_by_) {
            return to_caf_error(*stopped_by_);
          }
          if (info_) {
            return *info_;
          }
          return awaiting_.emplace_back(self_->make_response_promise<model_info>());
        },
        [this](get_health) {
          return engine_health{.serving = is_open() && !restarting_, .restarts = restarts_.total()};
        },
        [this](generate_request& request, stream_sink& sink) {
          return pass_on<generation_accepted>(tokenizer_, std::move(request), std::move(sink));
        },
        [this](const acknowledge_deltas& message) { notify_tokenizer(message); },
        [this](const cancel_request& message) { notify_tokenizer(message); },
        [this](tokenize_request& request) {
          return pass_on<tokenized>(tokenizer_, std::move(request));
        },
        [this](detokenize_request& request) {
          return pass_on<detokenized>(tokenizer_, std::move(request));
        },
        [this](get_stats request) { return pass_on<engine_stats>(scheduler_, request); },
        [this](flush_cache request) { return pass_on<cache_flushed>(scheduler_, request); },
    };
  }

private:
  /// Also while workers restart: requests then wait in the queue.
  bool is_open() const { return info_ && !stopped_by_; }

  template <class Reply, class Handle, class... Elements>
  caf::result<Reply> pass_on(const Handle& receiver, Elements&&... elements) {
    if (!is_open()) {
      return to_caf_error(
          {errc::unavailable, stopped_by_ ? stopped_by_->message : "the model is still loading"});
    }
    return compat::delegate(self_, receiver, std::forward<Elements>(elements)...);
  }

  template <class Message>
  void notify_tokenizer(const Message& message) {
    if (is_open()) {
      compat::anon_send(tokenizer_, message);
    }
  }

  /// The cheap checks come first, so that a mistake shows before the weights load.
  void start() {
    validate(options_);
    model_ = read_model_config(options_.model_path);
    geometry_of(model_, options_.tp_size);
    settle_device(options_);
    if (!options_.chunked_prefill_size && options_.device == device_kind::cpu) {
      // Decodes take their tokens first. They leave half for prompts, as a GPU's step always does.
      options_.chunked_prefill_size = std::max(cpu_step_tokens, 2 * options_.max_running_requests);
    }
    terms_ = {.max_context = engine::wanted_context_length(options_, model_),
              .stamp = worker::stamp_of(options_.model_path)};

    auto& system = self_->home_system();
    cache_manager_ = supervise(spawn_cache_manager(system, options_));
    scheduler_ = supervise(spawn_scheduler(system, options_, cache_manager_));
    tokenizer_ = supervise(spawn_tokenizer(system, options_, model_, scheduler_));
    start_workers();
  }

  void start_workers() {
    if (stopped_by_) {
      return;
    }
    group_ = engine::spawn_worker_group(self_->home_system(), options_, terms_, scheduler_);
    monitors_.watch(self_, group_,
                    [this](const caf::error& cause) { replace_workers(from_caf_error(cause)); });
    compat::request(self_, group_, form_group{})
        .then([this,
               group = group_](worker_list& workers) { open_pool_on(group, std::move(workers)); },
              [](const caf::error& /*the monitor gets the cause*/) {});
  }

  /// An answer that concerns an earlier group than the present one is ignored.
  void open_pool_on(const worker_group_actor& group, worker_list workers) {
    compat::request(self_, cache_manager_, open_pool{}, std::move(workers),
                    step_result_sink{scheduler_})
        .then(
            [this, group](const pool_opened& pool) {
              if (group == group_) {
                guarded([&] { info_ ? resume() : open_to_clients(pool); });
              }
            },
            [this, group](const caf::error& carrier) {
              // A worker that is unavailable has died, which its group is about to report.
              const auto cause = from_caf_error(carrier);
              if (group != group_ || cause.code == errc::unavailable) {
                return;
              }
              if (restarting_) {  // What has loaded once may again, such as when a GPU is free.
                self_->send_exit(group, to_caf_error({errc::worker_failed, cause.message}));
              } else {
                fail(cause);
              }
            });
  }

  void replace_workers(const error& cause) {
    group_ = nullptr;
    // A worker in this process may still hold its device, or have ruined CUDA's context.
    if (!is_open() || cause.code != errc::worker_failed || !options_.has_worker_processes()) {
      fail(cause);
    } else if (!restarts_.admit(std::chrono::steady_clock::now())) {
      fail({errc::worker_failed,
            fmt::format("the workers failed again after {} restarts within {} s: {}",
                        options_.max_restarts, options_.restart_window, cause.message)});
    } else {
      log::error("{}; restarting the workers with an empty cache", cause.message);
      terms_.delay = restarting_ ? terms_.delay + back_off : std::chrono::seconds(0);
      restarting_ = true;
      compat::request(self_, scheduler_, pause_steps{})
          .then([this](steps_paused) { start_workers(); },
                [this](const caf::error& carrier) { fail(from_caf_error(carrier)); });
    }
  }

  void resume() {
    log::info("the workers are back");
    restarting_ = false;
    compat::send(self_, scheduler_, resume_steps{info_->context_length});
  }

  void open_to_clients(const pool_opened& pool) {
    const auto context_length = engine::served_context_length(options_, model_, pool);
    compat::request(self_, tokenizer_, open_tokenizer{context_length})
        .then(
            [this, pool, context_length](const tokenizer_opened& tokenizer) {
              announce({.model_type = model_.model_type,
                        .architectures = model_.architectures,
                        .device = pool.worker.device,
                        .device_name = pool.worker.device_name,
                        .vocab_size = model_.vocab_size,
                        .context_length = context_length,
                        .has_tokenizer = tokenizer.has_vocabulary,
                        .stop_tokens = tokenizer.stop_tokens,
                        .default_sampling = model_.default_sampling,
                        .geometry = pool.worker.geometry,
                        .pool_bytes = pool.pool_bytes,
                        .chunked_prefill_size = options_.step_tokens()});
            },
            [this](const caf::error& cause) { fail(from_caf_error(cause)); });
  }

  void announce(const model_info& info) {
    log::info("{} on {}: a pool of {} ({} a token, {} a state), context length {}", info.model_type,
              info.device_name, format_byte_size(info.pool_bytes),
              format_byte_size(info.geometry.token_bytes),
              format_byte_size(info.geometry.state_bytes), info.context_length);
    info_ = info;
    const auto took = std::chrono::steady_clock::now() - born_;
    terms_.load_limit = 2 * std::chrono::ceil<std::chrono::seconds>(took) +
                        std::chrono::seconds(options_.watchdog_timeout);
    for (auto& promise : std::exchange(awaiting_, {})) {
      promise.deliver(info);
    }
  }

  template <class Handle>
  Handle supervise(Handle child) {
    monitors_.watch(self_, child, [this](const caf::error& cause) { fail(from_caf_error(cause)); });
    return child;
  }

  template <class Action>
  void guarded(const Action& action) {
    try {
      action();
    } catch (const std::exception& thrown) {
      fail(to_error(thrown));
    }
  }

  /// After a failed start the engine lives on, to tell whoever asks later.
  void fail(const error& cause) {
    const bool was_open = is_open();
    stop(cause);
    if (was_open) {
      self_->quit(to_caf_error(cause));
    }
  }

  void stop(const error& cause) {
    if (stopped_by_) {
      return;
    }
    stopped_by_ = cause;
    for (auto& promise : std::exchange(awaiting_, {})) {
      promise.deliver(to_caf_error(cause));
    }
    if (tokenizer_) {
      compat::anon_send(tokenizer_, fail_requests{cause});
    }
    stop_child(scheduler_);
    stop_child(cache_manager_);
    stop_child(group_);
  }

  template <class Handle>
  static void stop_child(const Handle& child) {
    if (child) {
      caf::anon_send_exit(child, caf::exit_reason::user_shutdown);
    }
  }

  engine_actor::pointer self_;
  engine_options options_;
  model_config model_;
  compat::monitors monitors_;
  std::chrono::steady_clock::time_point born_ = std::chrono::steady_clock::now();
  engine::group_terms terms_;
  engine::restart_limit restarts_;
  bool restarting_ = false;
  worker_group_actor group_;
  cache_manager_actor cache_manager_;
  scheduler_actor scheduler_;
  tokenizer_actor tokenizer_;
  std::vector<caf::typed_response_promise<model_info>> awaiting_;
  std::optional<model_info> info_;
  std::optional<error> stopped_by_;
};

}  // namespace

engine_actor spawn_engine(caf::actor_system& system, const engine_options& options) {
  return compat::spawn<engine_actor, engine_shell>(system, options);
}

}  // namespace troupe
