#include "troupe/server/service/metrics.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/log.hpp"

namespace troupe::server {
namespace {

double share(std::int64_t part, std::int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

std::int64_t count_in(std::int64_t bytes, std::int64_t bytes_each) {
  return bytes_each > 0 ? bytes / bytes_each : 0;
}

/// Prometheus's text format.
class exposition {
public:
  explicit exposition(std::string_view model_name) {
    for (const char character : model_name) {
      if (character == '"' || character == '\\' || character == '\n') {
        model_name_ += '\\';
      }
      model_name_ += character == '\n' ? 'n' : character;
    }
  }

  exposition& family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = name;
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
    return *this;
  }

  template <class Number>
  exposition& sample(Number value, std::string_view label = {}, std::string_view suffix = {}) {
    text_ += fmt::format("{}{}{{model_name=\"{}\"{}{}}} {}\n", name_, suffix, model_name_,
                         label.empty() ? "" : ",", label, value);
    return *this;
  }

  template <class Number>
  void gauge(std::string_view name, std::string_view help, Number value) {
    family(name, "gauge", help).sample(value);
  }

  void counter(std::string_view name, std::string_view help, std::int64_t value) {
    family(name, "counter", help).sample(value);
  }

  void buckets(std::string_view name, std::string_view help, const histogram& values) {
    family(name, "histogram", help);
    std::int64_t so_far = 0;
    for (std::size_t index = 0; index < values.bounds.size(); ++index) {
      so_far += values.counts[index];
      sample(so_far, fmt::format("le=\"{}\"", values.bounds[index]), "_bucket");
    }
    so_far += values.counts.back();
    sample(so_far, "le=\"+Inf\"", "_bucket").sample(values.sum, {}, "_sum");
    sample(so_far, {}, "_count");
  }

  std::string take() { return std::move(text_); }

private:
  std::string model_name_;
  std::string_view name_;
  std::string text_;
};

void write_by_streaming(exposition& out, std::string_view name, std::string_view help,
                        const request_metrics& requests,
                        std::int64_t request_metrics::totals::*field) {
  out.family(name, "counter", help)
      .sample(requests.by_streaming[0].*field, R"(is_streaming="false")")
      .sample(requests.by_streaming[1].*field, R"(is_streaming="true")");
}

/// The series that every tenant may see.
void write_activity(exposition& out, const request_metrics& requests, const engine_load& load) {
  write_by_streaming(out, "sglang:num_requests_total", "Requests that ran to their end.", requests,
                     &request_metrics::totals::requests);
  out.counter("sglang:num_aborted_requests_total", "Requests that were cancelled or failed.",
              requests.aborted);
  out.counter("sglang:num_retracted_requests_total", "Preemptions.", load.stats.preemptions);
  out.gauge("sglang:num_running_reqs", "Running sequences.", load.stats.running);
  out.gauge("sglang:num_queue_reqs", "Waiting sequences.", load.stats.queued);
  out.gauge("sglang:gen_throughput", "Generated tokens a second.", load.throughput);
  out.gauge("sglang:max_total_num_tokens", "The pool, in tokens of KV.", load.total_tokens);
  out.gauge("sglang:num_used_tokens", "Memory in use, in tokens of KV.", load.used_tokens);
  out.gauge("sglang:token_usage", "Share of the pool that is in use.", load.usage);
  out.counter("troupe:steps_total", "Forward passes.", load.stats.steps);
}

void write_requests(exposition& out, const request_metrics& requests) {
  write_by_streaming(out, "sglang:prompt_tokens_total", "Prompt tokens.", requests,
                     &request_metrics::totals::prompt_tokens);
  write_by_streaming(out, "sglang:generation_tokens_total", "Generated tokens.", requests,
                     &request_metrics::totals::generated_tokens);
  out.family("sglang:cached_tokens_total", "counter", "Prompt tokens that came from the cache.")
      .sample(requests.device_tokens, R"(cache_source="device")")
      .sample(requests.host_tokens, R"(cache_source="host")")
      .sample(requests.disk_tokens, R"(cache_source="storage")");
  out.buckets("sglang:time_to_first_token_seconds", "Time to the first token.",
              requests.first_token_seconds);
  out.buckets("sglang:inter_token_latency_seconds", "Time between tokens.",
              requests.between_tokens_seconds);
  out.buckets("sglang:e2e_request_latency_seconds", "Time to the last token.",
              requests.request_seconds);
  out.buckets("sglang:prompt_tokens_histogram", "Prompt lengths.", requests.prompt_tokens);
  out.buckets("sglang:uncached_prompt_tokens_histogram", "Prompt tokens computed for a request.",
              requests.uncached_prompt_tokens);
  out.buckets("sglang:generation_tokens_histogram", "Output lengths.", requests.generated_tokens);
}

void write_load(exposition& out, const engine_load& load) {
  const auto& cache = load.stats.cache;
  const auto [token_bytes, state_bytes] = load.geometry;
  const auto used_kv_bytes = std::min(cache.kv_bytes, cache.active_bytes - cache.live_state_bytes);
  out.gauge("sglang:cache_hit_rate", "Cached share of all prompt tokens.", load.hit_rate);
  out.gauge("sglang:full_token_usage", "Share of the pool that is KV in use.",
            share(used_kv_bytes, cache.pool_bytes));
  out.gauge("sglang:mamba_usage", "Share of the pool that is running sequences' states.",
            share(cache.live_state_bytes, cache.pool_bytes));
  out.gauge("sglang:kv_available_tokens", "Free memory, in tokens of KV.",
            count_in(cache.free_bytes, token_bytes));
  out.gauge("sglang:kv_evictable_tokens", "Cached tokens that no request uses.",
            count_in(cache.kv_bytes - used_kv_bytes, token_bytes));
  out.gauge("sglang:kv_used_tokens", "Tokens of KV in use.", count_in(used_kv_bytes, token_bytes));
  out.gauge("sglang:mamba_available_tokens", "Free memory, in states.",
            count_in(cache.free_bytes, state_bytes));
  out.gauge("sglang:mamba_evictable_tokens", "Cached states.", cache.checkpoints);
  out.gauge("sglang:mamba_used_tokens", "Running sequences' states.",
            count_in(cache.live_state_bytes, state_bytes));
}

void write_pool(exposition& out, const engine_stats& stats) {
  const auto& cache = stats.cache;
  out.family("troupe:pool_bytes", "gauge", "The pool's bytes, by what they hold.")
      .sample(cache.free_bytes, R"(kind="free")")
      .sample(cache.kv_bytes, R"(kind="kv")")
      .sample(cache.checkpoint_bytes, R"(kind="checkpoint")")
      .sample(cache.live_state_bytes, R"(kind="live_state")");
  out.gauge("troupe:evictable_bytes", "Cached bytes that no request uses.", cache.cached_bytes);
  out.gauge("troupe:checkpoints", "Checkpoints in the cache.", cache.checkpoints);
  out.counter("troupe:checkpoints_taken_total", "Checkpoints taken.", cache.checkpoints_taken);
  out.family("troupe:evictions_total", "counter", "Entries evicted.")
      .sample(cache.evicted_pages, R"(kind="page")")
      .sample(cache.evicted_checkpoints, R"(kind="checkpoint")");
  out.family("troupe:moves_total", "counter", "Entries moved by compaction.")
      .sample(cache.moved_pages, R"(kind="page")")
      .sample(cache.moved_states, R"(kind="state")");
  out.counter("troupe:cache_lookups_total", "Prompts looked up.", cache.lookups);
  out.counter("troupe:cache_hits_total", "Prompts that resumed from the cache.", cache.hits);
  out.counter("troupe:tokens_without_checkpoint_total",
              "Tokens whose KV matched, but were computed again for lack of a checkpoint.",
              cache.tokens_without_checkpoint);
  out.counter("troupe:prefill_tokens_total", "Prompt tokens computed.", stats.prefill_tokens);
  out.family("troupe:device_busy_seconds_total", "counter", "Time that the device computed.")
      .sample(share(stats.device_busy_us, 1'000'000));
}

void write_tiers(exposition& out, const cache_stats& cache) {
  const auto of_each = [&](std::string_view name, std::string_view type, std::string_view help,
                           std::int64_t tier_stats::*field) {
    out.family(name, type, help)
        .sample(cache.host.*field, R"(tier="host")")
        .sample(cache.disk.*field, R"(tier="disk")");
  };
  of_each("troupe:tier_capacity_bytes", "gauge", "A tier's size.", &tier_stats::capacity_bytes);
  of_each("troupe:tier_used_bytes", "gauge", "What a tier holds.", &tier_stats::used_bytes);
  of_each("troupe:tier_transfers", "gauge", "Transfers in flight.", &tier_stats::transfers);
  of_each("troupe:tier_written_bytes_total", "counter", "Bytes written to a tier.",
          &tier_stats::written_bytes);
  of_each("troupe:tier_read_bytes_total", "counter", "Bytes read from a tier.",
          &tier_stats::read_bytes);
  of_each("troupe:tier_failures_total", "counter",
          "Reads and writes that failed, found damage or took too long.", &tier_stats::failures);
}

void write_speculation(exposition& out, const speculation_stats& totals) {
  out.gauge("sglang:spec_accept_length", "Tokens that a sequence gets from a step with drafts.",
            totals.accept_length());
  out.gauge("sglang:spec_accept_rate", "Accepted share of all drafts.", totals.accept_rate());
  out.counter("troupe:draft_chains_total", "Steps of a sequence that had drafts.", totals.chains);
  out.counter("troupe:drafted_tokens_total", "Drafts that were verified.", totals.drafted_tokens);
  out.counter("troupe:accepted_draft_tokens_total", "Drafts that were accepted.",
              totals.accepted_tokens);
}

}  // namespace

void histogram::observe(double value, std::int64_t times) {
  counts[std::lower_bound(bounds.begin(), bounds.end(), value) - bounds.begin()] += times;
  sum += value * static_cast<double>(times);
}

engine_load::engine_load(const engine_stats& current, const model_info& model,
                         double tokens_per_second)
    : stats(current),
      geometry(model.geometry),
      total_tokens(count_in(current.cache.pool_bytes, geometry.token_bytes)),
      used_tokens(count_in(current.cache.active_bytes, geometry.token_bytes)),
      usage(share(current.cache.active_bytes, current.cache.pool_bytes)),
      hit_rate(share(current.cache.hit_tokens, current.cache.lookup_tokens)),
      throughput(tokens_per_second) {}

void engine_load::conceal() {
  constexpr double usage_steps = 16;  // Enough for a router, and too few to measure a prompt by.
  usage = std::ceil(usage * usage_steps) / usage_steps;
  used_tokens = static_cast<std::int64_t>(usage * static_cast<double>(total_tokens));
  is_concealed = true;
}

std::string prometheus_text(const request_metrics& requests, const counts_by_status& refusals,
                            std::int64_t restarts, const engine_load& load,
                            std::string_view model_name) {
  exposition out(model_name);
  write_activity(out, requests, load);
  out.counter("troupe:restarts_total", "Restarts of the workers.", restarts);
  out.counter("troupe:dropped_log_lines_total",
              "Lines that were dropped because nobody read the log.", log::dropped_lines());
  out.family("troupe:refusals_total", "counter", "Requests that were refused or cut off.");
  for (const auto& [status, count] : refusals) {
    out.sample(count, fmt::format(R"(status="{}")", status));
  }
  if (!load.is_concealed) {
    write_requests(out, requests);
    write_load(out, load);
    write_pool(out, load.stats);
    write_tiers(out, load.stats.cache);
    write_speculation(out, load.stats.speculation);
  }
  return out.take();
}

}  // namespace troupe::server
