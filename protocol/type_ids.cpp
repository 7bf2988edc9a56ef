#include "troupe/protocol/type_ids.hpp"

#include "troupe/protocol/inner/type_ids.hpp"

namespace troupe {

void register_types(caf::actor_system_config& config) {
  compat::register_block<caf::id_block::troupe>(config);
  compat::register_block<caf::id_block::troupe_inner>(config);
}

caf::error to_caf_error(const error& cause) {
  return caf::make_error(caf::sec::runtime_error, cause);
}

error from_caf_error(const caf::error& carrier) {
  if (carrier && carrier.context().match_elements<error>()) {
    return carrier.context().get_as<error>(0);
  }
  return {errc::unavailable, "the engine has stopped: " + to_string(carrier)};
}

}  // namespace troupe
