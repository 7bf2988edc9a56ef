#include "troupe/actors/engine/joining.hpp"

#include <array>
#include <future>

#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/openssl/remote_actor.hpp>
#include <unistd.h>

#include "troupe/actors/engine/tls.hpp"
#include "troupe/actors/engine/worker_processes.hpp"
#include "troupe/actors/worker/weights/model_files.hpp"
#include "troupe/actors/worker/worker_actor.hpp"
#include "troupe/config/support/log.hpp"

namespace troupe {
namespace {

constexpr std::chrono::seconds heartbeat_interval{1};
constexpr std::chrono::seconds remote_patience{60};
constexpr std::chrono::seconds endless_patience = std::chrono::years(10);

std::string name_of_this_process() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}", getpid(), host.data());
}

/// What ends a worker's service: a refusal, or the end of the group.
using service_end = std::shared_ptr<std::promise<std::optional<error>>>;
using member_actor = compat::typed_actor<caf::result<void>(supervision_tick)>;

/// Joins the group, sends it heartbeats and watches it. It does not share the worker's thread, so a
/// long step delays no heartbeat.
class member_shell {
public:
  member_shell(member_actor::pointer self, const worker_group_actor& group, const join_group& offer,
               const worker_actor& worker, service_end end)
      : self_(self), group_(group), end_(std::move(end)) {
    monitors_.watch(self, group, [this](const caf::error& /*cause*/) { finish(std::nullopt); });
    compat::request(self, group, offer, worker)
        .then(
            [this, is_remote = !offer.rank](group_joined joined) {
              if (is_remote) {
                log::info("joined as rank {}", joined.rank);
              }
              rank_ = joined.rank;
              beat();
            },
            [this](const caf::error& cause) { finish(from_caf_error(cause)); });
  }

  member_actor::behavior_type make_behavior() {
    return {[this](supervision_tick) { beat(); }};
  }

private:
  void beat() {
    compat::send(self_, group_, heartbeat{.rank = rank_});
    compat::send_after(self_, member_actor{self_}, heartbeat_interval, supervision_tick{});
  }

  void finish(std::optional<error> refusal) {
    end_->set_value(std::move(refusal));
    self_->quit();
  }

  member_actor::pointer self_;
  worker_group_actor group_;
  std::int32_t rank_ = 0;
  service_end end_;
  compat::monitors monitors_;
};

}  // namespace

void enable_links(caf::actor_system_config& config, const tls_files& tls, bool between_hosts) {
  engine::check_credentials(tls);
  engine::isolate_link_failures();
  compat::load_module<caf::io::middleman>(config);
  compat::load_module<caf::openssl::manager>(config);
  compat::use_mutual_tls(config, tls.certificate, tls.key, tls.authority);
  // CAF's own heartbeats make TCP notice a peer that has vanished.
  compat::use_heartbeats(config, heartbeat_interval,
                         between_hosts ? remote_patience : endless_patience);
  compat::decode_in_network_thread(config);
}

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
  const join_group offer{.build = build_id(),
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
