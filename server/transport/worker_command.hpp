#pragma once

#include "troupe/server/options/server_options.hpp"

namespace troupe::server {

/// Settles the device, and whether a lone rank gets a process. Throws if the GPU is broken.
void place_workers(server_options& options);

/// `troupe worker`: serves one generation of a server's workers, then ends this process or starts
/// it anew with `arguments`. Only a new process can use a device that has failed.
[[noreturn]] void run_worker(const worker_options& options, char** arguments);

}  // namespace troupe::server
