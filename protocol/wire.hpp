// Messages as bytes, for the way between processes.
//
// CAF carries each message as one string. Its own serialisers corrupt some floats, are twenty times
// slower on arrays, and on 0.17 know neither std::optional nor std::variant.
#pragma once

#include <string>
#include <string_view>

namespace troupe::wire {

/// Defined for the types in the message lists. Both ends must be the same build.
template <class Message>
std::string encode(const Message& message);

/// Returns false, and leaves `message` as it was, if the bytes are not one whole encoding.
template <class Message>
bool decode(std::string_view bytes, Message& message);

}  // namespace troupe::wire
