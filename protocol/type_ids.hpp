// Makes the public messages known to CAF.
#pragma once

#include "troupe/protocol/caf_compat.hpp"
#include "troupe/protocol/message_list.hpp"

namespace troupe {

#define TROUPE_INSPECT(name)                                               \
  template <class Inspector>                                               \
  auto inspect(Inspector& inspector, name& message) {                      \
    return compat::inspect_as_bytes(inspector, "troupe::" #name, message); \
  }
TROUPE_FOR_EACH_MESSAGE(TROUPE_INSPECT)

/// Receives a request's deltas. If it ends, its requests are cancelled.
using stream_sink = compat::typed_actor<caf::result<void>(generation_delta)>;

/// Call this on the configuration before the `caf::actor_system` is built.
void register_types(caf::actor_system_config& config);

/// Troupe's errors travel in the context of a `caf::error`.
caf::error to_caf_error(const error& cause);
/// Any other CAF error, such as a dead receiver, becomes `errc::unavailable`.
error from_caf_error(const caf::error& carrier);

}  // namespace troupe

// The first id is a CMake setting, for hosts that already use the default range.
CAF_BEGIN_TYPE_ID_BLOCK(troupe, TROUPE_FIRST_TYPE_ID)
CAF_ADD_TYPE_ID(troupe, (troupe::stream_sink))
#define TROUPE_ADD_TYPE_ID(name) CAF_ADD_TYPE_ID(troupe, (troupe::name))
TROUPE_FOR_EACH_MESSAGE(TROUPE_ADD_TYPE_ID)
CAF_END_TYPE_ID_BLOCK(troupe)
