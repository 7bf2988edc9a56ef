#include "troupe/tests/simulation/fake_worker.hpp"

#include <algorithm>

namespace troupe::simulation {

fake_worker::fake_worker(const bind_worker& binding, std::int32_t seats, std::int32_t token_budget,
                         fake_disk* disk)
    : binding_(binding),
      token_budget_(token_budget),
      pool_(binding.pool_bytes / sizeof(word), garbage),
      tiers_(binding, pool_, disk != nullptr ? *disk : own_disk_),
      seats_(seats) {}

void fake_worker::forward(const batch& work) {
  check(work);
  for (const pool_transfer& transfer : work.transfers) {
    apply(transfer);
  }
  for (const disk_job& job : work.disk_jobs) {
    tiers_.start(job);
  }
  for (const seat_setup& setup : work.seats) {
    seats_.at(setup.seat.value()) = {fake_sampler(setup)};
  }
  for (const batch_sequence& share : work.sequences) {
    forward(share);
  }
}

step_result fake_worker::sample(const batch& work, std::span<const token_mask> masks,
                                double slowness) {
  step_result result{.step = work.step};
  double us = 2000;
  for (const batch_sequence& share : work.sequences) {
    std::vector<std::uint32_t> allowed(share.drafts.size() + 1, ~0U);
    if (share.masked) {
      TROUPE_ENSURE(!masks.empty() && masks.front().id == share.id);
      allowed = {masks.front().is_unread ? ~0U : masks.front().allowed.at(0)};
      for (const auto& after : masks.front().after_drafts) {
        allowed.push_back(after.at(0));
      }
      masks = masks.subspan(1);
    }
    result.sequences.push_back(sample(share, allowed));
    us += share.length() * (13 + 0.0003 * (share.position + share.length() / 2.0));
  }
  TROUPE_ENSURE(masks.empty());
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
  std::int32_t chain_tokens = 0;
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
    TROUPE_ENSURE(std::ssize(share.drafts) <= max_drafts);
    chain_tokens += share.drafts.empty() ? 0 : share.length();
    tokens += share.length();
    checkpoints += std::ssize(share.checkpoints);
  }
  TROUPE_ENSURE(tokens > 0 || (work.sequences.empty() && work.seats.empty()));
  TROUPE_ENSURE(tokens <= token_budget_ && checkpoints <= max_batch_checkpoints &&
                chain_tokens <= max_batch_chain_tokens);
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
        } else if constexpr (requires { held.blocks; }) {
          tiers_.start(held);
        } else if constexpr (requires { held.job; }) {
          stalls_ += tiers_.await(held) ? 1 : 0;
        } else {
          this->store(held.state, 0);
        }
      },
      transfer);
}

word& fake_worker::row_of(const batch_sequence& share, std::int32_t position) {
  return words_of(share.pages.at(position / page_tokens))[position % page_tokens];
}

fake_pass fake_worker::resume(const batch_sequence& share, std::int32_t position) {
  fake_pass pass{.has_state = share.state.has_value(),
                 .state = share.state ? load(*share.state) : 0};
  for (const physical_page page : share.pages) {
    for (const word row : words_of(page).first(std::min(page_tokens, position - pass.position))) {
      pass.attend(row);
    }
  }
  return pass;
}

void fake_worker::forward(const batch_sequence& share) {
  auto& [sampler, pass, result] = seats_.at(share.seat.value());
  TROUPE_ENSURE(sampler && (!share.tokens.empty() || sampler->last()));
  const std::int32_t position = share.tokens.empty() ? pass.position : share.position;
  TROUPE_ENSURE(position <= share.position);
  pass = resume(share, position);
  result = {.id = share.id};
  auto checkpoint = share.checkpoints.begin();
  for (std::int32_t offset = 0; offset < share.length() - std::ssize(share.drafts); ++offset) {
    word& row = row_of(share, pass.position);
    row = pass.consume(share.tokens.empty() ? *sampler->last() : share.tokens[offset]);
    if (checkpoint != share.checkpoints.end() && checkpoint->length == pass.position) {
      store(checkpoint++->state, pass.state);
    }
    if (const std::int32_t scored = offset - share.scored_from;
        scored >= 0 && scored < std::ssize(share.scored_tokens)) {
      result.not_finite = result.not_finite || !pass.has_finite_logits;
      result.prompt_scores.push_back(score_of(pass.logits(), share.scored_tokens[scored]));
    }
  }
  TROUPE_ENSURE(checkpoint == share.checkpoints.end());
  TROUPE_ENSURE(result.prompt_scores.size() == share.scored_tokens.size());
}

/// Rejected drafts leave their rows behind, as on a device, but never reach the state. The draft
/// head is right four times in five.
sequence_result fake_worker::sample(const batch_sequence& share,
                                    std::span<const std::uint32_t> allowed) {
  auto& [sampler, pass, result] = seats_.at(share.seat.value());
  for (std::int32_t offset = 0; offset < std::ssize(share.drafts); ++offset) {
    row_of(share, pass.position + offset) = garbage;
  }
  const bool has_stopped =
      !share.drafts.empty() &&
      sampler->is_stop(share.tokens.empty() ? *sampler->last() : share.tokens[0]);
  for (std::size_t at = 0; share.sample; ++at) {
    result.not_finite = result.not_finite || !pass.has_finite_logits;
    const token_id token = sampler->sample(pass.logits(), pass.position, allowed[at]);
    result.tokens.push_back(token);
    if (sampler->scores_output()) {
      result.scores.push_back(score_of(pass.logits(), token));
    }
    if (at == share.drafts.size() || at + 1 == allowed.size() || has_stopped ||
        sampler->is_stop(token) ||
        (share.drafts[at] == head_draft ? mix(pass.logits(), 1) % 5 == 0
                                        : share.drafts[at] != token)) {
      break;
    }
    word& row = row_of(share, pass.position);
    row = pass.consume(token);
  }
  if (share.state) {
    store(*share.state, pass.state);
  }
  return result.not_finite ? sequence_result{.id = share.id, .not_finite = true} : result;
}

}  // namespace troupe::simulation
