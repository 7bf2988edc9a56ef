// One spelling for CAF 0.17 and CAF 1.x. No other file asks which version it is built against.
//
// Code on top of this is written for 0.17's weaker behaviour: requests carry no timeout (an
// answered one is never cancelled there), and an actor fails the promises that it holds before it
// quits.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/send.hpp>
#include <caf/stateful_actor.hpp>
#include <caf/type_id.hpp>
#include <caf/typed_actor.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <caf/typed_response_promise.hpp>

#include "troupe/protocol/error.hpp"
#include "troupe/protocol/wire.hpp"

#if CAF_MAJOR_VERSION == 0

#include <caf/meta/load_callback.hpp>
#include <caf/meta/type_name.hpp>

namespace troupe::compat {

template <class Signature>
struct legacy_signature;
template <class Out, class... In>
struct legacy_signature<caf::result<Out>(In...)> {
  using type = typename caf::replies_to<In...>::template with<Out>;
};

/// An interface from signatures of the form `caf::result<Out>(In...)`.
template <class... Signatures>
using typed_actor = caf::typed_actor<typename legacy_signature<Signatures>::type...>;

template <class Inspector, class Message>
auto inspect_as_bytes(Inspector& inspector, const char* name, Message& message) {
  if constexpr (Inspector::reads_state) {
    auto bytes = wire::encode(message);
    return inspector(caf::meta::type_name(name), bytes);
  } else {
    std::string bytes;
    return inspector(caf::meta::type_name(name), bytes, caf::meta::load_callback([&] {
                       return wire::decode(bytes, message) ? caf::error{}
                                                           : caf::error{caf::sec::invalid_argument};
                     }));
  }
}

template <class Self, class Handle, class... Elements>
void send(Self* self, const Handle& receiver, Elements&&... elements) {
  self->send(receiver, std::forward<Elements>(elements)...);
}

template <class Handle, class... Elements>
void anon_send(const Handle& receiver, Elements&&... elements) {
  caf::anon_send(receiver, std::forward<Elements>(elements)...);
}

template <class Self, class Handle, class Message>
void send_after(Self* self, const Handle& receiver, std::chrono::milliseconds delay,
                Message message) {
  self->delayed_send(receiver, delay, std::move(message));
}

template <class Self, class Handle, class... Elements>
auto request(Self* self, const Handle& receiver, Elements&&... elements) {
  return self->request(receiver, caf::infinite, std::forward<Elements>(elements)...);
}

template <class Self, class Handle, class... Elements>
auto delegate(Self* self, const Handle& receiver, Elements&&... elements) {
  return self->delegate(receiver, std::forward<Elements>(elements)...);
}

template <class Self>
auto& state_of(Self* self) {
  return self->state;
}

template <class Block>
void register_block(caf::actor_system_config& config) {
  config.add_message_types<Block>();
}

/// Idle threads sleep instead of polling, which leaves the cores to the workers.
inline void use_sleeping_scheduler(caf::actor_system_config& config, std::size_t threads) {
  config.set("scheduler.policy", caf::atom("sharing"));
  config.set("scheduler.max-threads", threads);
}

/// Loads a networking module, such as `caf::io::middleman`.
template <class Module>
void load_module(caf::actor_system_config& config) {
  config.load<Module>();
}

inline void use_heartbeats(caf::actor_system_config& config, caf::timespan interval,
                           caf::timespan timeout) {
  config.set("middleman.heartbeat-interval", interval);
  config.set("middleman.connection-timeout", timeout);
}

/// Saves each message from another process a hand-over between threads.
inline void decode_in_network_thread(caf::actor_system_config& config) {
  config.set("middleman.workers", std::size_t{0});
}

inline void use_mutual_tls(caf::actor_system_config& config, const std::string& certificate,
                           const std::string& key, const std::string& authority) {
  config.openssl_certificate = certificate;
  config.openssl_key = key;
  config.openssl_cafile = authority;
}

/// Without that, CAF's TLS encrypts but admits anyone.
inline bool has_mutual_tls(const caf::actor_system& system) {
  return system.has_openssl_manager() && !system.config().openssl_cafile.empty();
}

/// Calls back when a watched actor ends. An actor has at most one of these, in its state.
class monitors {
public:
  template <class Self, class Handle>
  void watch(Self* self, const Handle& watched, std::function<void(const caf::error&)> on_down) {
    callbacks_.emplace(watched.address(), std::move(on_down));
    self->set_down_handler([this](caf::down_msg& down) {
      while (auto entry = callbacks_.extract(down.source)) {
        entry.mapped()(down.reason);
      }
    });
    self->monitor(watched);
  }

private:
  std::multimap<caf::actor_addr, std::function<void(const caf::error&)>> callbacks_;
};

}  // namespace troupe::compat

