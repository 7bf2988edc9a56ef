#include "troupe/server/transport/worker_command.hpp"

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "troupe/actors/engine/joining.hpp"
#include "troupe/actors/engine/model_check.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/config/support/standard_error.hpp"

namespace troupe::server {
namespace {

void serve_one_group(caf::actor_system& system, const worker_options& options) {
  const engine_address server{options.server_host, options.server_port};
  const auto deadline = std::chrono::steady_clock::now() + options.join_timeout;
  for (bool first = true;; first = false) {
    try {
      work_for_engine(system, server, options.site, options.rank);
      return;
    } catch (const failure& refused) {
      if (options.rank || refused.to_error().code != errc::unavailable ||
          std::chrono::steady_clock::now() >= deadline) {
        throw;
      }
      if (first) {
        log::info("{}; trying again for {} s", refused.what(), options.join_timeout.count());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
  }
}

/// Closing them at once would make CAF's network thread abort the process.
void close_files_on_exec() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (const int file = std::stoi(entry.path().filename()); file > STDERR_FILENO) {
      fcntl(file, F_SETFD, FD_CLOEXEC);
    }
  }
}

}  // namespace

void place_workers(server_options& options) {
  auto& engine = options.engine;
  settle_device(engine);
  engine.worker_program = this_program;
  engine.separate_worker = options.separate_worker.value_or(engine.device == device_kind::cuda);
  options.separate_worker = engine.separate_worker;
}

void run_worker(const worker_options& options, char** arguments) {
  prctl(PR_SET_NAME, "troupe-worker");
  if (options.rank) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // Reaches a frozen process too.
    // A service manager signals every process, and the server needs this one to drain.
    std::signal(SIGTERM, SIG_IGN);
    std::signal(SIGINT, SIG_IGN);
  }
  read_model_config(options.site.model_path);  // A wrong path shows before the wait for a server.
  caf::actor_system_config config;
  register_types(config);
  compat::use_sleeping_scheduler(config, 1);
  enable_links(config, options.tls, /*between_hosts=*/!options.rank);
  caf::actor_system system(config);  // Never destroyed: that would wait for a stuck worker.
  try {
    serve_one_group(system, options);
  } catch (const std::exception& thrown) {
    log::error("{}", thrown.what());
    std::quick_exit(EXIT_FAILURE);
  }
  if (options.rank) {
    std::_Exit(EXIT_SUCCESS);
  }
  log::warning("the server's group of workers has ended; starting again");
  standard_error::flush(std::chrono::seconds(1));
  close_files_on_exec();
  execv(this_program, arguments);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace troupe::server
