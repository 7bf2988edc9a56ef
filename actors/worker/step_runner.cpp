#include "troupe/actors/worker/step_runner.hpp"

#include <algorithm>
#include <numeric>

#include "troupe/actors/worker/draft_layout.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe::worker {
namespace {

constexpr std::int32_t most_mixed_graph_rows = 16;

/// Quantisers often drop a checkpoint's head, so unless it was asked for, the model runs without.
std::unique_ptr<draft_head> load_draft_head(const model_config& config, const decoder& model,
                                            const model_setup& setup, draft_source wanted) {
  if (setup.limits.chain_tokens == 0 || wanted == draft_source::suffix) {
    return nullptr;
  }
  if (!config.spec->draft_head) {
    if (wanted == draft_source::head) {
      throw failure(errc::invalid_options,
                    "speculative-algorithm asks for an MTP head, but Troupe knows of none in this "
                    "model; leave the option out");
    }
    return nullptr;
  }
  try {
    auto head = std::make_unique<draft_head>(*config.spec->draft_head, model, setup);
    // Ranks must agree, so only a lone one weighs the head against its memory.
    const auto left = setup.device.measure_memory().total_bytes - model.weight_bytes();
    if (wanted != draft_source::head && setup.shard.ranks == 1 && 4 * head->weight_bytes() > left) {
      throw failure(errc::out_of_memory, "it takes over a quarter of what the weights leave");
    }
    return head;
  } catch (const failure& cause) {
    const errc code = cause.to_error().code;
    if (wanted == draft_source::head ||
        (code != errc::invalid_model && code != errc::out_of_memory)) {
      throw;
    }
    log::info("drafting without the model's MTP head: {}", cause.what());
    return nullptr;
  }
}

/// The most that drafts add to a step's tables: those of the rounds, and what belongs to chains.
std::int64_t draft_table_capacity(const kernels::step_limits& limits,
                                  const attention_policy& policy, std::int32_t max_context) {
  const kernels::step_limits of_rounds{limits.chain_tokens, limits.chain_tokens};
  const std::size_t rows = limits.tokens + limits.chain_tokens + limits.checkpoints;
  return step_tables::capacity(of_rounds, policy, max_context) +
         static_cast<std::int64_t>(
             rows * (sizeof(kernels::earlier_output) + sizeof(kernels::last_output)) +
             (limits.sequences + limits.chain_tokens) * sizeof(kernels::hopeful_rows)) +
         std::int64_t{max_chain_tokens} * 16 * transfer_arena::alignment;
}

/// A step has a graph for its exact size, since rows of padding could touch a live state. Chains of
/// unequal lengths, or among many decodes, come in too many shapes to be worth recording, and such
/// steps are long enough to hide their launches.
std::optional<std::int64_t> graph_shape_of(const step_layout& layout) {
  const auto& chains = layout.chain_attention;
  const std::int64_t length = chains.empty() ? 0 : chains.front().tokens;
  const bool is_mixed = !chains.empty() && layout.decode_rows > 0;
  if (layout.rows > layout.chained_rows || (is_mixed && layout.rows > most_mixed_graph_rows) ||
      !std::ranges::all_of(chains, [&](const auto& chain) { return chain.tokens == length; })) {
    return std::nullopt;
  }
  return length << 40U | std::ssize(chains) << 20U | layout.decode_rows;
}

}  // namespace

float queued_step::experts_per_layer() const {
  const std::span counts(distinct_experts.host, expert_layers);
  return std::accumulate(counts.begin(), counts.end(), 0.0F) /
         static_cast<float>(std::max(expert_layers, 1));
}

step_runner::step_runner(const model_config& config, const model_setup& setup,
                         const worker_settings& settings)
    : device_(setup.device),
      policy_(setup.policy),
      model_(config, setup),
      head_(load_draft_head(config, model_, setup, settings.drafts)),
      journals_(geometry(), setup.limits.sequences, model_.journals()),
      sampler_(setup, config.vocab_size, model_.head()),
      tables_(device_, step_tables::capacity(setup.limits, policy_, settings.max_context) +
                           draft_table_capacity(setup.limits, policy_, settings.max_context) +
                           sampler::table_capacity(setup.limits)),
      results_(device_, sampler::result_capacity(setup.limits) +
                            model_.expert_layers() * transfer_arena::alignment),
      has_drafted_(setup.limits.sequences) {}

void step_runner::queue_catch_up(const batch& work, const pool_memory& pool) {
  if (const auto due = journals_.take_due(work); !due.empty()) {
    model_.catch_up(pool, due);
  }
}

