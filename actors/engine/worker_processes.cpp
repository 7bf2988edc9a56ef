#include "troupe/actors/engine/worker_processes.hpp"

#include "troupe/actors/engine/joining.hpp"
#include "troupe/actors/engine/tls.hpp"

namespace troupe {

void enable_worker_processes(caf::actor_system_config& config, engine_options& options) {
  if (!options.has_worker_processes()) {
    return;
  }
  auto& tls = options.tls;
  if (options.remote_workers == 0 && (tls.certificate + tls.key + tls.authority).empty()) {
    tls = engine::make_throwaway_credentials();
  }
  enable_links(config, tls, /*between_hosts=*/options.remote_workers > 0);
}

}  // namespace troupe
