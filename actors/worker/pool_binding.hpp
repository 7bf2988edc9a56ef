#pragma once

#include <optional>

#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

/// What a worker's buffers were sized for.
struct batch_bounds {
  std::int32_t tokens = 0;
  std::int32_t seats = 0;
  std::int32_t context = 0;
  std::int32_t vocabulary = 0;
  std::int32_t chain_tokens = 0;
  bool has_draft_head = false;
};

/// Decides which batches a worker runs: those of one translator, in order, that stay inside the
/// pool and the buffers. Every refusal is a `failure` that says why.
class pool_binding {
public:
  pool_binding(const cache_geometry& geometry, const batch_bounds& bounds)
      : geometry_(geometry), bounds_(bounds) {}

  /// The first binding fixes the translator. A later one must raise its epoch.
  void bind(const bind_worker& binding);

  void admit(const batch& work);

private:
  void check(physical_page page) const;
  void check(physical_state state) const;
  void check(const pool_transfer& transfer) const;
  void check(const host_copy& copy) const;
  void check(const seat_setup& setup) const;
  void check(const batch_sequence& sequence) const;
  void check_drafts(const batch_sequence& sequence) const;
  void check_seat(seat_id seat) const;
  void check_token(token_id token) const;

  cache_geometry geometry_;
  batch_bounds bounds_;
  std::optional<pool_identity> identity_;
  std::int64_t pool_bytes_ = 0;
  std::int64_t host_blocks_ = 0;
  std::uint64_t next_serial_ = 0;
};

}  // namespace troupe::worker