queued_step step_runner::queue_pass(const batch& work, const pool_memory& pool) {
  for (const auto& setup : work.seats) {
    sampler_.set_up(setup);
  }
  auto layout = lay_out(work.sequences, policy_);
  layout.decode_journals = journals_.plan(work);
  if (!head_) {  // A draft head reads every row.
    drop_unread_rows(layout, work.sequences);
  }
  // What a graph reads or writes comes first in both arenas, where its address does not vary.
  tables_.begin_step();
  results_.begin_step();
  queued_step step{.tables = {layout, tables_},
                   .distinct_experts = results_.take<std::int32_t>(model_.expert_layers()),
                   .expert_layers = model_.expert_layers(),
                   .graph_shape = graph_shape_of(layout)};
  step.sampling = sampler_.prepare(work.sequences, layout, step.tables.sources, tables_, results_);

  std::vector<kernels::hopeful_rows> hopeful;
  add_hopeful(hopeful, work.sequences, layout, step.tables, step.sampling);
  const auto drafts = head_ ? lay_out_drafts(work.sequences, layout) : draft_layout{};
  std::vector<queued_round> rounds;
  for (const draft_round& round : drafts.rounds) {
    rounds.push_back({{round.layout, tables_},
                      tables_.put(round.earlier).device,
                      sampler_.prepare_guesses(round, static_cast<std::int32_t>(rounds.size()),
                                               step.tables.sources, tables_, results_)});
    rounds.back().sampling.head = head_->rough_head();
    add_hopeful(hopeful, round.sequences, round.layout, rounds.back().tables,
                rounds.back().sampling);
  }
  for (const auto& sequence : work.sequences) {
    has_drafted_[sequence.seat.value()] = !sequence.drafts.empty();
  }
  const auto* const earlier = tables_.put(drafts.earlier).device;
  step.last_outputs = tables_.put(drafts.last_outputs);
  const kernels::rewind_op rewind{tables_.put(hopeful), sampler_.seats()};
  tables_.upload();

  device_.rewind(rewind);
  for (const queued_round& round : rounds) {
    sampler_.compute(round.sampling,
                     head_->guess({round.tables, pool, sampler_.seats()}, round.earlier));
    sampler_.draw(round.sampling, nullptr);
  }
  if (layout.result_rows == 0) {  // The last mixture may not run.
    device_.fill(step.distinct_experts.device, 0,
                 step.expert_layers * std::int64_t{sizeof(std::int32_t)});
  }
  const forward_step pass{step.tables, pool, sampler_.seats(), step.distinct_experts.device};
  run(step.graph_shape, [&] { model_.forward(pass); });
  if (head_) {
    head_->follow(pass, earlier);
  }
  sampler_.compute(step.sampling, model_.hidden(layout.result_rows));
  return step;
}

void step_runner::queue_draws(const queued_step& step, const pool_memory& pool,
                              const std::vector<token_mask>* masks) {
  sampler_.draw(step.sampling, masks);
  const forward_step pass{step.tables, pool, sampler_.seats()};
  if (head_) {
    head_->keep_outputs(pass, step.last_outputs);
  }
  if (step.tables.chain_rows() > 0 && model_.has_folds()) {
    // The fold's graph has the negated shape of its pass.
    run(step.graph_shape ? std::optional(-*step.graph_shape) : std::nullopt,
        [&] { model_.fold(pass); });
  }
  results_.download();
}

void step_runner::add_hopeful(std::vector<kernels::hopeful_rows>& hopeful,
                              const std::vector<batch_sequence>& sequences,
                              const step_layout& layout, const step_tables& tables,
                              const sampling_step& sampling) {
  const auto* next_chain = tables.chain_attention.device;
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    const batch_sequence& sequence = sequences[index];
    const std::int32_t row = layout.first_rows[index];
    const auto* const chain = sequence.drafts.empty() ? nullptr : next_chain++;
    if (sequence.tokens.empty() && has_drafted_[sequence.seat.value()]) {
      hopeful.push_back({.seat = sequence.seat,
                         .rows = sequence.length(),
                         .positions = tables_.writable(tables.positions + row),
                         .slots = tables_.writable(tables.slots + row),
                         .draws = tables_.writable(sampling.parameters.device +
                                                   sampling.sequences[index].first_draw.value()),
                         .attention = tables_.writable(
                             chain != nullptr ? chain : tables.decode_attention.device + row),
                         .pages = tables.pages});
    }
  }
}

void step_runner::run(std::optional<std::int64_t> shape, const std::function<void()>& operations) {
  shape ? device_.run_recorded(*shape, operations) : operations();
}

}  // namespace troupe::worker
