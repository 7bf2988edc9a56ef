#include "troupe/actors/worker/pool_binding.hpp"

#include <string>

#include "troupe/protocol/error.hpp"

namespace troupe::worker {
namespace {

void require(bool condition, const char* refused) {
  if (!condition) {
    throw failure(errc::internal, std::string("the worker refuses ") + refused);
  }
}

}  // namespace

void pool_binding::bind(const bind_worker& binding) {
  require(binding.geometry == geometry_, "a binding with another geometry");
  if (identity_) {
    require(binding.identity.translator == identity_->translator, "a second translator");
    require(binding.identity.epoch > identity_->epoch, "a binding that does not raise the epoch");
  }
  identity_ = binding.identity;
  pool_bytes_ = binding.pool_bytes;
  host_blocks_ = binding.host_bytes / geometry_.page_bytes();
  next_serial_ = 0;
}

void pool_binding::admit(const batch& work) {
  require(identity_.has_value(), "a batch before its binding");
  require(work.identity.translator == identity_->translator, "a batch from another translator");
  require(work.identity.epoch == identity_->epoch, "a batch from another epoch");
  require(work.serial == next_serial_, "a batch out of order");
  for (const auto& transfer : work.transfers) {
    check(transfer);
  }
  for (const auto& setup : work.seats) {
    check(setup);
  }
  std::int64_t tokens = 0;
  std::int64_t chain_tokens = 0;
  std::int64_t checkpoints = 0;
  for (const auto& sequence : work.sequences) {
    check(sequence);
    tokens += sequence.length();
    chain_tokens += sequence.drafts.empty() ? 0 : sequence.length();
    checkpoints += std::ssize(sequence.checkpoints);
  }
  require(tokens <= bounds_.tokens && std::ssize(work.sequences) <= bounds_.seats &&
              chain_tokens <= bounds_.chain_tokens && checkpoints <= max_batch_checkpoints,
          "a batch above its limits");
  ++next_serial_;
}

void pool_binding::check(physical_page page) const {
  require((page.index() + 1) * geometry_.page_bytes() <= pool_bytes_, "a page outside the pool");
}

void pool_binding::check(physical_state state) const {
  require(geometry_.has_state() && (state.index() + 1) * geometry_.state_bytes <= pool_bytes_,
          "a state outside the pool");
}

void pool_binding::check(const pool_transfer& transfer) const {
  std::visit(
      [this](const auto& held) {
        if constexpr (requires { held.from; }) {
          this->check(held.from);
          this->check(held.to);
        } else if constexpr (requires { held.blocks; }) {
          this->check(held);
        } else if constexpr (requires { held.state; }) {
          this->check(held.state);
        }
      },
      transfer);
}

void pool_binding::check(const host_copy& copy) const {
  for (const auto page : copy.pages) {
    check(page);
  }
  if (copy.state) {
    check(*copy.state);
  }
  require(copy.state.has_value() == geometry_.has_state() &&
              std::ssize(copy.blocks) == std::ssize(copy.pages) + blocks_of_a_state(geometry_),
          "a copy of a part of an entry");
  for (const auto block : copy.blocks) {
    require(block.value() < host_blocks_, "a block outside the host tier");
  }
}

void pool_binding::check(const seat_setup& setup) const {
  check_seat(setup.seat);
  require(setup.sampling.seed.has_value(), "a seat without a seed");
  require(setup.top_logprobs >= 0 && setup.top_logprobs <= max_top_logprobs,
          "too many top log-probabilities");
  for (const auto& bias : setup.sampling.logit_biases) {
    check_token(bias.token);
  }
  for (const auto* tokens : {&setup.stop_tokens, &setup.history}) {
    for (const token_id token : *tokens) {
      check_token(token);
    }
  }
}

void pool_binding::check(const batch_sequence& sequence) const {
  check_seat(sequence.seat);
  check_drafts(sequence);
  require(sequence.position >= 0 && sequence.position <= bounds_.context - sequence.length(),
          "a sequence beyond the context length");
  require(std::ssize(sequence.pages) >= pages_for(sequence.end()), "a sequence short of pages");
  for (const auto page : sequence.pages) {
    check(page);
  }
  require(sequence.state.has_value() == geometry_.has_state(),
          "a state that the model lacks, or none that it needs");
  if (sequence.state) {
    check(*sequence.state);
  }
  auto length = sequence.position;
  for (const auto& checkpoint : sequence.checkpoints) {
    require(checkpoint.length > length && checkpoint.length <= sequence.end(),
            "a checkpoint outside its pass");
    check(checkpoint.state);
    length = checkpoint.length;
  }
  require(sequence.scored_tokens.empty() ||
              (sequence.scored_from >= 0 &&
               sequence.scored_from + std::ssize(sequence.scored_tokens) <= sequence.length()),
          "scores outside their pass");
  for (const auto* tokens : {&sequence.tokens, &sequence.scored_tokens}) {
    for (const token_id token : *tokens) {
      check_token(token);
    }
  }
}

void pool_binding::check_drafts(const batch_sequence& sequence) const {
  const auto& drafts = sequence.drafts;
  if (sequence.tokens.empty() || !drafts.empty()) {
    require(sequence.tokens.size() <= 1 && std::ssize(drafts) <= max_drafts && sequence.sample &&
                sequence.checkpoints.empty(),
            "drafts or a seat's token outside a decode");
  }
  const bool are_guessed = !drafts.empty() && drafts.front() == head_draft;
  for (const token_id draft : drafts) {
    are_guessed
        ? require(draft == head_draft && bounds_.has_draft_head, "drafts that it cannot make")
        : check_token(draft);
  }
}

void pool_binding::check_seat(seat_id seat) const {
  require(seat.value() >= 0 && seat.value() < bounds_.seats, "a seat that it does not have");
}

void pool_binding::check_token(token_id token) const {
  require(token >= 0 && token < bounds_.vocabulary, "a token outside the vocabulary");
}

}  // namespace troupe::worker
