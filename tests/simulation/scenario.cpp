#include "troupe/tests/simulation/scenario.hpp"

#include <algorithm>

#include "troupe/actors/cache_manager/cache_tiers.hpp"

namespace troupe::simulation {

scenario::scenario(dice& random)
    : geometry(fake_geometry(random.one_of({0, 1, 23, 23, 64, 100, 150, 345}))),
      workers(random.one_in(10) ? 2 : 1),
      slowness(random.one_of({1, 1, 60})),
      device_lag(random.one_of({1, 2, 4, 6})),
      crowded(random.one_in(3)),
      has_draft_head(random.one_in(2)),
      requests(random.between(4, crowded ? 8 : 24)),
      pace(crowded ? random.one_of({2, 16}) : random.one_of({1, 4, 16, 64})) {
  options.detach_step_actors = false;
  options.disable_radix_cache = random.one_in(16);
  options.chunked_prefill_size = random.one_of({1, 3, 7, 33, 64, 65, 100, 257, 2048, 2048});
  options.max_running_requests =
      crowded ? random.one_of({2, 3, 16, 16}) : random.one_of({1, 2, 3, 8, 32});
  options.max_queued_requests = random.one_of({2, 64, 64, 64});

  // From a pool that holds exactly one sequence to one that holds them all.
  const std::int32_t longest = crowded
                                   ? 320
                                   : std::min(random.one_of({64, 128, 192, 448}),
                                              pages_for(options.step_tokens() * 32) * page_tokens);
  const std::int64_t least = cache::mamba_radix_cache::pool_bytes_for(geometry, longest);
  const std::int64_t extra = least * (crowded ? 1 : random.one_of({0, 1, 2, 3, 6, 30}));
  options.cache_memory = least + random.below(extra + 1);
  context_length = longest;

  options.disable_speculation = random.one_in(3);
  has_draft_head = has_draft_head && !options.disable_speculation;
  if (random.one_in(2)) {
    options.speculative_num_steps = random.between(1, max_drafts);
  }

  options.tp_size = workers;
  restarts = random.one_of({0, 0, 0, 1, 2});
  if (!options.disable_radix_cache && random.one_in(2)) {
    add_tiers(random, least);
  }
}

void scenario::add_tiers(dice& random, std::int64_t least_pool) {
  const bool has_disk = !random.one_in(3);
  options.cache_dir = has_disk ? "fake" : "";
  // From a host tier that holds one short entry to one that holds them all.
  const std::int32_t pools =
      has_disk ? random.one_of({1, 2, 2, 3, 30}) : random.one_of({1, 3, 8, 30});
  options.host_cache_memory =
      cache::host_cache::bytes_for(geometry, page_tokens) + random.below(least_pool * pools);
  tier_lag = random.one_of({1, 1, 3, 20});
  disk_health = random.one_of({0, 20, 5});
  if (!crowded && !random.one_in(4)) {
    revisits = true;
    options.cache_memory = least_pool + random.below(2 * least_pool);
    requests = random.between(16, 40);
    pace = random.one_of({16, 64, 256});
  }
}

std::vector<token_id> request_source::next_prompt() {
  std::vector<token_id> prompt;
  if (revisits_ && (known_.size() < 8 || random_.one_in(8))) {
    prompt.resize(random_.between(context_length_ / 3, context_length_ * 3 / 4));
    std::ranges::generate(prompt, [&] { return random_.below(vocabulary); });
  } else if (revisits_) {
    prompt = known_[random_.below(std::ssize(known_))];
  } else if (!known_.empty() && !random_.one_in(crowded_ ? 2 : 5)) {
    prompt = known_[random_.one_in(2) ? known_.size() - 1 : random_.below(std::ssize(known_))];
    if (random_.one_in(3)) {
      prompt.resize(random_.between(1, static_cast<std::int32_t>(prompt.size())));
    }
  }
  const std::int32_t added =
      random_.one_of({0, 0, 1, 2, 3, 62, 64, random_.below(crowded_ ? 150 : context_length_)});
  for (std::int32_t count = 0; count < added || prompt.empty(); ++count) {
    prompt.push_back(random_.below(vocabulary));
  }
  if (random_.one_in(3)) {  // It ends just short of a page, so that its reply needs another.
    const std::int32_t page_end = pages_for(static_cast<std::int32_t>(prompt.size())) * page_tokens;
    while (std::ssize(prompt) < page_end - random_.below(3)) {
      prompt.push_back(random_.below(vocabulary));
    }
  }
  if (random_.one_in(40)) {
    prompt.push_back(poison);
  }
  if (std::ssize(prompt) > context_length_) {
    prompt.resize(context_length_ - random_.below(page_tokens / 2));
  }
  return prompt;
}

submit_sequences request_source::next() {
  // A tenant and a salt have the same name, which must not make them the same.
  sequence_spec spec{.prompt = next_prompt(),
                     .owner = {.tenant = std::string(random_.one_of({0, 0, 0, 0, 1, 2}), 'a'),
                               .salt = random_.one_in(8) ? "a" : ""}};
  if (random_.one_in(3)) {
    spec.group = random_.below(2);
  }
  remember(spec.prompt);
  const auto length = static_cast<std::int32_t>(spec.prompt.size());
  for (std::int32_t last = 0; last < length && random_.one_in(2);) {
    last = random_.between(last + 1, length);
    spec.boundaries.push_back(last);
  }
  spec.max_tokens = std::min(crowded_ ? random_.one_of({3, 135, 135, 200, 300})
                                      : random_.one_of({0, 1, 1, 2, 3, 5, 12, 30}),
                             context_length_ - length);
  if (random_.one_in(crowded_ ? 4 : 3)) {
    spec.stop_tokens = {random_.below(vocabulary), random_.below(vocabulary)};
    spec.min_tokens = random_.one_in(2) ? random_.between(0, spec.max_tokens) : 0;
  } else if (!random_.one_in(4)) {
    spec.stop_tokens = {poison};  // It never comes, so the reply outlasts its forecast.
  }
  spec.sampling.presence_penalty = random_.one_in(4) ? 1 : 0;
  spec.masked = random_.one_in(6);
  spec.logprobs.output = !random_.one_in(8);
  if (random_.one_in(5)) {
    spec.logprobs.prompt_after = random_.below(length);
  }

  submit_sequences request{.spec = std::move(spec), .first_id = sequence_id{sequences_}};
  for (auto samples = random_.one_in(5) ? random_.between(2, 4) : 1; samples > 0; --samples) {
    request.seeds.push_back(random_.below(3));  // Few, so that replies coincide too.
    ++sequences_;
  }
  return request;
}

}  // namespace troupe::simulation
