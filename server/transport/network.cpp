#include "troupe/server/transport/network.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <sys/resource.h>

#include "troupe/config/support/log.hpp"
#include "troupe/server/service/fair_queue.hpp"
#include "troupe/server/transport/connection.hpp"

namespace troupe::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

/// Deadlines are checked in one sweep, which spares every read and write a timer.
constexpr seconds sweep_interval{0.25};
/// The sweep reads the clock more often than this, so a longer gap means a suspended process.
constexpr std::chrono::milliseconds longest_gap{500};
constexpr seconds closing_poll_interval{0.005};
constexpr seconds accept_retry_delay{0.05};
constexpr std::size_t offload_threads = 2;
/// Descriptors left for weights, devices and the log.
constexpr rlim_t spare_descriptors = 256;

/// Raises the process's limit on open files as far as needed, and returns what fits under it.
std::int32_t affordable_connections(std::int32_t wanted) {
  const rlim_t needed = static_cast<rlim_t>(wanted) + spare_descriptors;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= needed) {
    return wanted;
  }
  files.rlim_cur = std::min(needed, files.rlim_max);
  if (setrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur == needed) {
    return wanted;
  }
  const auto fitting = files.rlim_cur - std::min(spare_descriptors, files.rlim_cur / 2);
  log::info("the limit on open files (ulimit -n) allows {} connections", fitting);
  return static_cast<std::int32_t>(fitting);
}

connection_limits affordable(connection_limits limits) {
  limits.max_connections = affordable_connections(limits.max_connections);
  return limits;
}

class asio_network final : public network {
public:
  explicit asio_network(const server_options& options)
      : connections_(*this, affordable(options.connections), options.api_keys.size()) {
    const auto& host = options.host;
    const auto port = options.port;
    try {
      const auto found =
          tcp::resolver(io_).resolve(host, std::to_string(port), tcp::resolver::numeric_service);
      acceptor_ = tcp::acceptor(io_, found.begin()->endpoint());
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& refused) {
      throw failure(errc::invalid_options, fmt::format("cannot listen on {}:{}: {}", host, port,
                                                       refused.code().message()));
    }
  }

  std::string url() const override {
    const auto address = endpoint_.address();
    return address.is_v6() ? fmt::format("http://[{}]:{}", address.to_string(), endpoint_.port())
                           : fmt::format("http://{}:{}", address.to_string(), endpoint_.port());
  }

  std::int32_t port() const override { return endpoint_.port(); }

  bool is_loopback() const override { return endpoint_.address().is_loopback(); }

  void post(task work) override { asio::post(io_, std::move(work)); }

  clock::time_point now() override {
    const auto real = clock::now();
    return now_ += std::min<clock::duration>(real - std::exchange(read_at_, real), longest_gap);
  }

  void after(seconds delay, task work) override {
    run_at(now() + std::chrono::duration_cast<clock::duration>(delay), std::move(work));
  }

  void offload(tenant_id tenant, task work, task then) override {
    errands_.push(tenant, {std::move(work), std::move(then)});
    start_errand();
  }

  void run(request_handler& handler, task on_signal) override {
    connections_.handler = &handler;
    on_signal_ = std::move(on_signal);
    await_signal();
    accept();
    sweep();
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& thrown) {
        log::error("a request was dropped: {}", thrown.what());
      }
    }
    background_.stop();
    background_.join();
  }

  void shut_down(seconds grace) override {
    error_code ignored;
    acceptor_.close(ignored);
    for (const auto& each : connections_.snapshot()) {
      each->close_when_done();
    }
    stop_when_closed(now() + std::chrono::duration_cast<clock::duration>(grace));
  }

private:
  struct errand {
    task work;
    task then;
  };

  void run_at(clock::time_point due, task work) {
    auto timer = std::make_shared<asio::steady_timer>(io_, due - now());
    timer->async_wait([this, timer, due, work = std::move(work)](error_code /*never*/) mutable {
      now() < due ? run_at(due, std::move(work)) : work();
    });
  }

  /// Errands wait here and not in the thread pool, which would take them in order of arrival.
  void start_errand() {
    if (errands_.empty() || running_errands_ == offload_threads) {
      return;
    }
    ++running_errands_;
    asio::post(background_, [this, next = errands_.pop()]() mutable {
      std::exchange(next.work, nullptr)();
      post([this, then = std::exchange(next.then, nullptr)] {
        --running_errands_;
        start_errand();
        then();
      });
    });
  }

  void await_signal() {
    signals_.async_wait([this](error_code failed, int /*signal*/) {
      if (!failed) {
        await_signal();
        on_signal_();
      }
    });
  }

  void accept() {
    if (!acceptor_.is_open()) {
      return;
    }
    acceptor_.async_accept(io_.get_executor(), [this](error_code failed, tcp_socket socket) {
      if (failed || !acceptor_.is_open()) {
        after(accept_retry_delay, [this] { accept(); });
        return;
      }
      accept();
      admit(std::move(socket));
    });
  }

  void admit(tcp_socket socket) {
    error_code ignored;
    socket.set_option(tcp::no_delay(true), ignored);
    socket.set_option(tcp_socket::keep_alive(true), ignored);
    socket.non_blocking(true, ignored);
    if (connections_.make_room()) {
      serve_http(std::move(socket), connections_);
    } else {
      turn_away(std::move(socket), connections_.handler->refuse({}, connections_.all_busy()));
    }
  }

  void sweep() {
    after(sweep_interval, [this] { sweep(); });
    connections_.sweep();
  }

  void stop_when_closed(clock::time_point deadline) {
    if (!connections_.open.empty() && now() < deadline) {
      after(closing_poll_interval, [this, deadline] { stop_when_closed(deadline); });
      return;
    }
    for (const auto& each : connections_.snapshot()) {
      each->close();
    }
    io_.stop();
  }

  asio::io_context io_{1};
  asio::thread_pool background_{offload_threads};
  asio::signal_set signals_{io_, SIGINT, SIGTERM};
  tcp::acceptor acceptor_{io_};
  tcp::endpoint endpoint_;
  connection_set connections_;
  task on_signal_;
  fair_queue<errand> errands_;
  std::size_t running_errands_ = 0;
  clock::time_point read_at_ = clock::now();  ///< When `now` last read the real clock.
  clock::time_point now_ = read_at_;
};

}  // namespace

std::unique_ptr<network> listen_on(const server_options& options) {
  return std::make_unique<asio_network>(options);
}

}  // namespace troupe::server
