#include "troupe/tests/simulation/fake_worker.hpp"

#include <algorithm>

namespace troupe::simulation {
namespace {

constexpr word garbage = 0x7FF8DEADBEEF0001;

}  // namespace

fake_worker::fake_worker(const bind_worker& binding, std::int32_t seats, std::int32_t token_budget)
    : binding_(binding),
      token_budget_(token_budget),
      pool_(binding.pool_bytes / sizeof(word), garbage),
      seats_(seats) {}

step_result fake_worker::run(const batch& work, double slowness) {
  check(work);
  for (const pool_transfer& transfer : work.transfers) {
    apply(transfer);
  }
  for (const seat_setup& setup : work.seats) {
    seats_.at(setup.seat.value()).emplace(setup);
  }
  step_result result{.step = work.step};
  double us = 2000;
  for (const batch_sequence& share : work.sequences) {
    result.sequences.push_back(forward(share));
    us += share.length() * (13 + 0.0003 * (share.position + share.length() / 2.0));
  }
  result.device_us = static_cast<std::int64_t>(us * slowness);
  return result;
}

std::span<word> fake_worker::entry(std::int64_t index, std::int64_t bytes) {
  TROUPE_ENSURE(bytes > 0 && (index + 1) * bytes <= binding_.pool_bytes);
  return std::span(pool_).subspan(index * bytes / sizeof(word), bytes / sizeof(word));
}

std::span<word> fake_worker::words_of(physical_page page) {
  return entry(page.index(), binding_.geometry.page_bytes());
}

std::span<word> fake_worker::words_of(physical_state state) {
  return entry(state.index(), binding_.geometry.state_bytes);
}

/// A state is one value in every word, so a partial overwrite shows.
word fake_worker::load(physical_state state) {
  const auto words = words_of(state);
  return std::equal(words.begin() + 1, words.end(), words.begin()) ? words.front() : garbage;
}

void fake_worker::store(physical_state state, word value) {
  const auto words = words_of(state);
  std::fill(words.begin(), words.end(), value);
}

/// Sequences run side by side on a device, so none may touch an entry that another writes.
void fake_worker::check(const batch& work) {
  TROUPE_ENSURE(work.identity == binding_.identity && work.serial == batches_++);
  std::vector<const word*> written;
  std::int32_t tokens = 0;
  std::int64_t checkpoints = 0;
  for (const batch_sequence& share : work.sequences) {
    TROUPE_ENSURE(std::ssize(share.pages) == pages_for(share.end()));
    TROUPE_ENSURE(share.state.has_value() == binding_.geometry.has_state());
    for (const physical_page page : std::span(share.pages).subspan(share.position / page_tokens)) {
      written.push_back(words_of(page).data());
    }
    if (share.state) {
      written.push_back(words_of(*share.state).data());
    }
    for (const checkpoint_write& checkpoint : share.checkpoints) {
      written.push_back(words_of(checkpoint.state).data());
    }
    tokens += share.length();
    checkpoints += std::ssize(share.checkpoints);
  }
  TROUPE_ENSURE(0 < tokens && tokens <= token_budget_ && checkpoints <= max_batch_checkpoints);
  std::sort(written.begin(), written.end());
  TROUPE_ENSURE(std::adjacent_find(written.begin(), written.end()) == written.end());
  for (const batch_sequence& share : work.sequences) {
    for (const physical_page page : std::span(share.pages).first(share.position / page_tokens)) {
      TROUPE_ENSURE(!std::binary_search(written.begin(), written.end(), words_of(page).data()));
    }
  }
}

void fake_worker::apply(const pool_transfer& transfer) {
  std::visit(
      [this](const auto& held) {
        if constexpr (requires { held.from; }) {
          TROUPE_ENSURE(held.from != held.to);
          const auto from = this->words_of(held.from);
          std::copy(from.begin(), from.end(), this->words_of(held.to).begin());
        } else {
          this->store(held.state, 0);
        }
      },
      transfer);
}

fake_pass fake_worker::resume(const batch_sequence& share) {
  fake_pass pass{.has_state = share.state.has_value(),
                 .state = share.state ? load(*share.state) : 0};
  for (const physical_page page : share.pages) {
    for (const word row :
         words_of(page).first(std::min(page_tokens, share.position - pass.position))) {
      pass.attend(row);
    }
  }
  return pass;
}

sequence_result fake_worker::forward(const batch_sequence& share) {
  std::optional<fake_sampler>& sampler = seats_.at(share.seat.value());
  TROUPE_ENSURE(sampler && (!share.tokens.empty() || sampler->last()));
  fake_pass pass = resume(share);
  sequence_result result{.id = share.id};
  bool finite = true;
  auto checkpoint = share.checkpoints.begin();
  for (std::int32_t offset = 0; offset < share.length(); ++offset) {
    word& row = words_of(share.pages[pass.position / page_tokens])[pass.position % page_tokens];
    row = pass.consume(share.tokens.empty() ? *sampler->last() : share.tokens[offset]);
    if (checkpoint != share.checkpoints.end() && checkpoint->length == pass.position) {
      store(checkpoint++->state, pass.state);
    }
    if (const std::int32_t scored = offset - share.scored_from;
        scored >= 0 && scored < std::ssize(share.scored_tokens)) {
      finite = finite && pass.has_finite_logits;
      result.prompt_scores.push_back(score_of(pass.logits(), share.scored_tokens[scored]));
    }
  }
  TROUPE_ENSURE(checkpoint == share.checkpoints.end());
  TROUPE_ENSURE(result.prompt_scores.size() == share.scored_tokens.size());
  if (share.state) {
    store(*share.state, pass.state);
  }
  if (share.sample) {
    finite = finite && pass.has_finite_logits;
    result.tokens.push_back(sampler->sample(pass.logits(), pass.position));
    if (sampler->scores_output()) {
      result.scores.push_back(score_of(pass.logits(), result.tokens.back()));
    }
  }
  return finite ? result : sequence_result{.id = share.id, .not_finite = true};
}

}  // namespace troupe::simulation
