#include "troupe/server/service/engine_monitor.hpp"

#include <utility>

#include "troupe/config/support/log.hpp"

namespace troupe::server {
namespace {

constexpr seconds poll_interval{1};
constexpr seconds log_interval{10};
/// A step is at most one chunk of a prefill, however long the prompt.
constexpr seconds longest_step{20};

}  // namespace

void engine_monitor::start(model_info model) {
  model_ = std::move(model);
  poll();
}

void engine_monitor::load(reply_handler<engine_load> then) {
  engine_.stats([this, then = std::move(then)](const outcome<engine_stats>& answer) {
    if (const auto* stats = std::get_if<engine_stats>(&answer)) {
      then(engine_load(*stats, model_, throughput_));
    } else {
      then(std::get<error>(answer));
    }
  });
}

void engine_monitor::probe(std::function<void(bool)> then) {
  probers_.push_back(std::move(then));
  if (probers_.size() > 1) {
    return;
  }
  engine_.stats([this](const outcome<engine_stats>& answer) {
    const auto* stats = std::get_if<engine_stats>(&answer);
    if (stats != nullptr && stats->running + stats->queued == 0) {
      generate_one_token();
    } else {
      end_probe(stats != nullptr && loop_.now() - last_progress_ < longest_step);
    }
  });
}

void engine_monitor::generate_one_token() {
  probe_request_ = engine_.generate(
      {.prompt = token_prompt{{0}}, .stop = {.max_tokens = 1}, .cache_salt = "health"},
      [this](const outcome<generation_accepted>& answer) {
        if (std::holds_alternative<error>(answer)) {
          end_probe(false);
        }
      },
      [this](const generation_delta& delta) {
        if (delta.end) {
          end_probe(!delta.end->error);
        }
      });
}

void engine_monitor::end_probe(bool healthy) {
  probe_request_.reset();
  for (const auto& then : std::exchange(probers_, {})) {
    then(healthy);
  }
}

void engine_monitor::poll() {
  engine_.stats([this](const outcome<engine_stats>& answer) {
    loop_.after(poll_interval, [this] { poll(); });
    if (const auto* stats = std::get_if<engine_stats>(&answer)) {
      observe(*stats);
    }
    follow_restarts();
  });
}

void engine_monitor::follow_restarts() {
  engine_.health([this](const outcome<engine_health>& answer) {
    const auto* state = std::get_if<engine_health>(&answer);
    if (state != nullptr && state->serving &&
        std::exchange(restarts_, state->restarts) != state->restarts) {
      engine_.await_ready([this](outcome<model_info> ready) {
        if (auto* model = std::get_if<model_info>(&ready)) {
          model_ = std::move(*model);
        }
      });
    }
  });
}

void engine_monitor::observe(const engine_stats& stats) {
  const auto now = loop_.now();
  throughput_ = static_cast<double>(stats.generated_tokens - polled_.generated_tokens) /
                std::max(seconds(now - polled_at_), poll_interval).count();
  if (stats.steps != polled_.steps || stats.running + stats.queued == 0) {
    last_progress_ = now;
  } else if (now - last_progress_ >= longest_step && probe_request_) {
    end_probe(false);
  }
  polled_ = stats;
  polled_at_ = now;
  if (now - logged_at_ >= log_interval) {
    log_progress(stats);
    logged_ = stats;
    logged_at_ = now;
  }
}

/// With the field names that SGLang's operators search for.
void engine_monitor::log_progress(const engine_stats& stats) {
  if (stats.steps == logged_.steps) {
    return;
  }
  log::info(
      "#new-seq: {}, #new-token: {}, #cached-token: {}, #running-req: {}, #queue-req: {}, "
      "token usage: {:.2f}, gen throughput (token/s): {:.1f}",
      stats.cache.lookups - logged_.cache.lookups, stats.prefill_tokens - logged_.prefill_tokens,
      stats.cache.hit_tokens - logged_.cache.hit_tokens, stats.running, stats.queued,
      engine_load(stats, model_, throughput_).usage,
      static_cast<double>(stats.generated_tokens - logged_.generated_tokens) /
          seconds(polled_at_ - logged_at_).count());
}

}  // namespace troupe::server