#else

#include <caf/anon_mail.hpp>
#include <caf/init_global_meta_objects.hpp>

namespace troupe::compat {

template <class... Signatures>
struct interface_trait {
  using signatures = caf::type_list<Signatures...>;
};

template <class... Signatures>
using typed_actor = caf::typed_actor<interface_trait<Signatures...>>;

template <class Inspector, class Message>
bool inspect_as_bytes(Inspector& inspector, const char* /*name*/, Message& message) {
  return inspector.apply([&] { return wire::encode(message); },
                         [&](const std::string& bytes) { return wire::decode(bytes, message); });
}

template <class Self, class Handle, class... Elements>
void send(Self* self, const Handle& receiver, Elements&&... elements) {
  self->mail(std::forward<Elements>(elements)...).send(receiver);
}

template <class Handle, class... Elements>
void anon_send(const Handle& receiver, Elements&&... elements) {
  caf::anon_mail(std::forward<Elements>(elements)...).send(receiver);
}

template <class Self, class Handle, class Message>
void send_after(Self* self, const Handle& receiver, std::chrono::milliseconds delay,
                Message message) {
  self->mail(std::move(message)).delay(delay).send(receiver);
}

template <class Self, class Handle, class... Elements>
auto request(Self* self, const Handle& receiver, Elements&&... elements) {
  return self->mail(std::forward<Elements>(elements)...).request(receiver, caf::infinite);
}

template <class Self, class Handle, class... Elements>
auto delegate(Self* self, const Handle& receiver, Elements&&... elements) {
  return self->mail(std::forward<Elements>(elements)...).delegate(receiver);
}

template <class Self>
auto& state_of(Self* self) {
  return self->state();
}

template <class Block>
void register_block(caf::actor_system_config& /*config*/) {
  caf::init_global_meta_objects<Block>();
  caf::core::init_global_meta_objects();
}

inline void use_sleeping_scheduler(caf::actor_system_config& config, std::size_t threads) {
  config.set("caf.scheduler.policy", "sharing");
  config.set("caf.scheduler.max-threads", threads);
}

template <class Module>
void load_module(caf::actor_system_config& config) {
  Module::init_global_meta_objects();
  config.load<Module>();
}

inline void use_heartbeats(caf::actor_system_config& config, caf::timespan interval,
                           caf::timespan timeout) {
  config.set("caf.middleman.heartbeat-interval", interval);
  config.set("caf.middleman.connection-timeout", timeout);
}

inline void decode_in_network_thread(caf::actor_system_config& config) {
  config.set("caf.middleman.workers", std::size_t{0});
}

inline void use_mutual_tls(caf::actor_system_config& config, const std::string& certificate,
                           const std::string& key, const std::string& authority) {
  config.set("caf.openssl.certificate", certificate);
  config.set("caf.openssl.key", key);
  config.set("caf.openssl.cafile", authority);
}

inline bool has_mutual_tls(const caf::actor_system& system) {
  return system.has_openssl_manager() &&
         !caf::get_or(system.config(), "caf.openssl.cafile", "").empty();
}

class monitors {
public:
  template <class Self, class Handle>
  void watch(Self* self, const Handle& watched, std::function<void(const caf::error&)> on_down) {
    self->monitor(watched, std::move(on_down));
  }
};

}  // namespace troupe::compat

#endif

namespace troupe::compat {

template <class Shell>
struct shell_holder {
  std::unique_ptr<Shell> shell;
};

/// Spawns an actor whose state is a `Shell`: a class constructed from `Handle::pointer` and
/// `arguments`, with a `make_behavior()`. It is destroyed when the actor quits.
template <class Handle, class Shell, caf::spawn_options Options = caf::no_spawn_options,
          class... Arguments>
Handle spawn(caf::actor_system& system, Arguments... arguments) {
  using self_pointer = typename Handle::template stateful_pointer<shell_holder<Shell>>;
  // The factory is an argument, since without any CAF 0.17 dereferences a null tuple.
  using factory = std::function<std::unique_ptr<Shell>(self_pointer)>;
  const auto start = [](self_pointer self, const factory& make) -> typename Handle::behavior_type {
    auto& shell = state_of(self).shell;
    shell = make(self);
    return shell->make_behavior();
  };
  return system.spawn<Options>(start, factory([=](self_pointer self) {
                                 return std::make_unique<Shell>(self, arguments...);
                               }));
}

}  // namespace troupe::compat
