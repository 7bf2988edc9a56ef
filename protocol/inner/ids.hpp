// The identifiers that pass between an engine's actors. Kernels include this file, so it needs no
// CAF.
#pragma once

#include "troupe/protocol/ids.hpp"

namespace troupe {

namespace cache {
class translator;
}  // namespace cache

/// One sample of a request: the unit that is scheduled.
using sequence_id = strong_id<struct sequence_tag, std::uint64_t>;
/// Where a worker keeps a running sequence's sampler: below `max_running_requests`.
using seat_id = strong_id<struct seat_tag, std::int32_t>;
using translator_id = strong_id<struct translator_tag, std::uint64_t>;

/// The cache's names for pool entries. They survive compaction, and say nothing about addresses.
using virtual_page = strong_id<struct page_tag, std::uint32_t>;
using virtual_state = strong_id<struct state_tag, std::uint32_t>;

/// A place in the pool, good for one batch: the entry starts at `index() * bytes of its kind`.
/// Only the translator can make one, so an untranslated id cannot reach a kernel.
template <class Tag>
class physical_id {
public:
  /// 64-bit, so that a product with an entry size cannot overflow.
  constexpr std::int64_t index() const { return index_; }

  friend constexpr auto operator<=>(physical_id, physical_id) = default;

private:
  friend class cache::translator;

  constexpr explicit physical_id(std::uint32_t index) : index_(index) {}

  std::uint32_t index_;
};

using physical_page = physical_id<struct page_tag>;
using physical_state = physical_id<struct state_tag>;

}  // namespace troupe
