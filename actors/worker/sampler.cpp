#include "troupe/actors/worker/sampler.hpp"

#include <algorithm>
#include <cmath>

namespace troupe::worker {
namespace {

using kernels::bf16;
using kernels::matrix;

/// Room for the stop tokens of a request and of its model.
constexpr std::size_t max_seat_stop_tokens = std::size_t{2} * max_stop_tokens;

template <class T>
std::int32_t count(const std::vector<T>& values) {
  return static_cast<std::int32_t>(values.size());
}

template <class T>
void clear(kernels::backend& device, matrix<T> values) {
  device.fill(values.data, 0, values.rows * values.stride * std::int64_t{sizeof(T)});
}

/// Appends the row's biases, and its bans as biases of -inf.
kernels::sampler_row describe_draw(const seat_setup& seat, std::int32_t position,
                                   std::vector<logit_bias>& biases) {
  const auto first_bias = count(biases);
  std::ranges::copy(seat.sampling.logit_biases, std::back_inserter(biases));
  const auto bans = seat.banned_until > 0 ? count(seat.stop_tokens) : 0;
  for (const token_id token : std::span(seat.stop_tokens).first(bans)) {
    biases.push_back({token, -INFINITY});
  }
  const auto& sampling = seat.sampling;
  return {.seat = seat.seat,
          .position = position,
          .seed = sampling.seed.value(),
          .temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .has_penalties = sampling.has_penalties(),
          .frequency_penalty = sampling.frequency_penalty,
          .presence_penalty = sampling.presence_penalty,
          .repetition_penalty = sampling.repetition_penalty,
          .first_bias = first_bias,
          .biases = count(sampling.logit_biases),
          .bans = bans,
          .banned_until = seat.banned_until};
}

score_arrays take_scores(transfer_arena& results, std::int32_t rows, std::int32_t top_count) {
  return {results.take<float>(rows), results.take<token_logprob>(std::int64_t{rows} * top_count),
          top_count};
}

kernels::score_op describe_scoring(const score_arrays& into, std::int32_t first_row,
                                   matrix<float> logits, const token_id* tokens) {
  const matrix<token_logprob> top{into.top.device, 0, into.top_count, into.top_count};
  return {.logprobs = into.logprobs.device + first_row,
          .top = top.row_range(first_row, logits.rows),
          .logits = logits,
          .tokens = tokens + first_row};
}

token_score read_score(const score_arrays& scores, std::int32_t row, token_id token,
                       std::int32_t top_count) {
  const auto* top = scores.top.host + std::int64_t{row} * scores.top_count;
  return {{token, scores.logprobs.host[row]}, {top, top + top_count}};
}

}  // namespace

std::vector<sequence_result> sampling_step::read() const {
  std::vector<sequence_result> results;
  results.reserve(sequences.size());
  for (const auto& entry : sequences) {
    sequence_result result{.id = entry.id};
    bool finite = true;
    for (auto row = entry.first_scored; row < entry.first_scored + entry.scored; ++row) {
      result.prompt_scores.push_back(
          read_score(prompt_scores, row, scored_tokens.host[row], entry.top_count));
      finite = finite && std::isfinite(result.prompt_scores.back().actual.logprob);
    }
    const auto draws = entry.chain ? accepted.host[*entry.chain] + 1 : entry.first_draw ? 1 : 0;
    for (std::int32_t draw = 0; draw < draws; ++draw) {
      const auto row = entry.first_draw.value() + draw;
      const token_id token = tokens.host[row];
      finite = finite && token != kernels::no_token;
      result.tokens.push_back(token);
      if (entry.scores_output) {
        result.scores.push_back(read_score(output_scores.value(), row, token, entry.top_count));
      }
    }
    results.push_back(finite ? std::move(result)
                             : sequence_result{.id = entry.id, .not_finite = true});
  }
  return results;
}

sampler::sampler(const model_setup& setup, std::int32_t vocabulary, matrix<const bf16> head)
    : device_(setup.device),
      ranks_(setup.ranks),
      shard_(setup.shard),
      vocabulary_(vocabulary),
      head_(head),
      seat_count_(setup.limits.sequences),
      max_rows_(seat_count_ + setup.limits.chain_tokens),
      seats_(seat_count_),
      seat_states_(device_, 1, seat_count_),
      token_counts_(device_, seat_count_, vocabulary),
      selected_(device_, max_rows_, head.columns),
      logits_(device_, shard_.rank == 0 ? max_rows_ : 0, vocabulary),
      logit_parts_(device_, shard_.ranks > 1 ? shard_.ranks * max_rows_ : 0, run_width()),
      mask_words_(kernels::ceil_div(vocabulary, 32)),
      masks_(device_, kernels::round_up<std::int64_t>(std::int64_t{4} * max_rows_ * mask_words_,
                                                      transfer_arena::alignment)) {
  device_.reserve_sampling(vocabulary);
  clear(device_, seat_states_.view(1, seat_count_));
}

// A draft may be drawn twice: as a guess, and in its chain.
std::int64_t sampler::table_capacity(const kernels::step_limits& limits) {
  constexpr std::size_t each_draw = sizeof(std::int32_t) + sizeof(kernels::sampler_row) +
                                    sizeof(kernels::drawn_chain) +
                                    max_logit_biases * sizeof(logit_bias) +
                                    max_seat_stop_tokens * (sizeof(logit_bias) + sizeof(token_id));
  constexpr std::size_t each_token = sizeof(std::int32_t) + sizeof(token_id);
  return static_cast<std::int64_t>((limits.sequences + 2 * limits.chain_tokens) * each_draw +
                                   limits.tokens * each_token) +
         (7 + 3 * max_drafts) * transfer_arena::alignment;
}

std::int64_t sampler::result_capacity(const kernels::step_limits& limits) {
  constexpr std::int64_t each_row =
      sizeof(token_id) + sizeof(float) + max_top_logprobs * sizeof(token_logprob);
  return (limits.sequences + limits.tokens + 2 * limits.chain_tokens) * each_row +
         (6 + max_drafts) * transfer_arena::alignment;
}

void sampler::set_up(const seat_setup& setup) {
  if (setup.sampling.has_penalties()) {
    std::vector<std::uint32_t> counts(vocabulary_);
    for (std::int32_t position = 0; position < count(setup.history); ++position) {
      auto& entry = counts[setup.history[position]];
      entry = position < setup.prompt_tokens ? entry | kernels::in_prompt_flag : entry + 1;
    }
    device_.upload(token_counts_.view(seat_count_, vocabulary_).row(setup.seat.value()),
                   counts.data(), vocabulary_ * std::int64_t{sizeof(std::uint32_t)});
  }
  seats_[setup.seat.value()] = {.seat = setup.seat,
                                .sampling = setup.sampling,
                                .output_logprobs = setup.output_logprobs,
                                .top_logprobs = std::min(setup.top_logprobs, vocabulary_),
                                .banned_until = setup.banned_until,
                                .stop_tokens = setup.stop_tokens};
}

sampling_step sampler::prepare(const std::vector<batch_sequence>& sequences,
                               const step_layout& layout, const kernels::token_source* sources,
                               transfer_arena& tables, transfer_arena& results) const {
  sampling_step step{.head = head_, .sources = sources};
  std::vector<std::int32_t> drawn_rows;
  std::vector<kernels::sampler_row> parameters;
  std::vector<logit_bias> biases;
  std::vector<kernels::drawn_chain> chains;
  std::vector<token_id> stop_tokens;
  std::vector<std::int32_t> scored_rows;
  std::vector<token_id> scored_tokens;
  std::optional<std::int32_t> output_top_count;
  std::int32_t prompt_top_count = 0;
  std::int32_t masks = 0;

  for (std::size_t index = 0; index < sequences.size(); ++index) {
    const auto& sequence = sequences[index];
    const auto& seat = seats_[sequence.seat.value()];
    const auto first_row = layout.first_rows[index];
    step.sequences.push_back({.id = sequence.id,
                              .scores_output = seat.output_logprobs,
                              .top_count = seat.top_logprobs,
                              .first_scored = count(scored_rows),
                              .scored = count(sequence.scored_tokens)});
    for (std::int32_t at = 0; at < count(sequence.scored_tokens); ++at) {
      scored_rows.push_back(first_row + sequence.scored_from + at);
      scored_tokens.push_back(sequence.scored_tokens[at]);
      prompt_top_count = std::max(prompt_top_count, seat.top_logprobs);
    }
    if (!sequence.sample) {
      continue;
    }
    const auto drafts = count(sequence.drafts);
    step.sequences.back().first_draw = count(drawn_rows);
    auto draw = describe_draw(seat, sequence.end() - drafts, biases);
    if (drafts > 0) {
      draw.use = kernels::draw_use::in_chain;
      draw.first_source = first_row;
      step.sequences.back().chain = count(chains);
      chains.push_back(
          {count(drawn_rows), 1 + drafts, count(stop_tokens), count(seat.stop_tokens)});
      std::ranges::copy(seat.stop_tokens, std::back_inserter(stop_tokens));
    }
    const bool is_masked = sequence.masked && shard_.rank == 0;
    if (is_masked) {
      step.masked.push_back({sequence.id, 1 + drafts});
    }
    for (; draw.drafts <= drafts; ++draw.drafts, ++draw.position) {
      draw.mask = is_masked ? masks++ : kernels::no_mask;
      drawn_rows.push_back(
          layout.result_row_of(first_row + sequence.length() - 1 - drafts + draw.drafts));
      parameters.push_back(draw);
    }
    if (seat.output_logprobs) {
      output_top_count = std::max(output_top_count.value_or(0), seat.top_logprobs);
    }
  }

  step.drawn_rows = tables.put(drawn_rows);
  step.parameters = tables.put(parameters);
  step.biases = tables.put(biases).device;
  step.chains = tables.put(chains);
  step.stop_tokens = tables.put(stop_tokens).device;
  step.scored_rows = tables.put(scored_rows);
  step.scored_tokens = tables.put(scored_tokens);
  step.tokens = results.take<token_id>(count(drawn_rows));
  step.accepted = results.take<std::int32_t>(count(chains));
  step.prompt_scores = take_scores(results, count(scored_rows), prompt_top_count);
  if (output_top_count) {
    step.output_scores = take_scores(results, count(drawn_rows), *output_top_count);
  }
  return step;
}

sampling_step sampler::prepare_guesses(const draft_round& round, std::int32_t index,
                                       const kernels::token_source* sources, transfer_arena& tables,
                                       transfer_arena& results) const {
  sampling_step step{.head = head_, .sources = sources};
  std::vector<kernels::sampler_row> parameters;
  std::vector<logit_bias> biases;
  for (const auto& sequence : round.sequences) {
    step.sequences.push_back({.id = sequence.id, .first_draw = count(parameters)});
    auto draw = describe_draw(seats_[sequence.seat.value()], sequence.end(), biases);
    draw.use = kernels::draw_use::draft;
    draw.first_source = round.chain_starts[parameters.size()];
    draw.drafts = index;
    parameters.push_back(draw);
  }
  step.drawn_rows = tables.put(round.layout.first_rows);
  step.parameters = tables.put(parameters);
  step.biases = tables.put(biases).device;
  step.tokens = results.take<token_id>(count(parameters));
  return step;
}

void sampler::compute(const sampling_step& step, matrix<const bf16> hidden) {
  const auto& scored = step.scored_rows;
  for (std::int32_t first = 0; first < scored.size(); first += max_rows_) {
    const auto rows = std::min(max_rows_, scored.size() - first);
    const auto logits = compute_logits(step.head, hidden,
                                       {scored.host.subspan(first, rows), scored.device + first});
    if (shard_.rank == 0) {
      device_.score(describe_scoring(step.prompt_scores, first, logits, step.scored_tokens.device));
    }
  }
  if (!step.drawn_rows.empty()) {
    compute_logits(step.head, hidden, step.drawn_rows);
  }
}

void sampler::draw(const sampling_step& step, const std::vector<token_mask>* masks) {
  if (step.drawn_rows.empty()) {
    return;
  }
  if (shard_.rank == 0) {
    const auto logits = logits_.view(step.drawn_rows.size(), vocabulary_);
    const kernels::sample_op draws{.tokens = step.tokens.device,
                                   .logits = logits,
                                   .rows = step.parameters,
                                   .biases = step.biases,
                                   .seats = seat_states_.data(),
                                   .token_counts = token_counts_.view(seat_count_, vocabulary_),
                                   .masks = upload_masks(step, masks),
                                   .sources = step.sources};
    device_.sample(draws);
    device_.accept({step.accepted.device, step.chains, step.stop_tokens, draws});
    if (step.output_scores) {
      device_.score(describe_scoring(*step.output_scores, 0, logits, step.tokens.device));
    }
  } else {
    clear(device_, seat_states_.view(1, seat_count_));  // The sum is then the first rank's.
    clear(device_, matrix<std::int32_t>{step.accepted.device, step.chains.size(), 1, 1});
  }
  constexpr std::int32_t words = sizeof(kernels::seat_state) / sizeof(std::int32_t);
  ranks_.all_reduce(matrix<std::int32_t>{seat_states_.data()->tokens, seat_count_, words, words});
}

// A draft without a mask gets one that allows nothing, and so is not accepted.
matrix<const std::uint32_t> sampler::upload_masks(const sampling_step& step,
                                                  const std::vector<token_mask>* masks) {
  const auto is_whole = [&](const auto& words) { return count(words) == mask_words_; };
  const auto fits = [&](const token_mask& mask, const sampling_step::masked_sequence& sequence) {
    return mask.id == sequence.id && (mask.is_unread || is_whole(mask.allowed)) &&
           std::ranges::all_of(mask.after_drafts, is_whole);
  };
  if (masks != nullptr && !std::ranges::equal(*masks, step.masked, fits)) {
    throw failure(errc::internal, "the worker refuses masks that do not fit their batch");
  }
  if (step.masked.empty()) {
    return {};
  }
  std::int32_t rows = 0;
  for (const auto& sequence : step.masked) {
    rows += sequence.draws;
  }
  masks_.begin_step();
  const auto words = masks_.take<std::uint32_t>(std::int64_t{rows} * mask_words_);
  auto* to = words.host;
  for (std::size_t index = 0; index < step.masked.size(); ++index) {
    const token_mask* mask =
        masks != nullptr && !(*masks)[index].is_unread ? &(*masks)[index] : nullptr;
    to = mask != nullptr ? std::ranges::copy(mask->allowed, to).out
                         : std::fill_n(to, mask_words_, ~0U);
    for (std::int32_t draft = 0; draft + 1 < step.masked[index].draws; ++draft) {
      to = mask != nullptr && draft < count(mask->after_drafts)
               ? std::ranges::copy(mask->after_drafts[draft], to).out
               : std::fill_n(to, mask_words_, 0U);
    }
  }
  masks_.upload();
  return {words.device, rows, mask_words_, mask_words_};
}

matrix<float> sampler::compute_logits(const kernels::weight_matrix& head, matrix<const bf16> hidden,
                                      kernels::mirrored<std::int32_t> rows) {
  const auto has_gap = [](std::int32_t row, std::int32_t next) { return next != row + 1; };
  auto input = hidden.row_range(rows.host.front(), rows.size());
  if (std::adjacent_find(rows.host.begin(), rows.host.end(), has_gap) != rows.host.end()) {
    const auto selected = selected_.view(rows.size(), hidden.columns);
    device_.select_rows({.out = selected, .in = hidden, .rows = rows.device});
    input = selected;
  }
  const matrix<float> logits = shard_.rank == 0 ? logits_.view(rows.size(), vocabulary_)
                                                : matrix<float>{.rows = rows.size()};
  if (shard_.ranks == 1) {
    device_.logits({.out = logits, .in = input, .weight = head});
    return logits;
  }
  const auto parts = logit_parts_.view(shard_.ranks * rows.size(), run_width());
  const auto own = parts.row_range(shard_.rank * rows.size(), rows.size());
  device_.logits({.out = own.column_range(0, head_.rows), .in = input, .weight = head});
  ranks_.gather_columns(logits, parts);
  return logits;
}

std::int32_t sampler::run_width() const {
  return vocabulary_share(vocabulary_, {.rank = 0, .ranks = shard_.ranks}).count();
}

}  // namespace troupe::worker
