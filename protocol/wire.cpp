#include "troupe/protocol/wire.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <memory>
#include <type_traits>

#include "troupe/protocol/inner/aggregate_fields.hpp"
#include "troupe/protocol/inner/message_list.hpp"
#include "troupe/protocol/message_list.hpp"

namespace troupe::wire {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class T, template <class...> class Template>
constexpr bool is_a = false;
template <template <class...> class Template, class... Arguments>
constexpr bool is_a<Template<Arguments...>, Template> = true;

/// Types that travel as their bytes. Floats do, so every bit pattern arrives as it left.
template <class T>
concept scalar =
    std::is_arithmetic_v<T> || std::is_enum_v<T> || is_a<T, strong_id> || is_a<T, physical_id>;

template <class T>
concept sequence = is_a<T, std::vector> || std::is_same_v<T, std::string>;

struct malformed {};

template <class T>
void write(std::string& out, const T& value) {
  if constexpr (scalar<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (sequence<T>) {
    write(out, std::uint64_t{value.size()});
    if constexpr (scalar<typename T::value_type>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else {
      for (const auto& element : value) {
        write(out, element);
      }
    }
  } else if constexpr (is_a<T, std::optional> || is_a<T, std::shared_ptr>) {
    write(out, static_cast<bool>(value));
    if (value) {
      write(out, *value);
    }
  } else if constexpr (is_a<T, std::variant>) {
    write(out, static_cast<std::uint8_t>(value.index()));
    std::visit([&](const auto& held) { write(out, held); }, value);
  } else {
    std::apply([&](const auto&... field) { (write(out, field), ...); }, fields_of(value));
  }
}

class reader {
public:
  explicit reader(std::string_view bytes) : rest_(bytes) {}

  bool at_end() const { return rest_.empty(); }

  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, bool>) {
      return read<std::uint8_t>() != 0;
    } else if constexpr (scalar<T>) {
      std::array<char, sizeof(T)> bytes{};
      std::memcpy(bytes.data(), take(sizeof(T)).data(), sizeof(T));
      return std::bit_cast<T>(bytes);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return std::string(take(read<std::uint64_t>()));
    } else if constexpr (is_a<T, std::vector>) {
      return read_elements<typename T::value_type>(read<std::uint64_t>());
    } else if constexpr (is_a<T, std::optional>) {
      return read<bool>() ? T{read<typename T::value_type>()} : std::nullopt;
    } else if constexpr (is_a<T, std::shared_ptr>) {
      using pointee = std::remove_const_t<typename T::element_type>;
      return read<bool>() ? std::make_shared<pointee>(read<pointee>()) : nullptr;
    } else if constexpr (is_a<T, std::variant>) {
      return read_alternative<T>(read<std::uint8_t>());
    } else {
      return read_fields<T>(std::type_identity<decltype(fields_of(std::declval<T>()))>{});
    }
  }

private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) {
      throw malformed{};
    }
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  /// A false count cannot reserve memory.
  template <class Element>
  std::vector<Element> read_elements(std::uint64_t count) {
    std::vector<Element> elements;
    if constexpr (std::is_arithmetic_v<Element>) {
      if (count > 0 && count <= rest_.size() / sizeof(Element)) {
        elements.resize(count);
        std::memcpy(elements.data(), take(count * sizeof(Element)).data(), count * sizeof(Element));
      }
    }
    while (elements.size() < count) {
      elements.push_back(read<Element>());
    }
    return elements;
  }

  template <class Variant, std::size_t Index = 0>
  Variant read_alternative(std::size_t index) {
    if constexpr (Index == std::variant_size_v<Variant>) {
      throw malformed{};
    } else if (index == Index) {
      return read<std::variant_alternative_t<Index, Variant>>();
    } else {
      return read_alternative<Variant, Index + 1>(index);
    }
  }

  template <class T, class... Fields>
  T read_fields(std::type_identity<std::tuple<const Fields&...>> /*types*/) {
    return T{read<Fields>()...};  // Braces evaluate left to right.
  }

  std::string_view rest_;
};

}  // namespace

template <class Message>
std::string encode(const Message& message) {
  std::string bytes;
  write(bytes, message);
  return bytes;
}

template <class Message>
bool decode(std::string_view bytes, Message& message) {
  try {
    reader source(bytes);
    auto decoded = source.read<Message>();
    if (!source.at_end()) {
      return false;
    }
    message = std::move(decoded);
    return true;
  } catch (const malformed&) {
    return false;
  }
}

#define TROUPE_INSTANTIATE(name)                    \
  template std::string encode(const troupe::name&); \
  template bool decode(std::string_view, troupe::name&);
TROUPE_FOR_EACH_MESSAGE(TROUPE_INSTANTIATE)
TROUPE_FOR_EACH_INNER_MESSAGE(TROUPE_INSTANTIATE)

}  // namespace troupe::wire
