// Prints a draft head's logits, which no route shows, for test_speculation.py: first through the
// model's own head, and then through the rough copy that guesses are drawn from.
//
//   troupe_draft_probe MODEL cpu|cuda PROMPT_TOKENS GUESS < tokens
//
// It resumes from a checkpoint and decodes the given tokens with two drafts a step, as an engine
// would that is a step ahead. Masks force the tokens, and a bias makes every guess GUESS. The
// linker diverts `sampler::compute` to see the head's rows.
#include <iostream>
#include <iterator>

#include "troupe/actors/worker/step_runner.hpp"
#include "troupe/tests/kernels/harness/device_array.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe::testing {

using hidden_rows = kernels::matrix<const kernels::bf16>;
void real_compute(worker::sampler* self, const worker::sampling_step& step,
                  hidden_rows hidden) asm("__real_" COMPUTE_SYMBOL);
void diverted_compute(worker::sampler* self, const worker::sampling_step& step,
                      hidden_rows hidden) asm("__wrap_" COMPUTE_SYMBOL);

namespace {

constexpr std::int32_t printed_logits = 16;
constexpr std::int32_t drafts = 2;
constexpr std::int32_t max_context = 2048;

std::function<void(std::int32_t round, hidden_rows, const kernels::weight_matrix&)> on_guess;

std::vector<std::uint32_t> allowing(token_id token, std::int32_t vocabulary) {
  std::vector<std::uint32_t> words(kernels::ceil_div(vocabulary, 32));
  words.at(token / 32) = 1U << (token % 32);
  return words;
}

void probe(const std::string& folder, bool on_gpu, std::int32_t prompt_tokens, token_id guess,
           const std::vector<token_id>& tokens) {
  const kernels::step_limits limits{max_context, 4, 4, max_chain_tokens};
  const auto device =
      on_gpu ? kernels::make_cuda_backend(limits, {}) : kernels::make_cpu_backend(limits, 1);
  const auto ranks = kernels::make_collective(*device, {}, {});
  const auto config = read_model_config(folder);
  const worker::model_setup setup{*device, *ranks, {}, {folder}, limits, {{}, 64, max_context}};
  worker::step_runner runner(config, setup,
                             {.max_context = max_context, .drafts = draft_source::head});
  const worker::decoder model(config, setup);
  const auto& geometry = runner.geometry();
  const auto first_page = 2 * geometry.state_bytes / geometry.page_bytes() + 1;
  worker::pool_memory pool(*device, geometry,
                           (first_page + pages_for(max_context)) * geometry.page_bytes());

  std::int32_t position = prompt_tokens;
  on_guess = [&](std::int32_t round, hidden_rows hidden, const kernels::weight_matrix& rough_head) {
    std::cout << position << ' ' << round << ' ';
    for (const auto& head : {kernels::weight_matrix(model.head()), rough_head}) {
      const device_array<float> logits(*device, config.vocab_size);
      device->logits({logits.as_matrix(config.vocab_size), hidden, head});
      std::copy_n(logits.download().begin(), printed_logits,
                  std::ostream_iterator<float>(std::cout, " "));
    }
    std::cout << '\n';
  };

  batch work{.seats = {{.sampling = {.temperature = 0, .logit_biases = {{guess, 100}}, .seed = 0}}},
             .sequences = {{.tokens = {tokens.begin(), tokens.begin() + prompt_tokens + 9},
                            .state = state_at(0),
                            .checkpoints = {{prompt_tokens, state_at(1)}}}}};
  batch_sequence& share = work.sequences.front();
  for (std::int32_t page = 0; page < pages_for(max_context); ++page) {
    share.pages.push_back(page_at(first_page + page));
  }
  pool.apply(state_clear{state_at(0)});
  runner.queue_draws(runner.queue_pass(work, pool), pool, nullptr);

  share = {.position = position,
           .tokens = {tokens.at(position)},
           .pages = share.pages,
           .state = state_at(1),
           .sample = true,
           .masked = true,
           .drafts = std::vector(drafts, head_draft)};
  while (position + drafts + 1 < std::ssize(tokens)) {
    const auto mask = [&](std::int32_t ahead) {
      return allowing(tokens.at(position + ahead), config.vocab_size);
    };
    const std::vector<token_mask> masks{{.allowed = mask(1), .after_drafts = {mask(2), mask(3)}}};
    const auto step = runner.queue_pass(work, pool);
    runner.queue_draws(step, pool, &masks);
    device->synchronize();
    share.tokens.clear();
    share.position = position + drafts + 1;
    position += static_cast<std::int32_t>(step.sampling.read().at(0).tokens.size());
  }
}

}  // namespace

void diverted_compute(worker::sampler* self, const worker::sampling_step& step,
                      hidden_rows hidden) {
  if (const auto rows = step.parameters.host;
      !rows.empty() && rows.front().use == kernels::draw_use::draft) {
    on_guess(rows.front().drafts, hidden, step.head);
  }
  real_compute(self, step, hidden);
}

}  // namespace troupe::testing

int main(int count, char** given) try {
  const std::vector<std::string> arguments(given + 1, given + count);
  troupe::testing::probe(arguments.at(0), arguments.at(1) == "cuda", std::stoi(arguments.at(2)),
                         std::stoi(arguments.at(3)),
                         {std::istream_iterator<troupe::token_id>(std::cin), {}});
} catch (const std::exception& thrown) {
  std::cerr << thrown.what() << '\n';
  return 1;
}
