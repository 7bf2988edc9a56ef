// The identifiers that a client sees. Kernels include this file, so it needs no CAF.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace troupe {

using token_id = std::int32_t;

/// Rows in one KV page, on every device.
inline constexpr std::int32_t page_tokens = 64;

/// The pages that `tokens` rows fill or start.
constexpr std::int32_t pages_for(std::int32_t tokens) {
  return (tokens + page_tokens - 1) / page_tokens;
}

/// An integer that converts to no other kind of id.
template <class Tag, class Integer>
class strong_id {
public:
  constexpr strong_id() = default;
  constexpr explicit strong_id(Integer value) : value_(value) {}

  constexpr Integer value() const { return value_; }

  friend constexpr auto operator<=>(strong_id, strong_id) = default;

private:
  Integer value_{};
};

/// One call of `generate`, with all of its samples.
using request_id = strong_id<struct request_tag, std::uint64_t>;

}  // namespace troupe

template <class Tag, class Integer>
struct std::hash<troupe::strong_id<Tag, Integer>> {
  std::size_t operator()(troupe::strong_id<Tag, Integer> id) const noexcept {
    return std::hash<Integer>{}(id.value());
  }
};
