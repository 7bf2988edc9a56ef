// The fields of a plain struct as a tuple, so that no hand-written list can leave one out.
#pragma once

#include <cstddef>
#include <tuple>
#include <utility>

namespace troupe::wire {

inline constexpr std::size_t max_fields = 20;

/// Stands for any initialiser in an unevaluated expression.
struct any_field {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class T, std::size_t... Index>
constexpr bool takes_fields(std::index_sequence<Index...> /*count*/) {
  return requires {
    T{(void(Index), any_field{})...};
  };
}

template <class T, std::size_t Count = max_fields + 1>
constexpr std::size_t count_fields() {
  if constexpr (Count == 0 || takes_fields<T>(std::make_index_sequence<Count>{})) {
    return Count;
  } else {
    return count_fields<T, Count - 1>();
  }
}

/// A tuple of references to every field of `value`, in order.
template <class T>
auto fields_of(const T& value) {
  constexpr std::size_t count = count_fields<T>();
  static_assert(count <= max_fields);
  if constexpr (count == 0) {
    return std::tuple{};
  }
#define TROUPE_TIE(n, ...)             \
  if constexpr (count == (n)) {        \
    const auto& [__VA_ARGS__] = value; \
    return std::tie(__VA_ARGS__);      \
  }
  TROUPE_TIE(1, a)
  TROUPE_TIE(2, a, b)
  TROUPE_TIE(3, a, b, c)
  TROUPE_TIE(4, a, b, c, d)
  TROUPE_TIE(5, a, b, c, d, e)
  TROUPE_TIE(6, a, b, c, d, e, f)
  TROUPE_TIE(7, a, b, c, d, e, f, g)
  TROUPE_TIE(8, a, b, c, d, e, f, g, h)
  TROUPE_TIE(9, a, b, c, d, e, f, g, h, i)
  TROUPE_TIE(10, a, b, c, d, e, f, g, h, i, j)
  TROUPE_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
  TROUPE_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
  TROUPE_TIE(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  TROUPE_TIE(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  TROUPE_TIE(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  TROUPE_TIE(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  TROUPE_TIE(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  TROUPE_TIE(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  TROUPE_TIE(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  TROUPE_TIE(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef TROUPE_TIE
}

}  // namespace troupe::wire
