// Workers in other processes, on this host or others. Every link to one is mutual TLS.
#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/type_ids.hpp"

namespace troupe {

/// Prepares an actor system for an engine whose options have worker processes, and does nothing
/// for another. Call it before the system is built. It loads CAF's I/O and OpenSSL modules, and
/// sets the system's heartbeats and TLS files. If `options.tls` is empty it is filled with
/// throwaway credentials, which live in this process's memory and serve its children only.
/// Throws `failure` if the files cannot be used.
void enable_worker_processes(caf::actor_system_config& config, engine_options& options);

}  // namespace troupe
