#include "troupe/tests/simulation/fake_engine.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "troupe/actors/cache_manager/pool_sizing.hpp"

namespace troupe::simulation {

std::vector<token_id> text(std::int32_t topic, std::int32_t length) {
  constexpr token_id words_a_topic = 1000;
  std::vector<token_id> tokens(length);
  for (std::int32_t index = 0; index < length; ++index) {
    tokens[index] = (topic + 1) * words_a_topic + index % words_a_topic;
  }
  return tokens;
}

std::vector<token_id> join(std::vector<token_id> first, const std::vector<token_id>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

fake_engine::fake_engine(cache_geometry geometry, const engine_options& options)
    : options_(options), scheduler_(options) {
  size_pool(geometry);
  start_worker();
}

void fake_engine::size_pool(cache_geometry geometry) {
  const worker_report report{
      .geometry = geometry,
      .free_bytes = 1 << 30,
      .host = {1 << 30, 1 << 28},
      .has_draft_head = options_.speculative_algorithm == draft_source::head};
  pool_ = cache::size_pool(options_, std::array{report});
}

void fake_engine::start_worker() {
  builder_.emplace(options_, pool_, pool_identity{}, builder_ ? builder_->stats() : cache_stats{});
  worker_.emplace(bind_worker{.geometry = pool_.worker.geometry,
                              .pool_bytes = pool_.pool_bytes,
                              .host_bytes = pool_.host_bytes},
                  options_.max_running_requests, options_.step_tokens(), &disk_);
}

void fake_engine::crash() {
  ++crashes_;
  in_flight_.clear();
  scheduler_.lose_workers();
  start_worker();
}

void fake_engine::crash(std::int64_t pool_bytes) {
  options_.cache_memory = pool_bytes;
  size_pool(pool_.worker.geometry);
  crash();
  scheduler_.limit_context(pool_.max_sequence_tokens);
  for (auto& [id, outputs] : expected_) {
    const std::int64_t room = pool_.max_sequence_tokens - replies_.at(id).prompt_tokens -
                              std::ssize(replies_.at(id).tokens);
    if (std::ssize(outputs) > room && room > 0) {
      outputs.resize(room);
      outputs.back().end = generation_end{.reason = finish_reason::length};
    } else if (!outputs.empty() && room <= 0) {
      outputs = {{.id = id, .end = generation_end{.reason = finish_reason::failed}}};
    }
  }
}

void fake_engine::poison(sequence_id id, std::int32_t position) {
  poison_ = {id, position};
}

bool fake_engine::holds_poison(const batch& work) const {
  return poison_ &&
         std::any_of(work.sequences.begin(), work.sequences.end(), [&](const auto& share) {
           return share.id == poison_->first && share.end() > poison_->second;
         });
}

sequence_id fake_engine::submit(sequence_spec spec, std::size_t samples) {
  spec.logprobs.output = true;
  const sequence_id first{replies_.size()};
  std::vector<std::uint64_t> seeds(samples);
  std::iota(seeds.begin(), seeds.end(), spec.sampling.seed.value_or(0));
  scheduler_.submit({spec, first, seeds});
  for (const std::uint64_t seed : seeds) {
    const sequence_id id{replies_.size()};
    spec.sampling.seed = seed;
    std::vector<sequence_output> cold = run_cold(id, spec, pool_.worker.geometry.has_state());
    if (std::ssize(spec.prompt) + spec.max_tokens > pool_.max_sequence_tokens) {
      cold = {{.id = id, .end = generation_end{.reason = finish_reason::failed}}};
    }
    expected_[id].assign(cold.begin(), cold.end());
    replies_[id] = {.prompt_tokens = std::ssize(spec.prompt)};
    if (spec.masked) {
      masked_.insert(id);
      owed_masks_.push_back(id);
    }
  }
  return first;
}

void fake_engine::drop(sequence_id id) {
  scheduler_.drop(std::array{id});
  expected_.at(id).clear();
}

bool fake_engine::step() {
  do {
    plan();
  } while (run_tier_jobs());
  if (in_flight_.empty() || scheduler_.awaits_masks()) {
    return false;
  }
  if (holds_poison(in_flight_.front())) {
    crash();
    return true;
  }
  batches_.push_back(std::move(in_flight_.front()));
  in_flight_.pop_front();
  worker_->forward(batches_.back());
  step_result result = worker_->sample(batches_.back(), masks_[batches_.back().step], 1);
  step_us_.push_back(result.device_us);
  scheduler_.on_result(std::move(result));
  plan();
  return true;
}

/// Returns whether anything happened.
bool fake_engine::run_tier_jobs() {
  bool has_run = false;
  for (; !in_flight_.empty() && in_flight_.front().sequences.empty(); in_flight_.pop_front()) {
    worker_->forward(in_flight_.front());
  }
  while (!holds_tier_jobs_ && worker_->tiers().ready() > 0) {
    worker_->tiers().run(0, false);
  }
  for (const tier_report& report : worker_->tiers().take_reports()) {
    builder_->tiers()->on_report(report);
    has_run = true;
  }
  if (auto work = builder_->take_tier_work()) {
    in_flight_.push_back(std::move(*work));
    has_run = true;
  }
  if (builder_->tiers() != nullptr && builder_->tiers()->take_news()) {
    scheduler_.on_tiers_ready();
    has_run = true;
  }
  std::ranges::move(builder_->take_events(), std::back_inserter(events_));
  return has_run;
}

void fake_engine::flush() {
  scheduler_.forget_replies();
  builder_->flush();
  drain();
}

void fake_engine::save() {
  builder_->tiers()->start_saving();
  drain();
  TROUPE_ENSURE(!builder_->tiers()->is_saving());
}

void fake_engine::drain() {
  while (step()) {
  }
  TROUPE_ENSURE(scheduler_.is_empty() && builder_->stats().active_bytes == 0);
  for (const auto& [id, outputs] : expected_) {
    TROUPE_ENSURE(outputs.empty());
  }
}

const reply& fake_engine::run(sequence_spec spec) {
  const sequence_id id = submit(std::move(spec));
  drain();
  return reply_to(id);
}

std::int32_t fake_engine::hit(std::vector<token_id> prompt, std::vector<std::int32_t> boundaries) {
  return run({.prompt = std::move(prompt), .boundaries = std::move(boundaries), .max_tokens = 1})
      .cache.cached_tokens;
}

engine_stats fake_engine::stats() const {
  engine_stats stats = scheduler_.stats();
  stats.cache = builder_->stats();
  return stats;
}

void fake_engine::pay_masks() {
  std::erase_if(owed_masks_, [&](sequence_id id) {
    if (id != held_) {
      const reply& so_far = replies_.at(id);
      scheduler_.on_masks(
          {{fake_mask(id, so_far.prompt_tokens, so_far.tokens.size(), so_far.drafts)}});
    }
    return id != held_;
  });
}

void fake_engine::plan() {
  pay_masks();
  for (pass_on_masks(); auto next = scheduler_.next_plan(); pass_on_masks()) {
    cache::built_step built = builder_->build(std::move(*next));
    builder_->audit();
    if (built.batch) {
      in_flight_.push_back(std::move(*built.batch));
    }
    scheduler_.on_planned(std::move(built.planned));
  }
  collect_output();
}

void fake_engine::pass_on_masks() {
  for (step_masks& complete : scheduler_.take_masks()) {
    masks_[complete.step] = std::move(complete.masks);
  }
}

void fake_engine::collect_output() {
  for (const sequence_output& output : scheduler_.take_output().sequences) {
    auto& expected = expected_.at(output.id);
    if (poison_ && output.id == poison_->first && output.end && output.end->error) {
      expected = {output};
    }
    // A cold run has an output for each token.
    sequence_output whole{.id = output.id};
    do {
      TROUPE_ENSURE(!expected.empty());
      const sequence_output& next = expected.front();
      std::ranges::copy(next.tokens, std::back_inserter(whole.tokens));
      std::ranges::copy(next.scores, std::back_inserter(whole.scores));
      std::ranges::copy(next.prompt_scores, std::back_inserter(whole.prompt_scores));
      whole.end = next.end;
      expected.pop_front();
    } while (whole.tokens.size() < output.tokens.size());
    TROUPE_ENSURE(same_output(output, whole));
    reply& answer = replies_.at(output.id);
    if (answer.tokens.empty()) {
      answer.first_step = std::ssize(batches_);
    }
    answer.tokens.insert(answer.tokens.end(), output.tokens.begin(), output.tokens.end());
    answer.cache = output.cache;
    answer.end = output.end;
    answer.drafts = output.drafts;
    if (!output.end && masked_.contains(output.id)) {
      owed_masks_.push_back(output.id);
    }
  }
}

}  // namespace troupe::simulation
