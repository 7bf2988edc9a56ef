#include "troupe/actors/engine/worker_processes.hpp"

#include <array>
#include <future>

#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/openssl/remote_actor.hpp>
#include <unistd.h>

#include "troupe/actors/engine/build_id.hpp"
#include "troupe/actors/engine/tls.hpp"
#include "troupe/actors/worker/weights/fingerprint.hpp"
#include "troupe/actors/worker/worker_actor.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe {
namespace {

// The network has a thread of its own, so a long step does not delay a heartbeat.
constexpr std::chrono::seconds heartbeat_interval{1};
constexpr std::chrono::seconds silence_limit{6};

std::string name_of_this_process() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}", getpid(), host.data());
}

/// What ends a worker's service: a refusal, or the end of the group.
using service_end = std::shared_ptr<std::promise<std::optional<error>>>;
using member_actor = compat::typed_actor<caf::result<void>(supervision_tick)>;

/// Joins the group and watches it. An actor, because on CAF 0.17 a request to a node that has gone
/// is never answered, and only a monitor tells.
class member_shell {
public:
  member_shell(member_actor::pointer self, const worker_group_actor& group, const join_group& offer,
               const worker_actor& worker, service_end end)
      : self_(self), end_(std::move(end)) {
    monitors_.watch(self, group, [this](const caf::error& /*cause*/) { finish(std::nullopt); });
    compat::request(self, group, offer, worker)
        .then([](group_joined joined) { log::info("joined as rank {}", joined.rank); },
              [this](const caf::error& cause) { finish(from_caf_error(cause)); });
  }

  static member_actor::behavior_type make_behavior() {
    return {[](supervision_tick) {}};
  }

private:
  void finish(std::optional<error> refusal) {
    end_->set_value(std::move(refusal));
    self_->quit();
  }

  member_actor::pointer self_;
  service_end end_;
  compat::monitors monitors_;
};

}  // namespace

void enable_worker_processes(caf::actor_system_config& config, engine_options& options) {
  if (!options.has_worker_processes()) {
    return;
  }
  auto& tls = options.tls;
  if (options.remote_workers == 0 && (tls.certificate + tls.key + tls.authority).empty()) {
    tls = engine::make_throwaway_credentials();
  }
  enable_joining(config, tls);
}

void enable_joining(caf::actor_system_config& config, const tls_files& tls) {
  engine::check_credentials(tls);
  engine::isolate_link_failures();
  compat::load_module<caf::io::middleman>(config);
  compat::load_module<caf::openssl::manager>(config);
  compat::use_mutual_tls(config, tls.certificate, tls.key, tls.authority);
  compat::use_heartbeats(config, heartbeat_interval, silence_limit);
}

void work_for_engine(caf::actor_system& system, const engine_address& address,
                     const worker_site& site, std::optional<std::int32_t> rank) {
  const auto group =
      caf::openssl::remote_actor<worker_group_actor>(system, address.host, address.port);
  if (!group && group.error() == caf::sec::unexpected_actor_messaging_interface) {
    throw failure(errc::invalid_options, "the engine is another build than this worker");
  }
  if (!group) {
    throw failure(errc::unavailable,
                  fmt::format("no engine at {}:{} accepts this worker's certificate: {}",
                              address.host, address.port, to_string(group.error())));
  }
  // The engine's own children read the engine's own folder.
  const join_group offer{.build = engine::build_id(),
                         .weights = rank ? "" : worker::fingerprint_of(site.model_path),
                         .name = name_of_this_process(),
                         .rank = rank};
  const auto end = std::make_shared<service_end::element_type>();
  auto ended = end->get_future();
  const auto worker = spawn_worker(system, site);
  const auto member = compat::spawn<member_actor, member_shell>(system, *group, offer, worker, end);
  const auto refusal = ended.get();
  caf::anon_send_exit(worker, caf::exit_reason::user_shutdown);
  if (refusal) {
    throw failure(refusal->code, refusal->message);
  }
}

}  // namespace troupe
