// One WebSocket: whole messages in, when the handler asks, and a queue of messages out.

#include <algorithm>
#include <deque>
#include <utility>

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/websocket/stream.hpp>

#include "troupe/server/transport/lingering_socket.hpp"

namespace troupe::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
namespace websocket = boost::beast::websocket;
using boost::system::error_code;

constexpr std::size_t smallest_read = 4096;
/// With more output than this unsent, no further message is read.
constexpr std::int64_t backlog_bytes = std::int64_t{1} << 20;

class websocket_connection final : public connection,
                                   public message_socket,
                                   public std::enable_shared_from_this<websocket_connection> {
public:
  websocket_connection(tcp_socket socket, verdict judged, std::unique_ptr<lease> place,
                       connection_set& connections)
      : connection(connections),
        stream_(std::move(socket), asio::buffer(connections.read_buffer)),
        judged_(std::move(judged)),
        unsent_(connections.lease_memory(judged_.sender.tenant)) {
    place_ = std::move(place);
  }

  void start(const request_head& head) {
    stream_.control_callback([this](websocket::frame_type, auto /*payload*/) { await_client(); });
    stream_.set_option(
        websocket::stream_base::decorator([this](websocket::response_type& response) {
          response.set(http::field::server, "troupe");
          for (const auto& [name, value] : judged_.reply_headers) {
            response.set(name, value);
          }
        }));
    stream_.read_message_max(static_cast<std::size_t>(limits_.max_body_size));
    stream_.auto_fragment(false);

    http::request<http::empty_body> upgrade(http::verb::get, head.path, 11);
    for (const auto& [name, value] : head.headers) {
      upgrade.insert(name, value);
    }
    expire_after(limits_.header_timeout);
    stream_.async_accept(
        upgrade, [self = shared_from_this()](error_code failed) { self->on_accepted(failed); });
  }

  void close() override {
    const auto self = shared_from_this();
    if (!std::exchange(closed_, true)) {
      error_code ignored;
      stream_.next_layer().close(ignored);
      place_.reset();
      connections_.open.erase(this);
      const auto abandoned = std::move(handler_);
    }
  }

  void close_when_done() override { say_goodbye(websocket::close_code::going_away); }

  /// A client that answers pings stays connected until its place is needed.
  void expire() override {
    if (has_unsent_output()) {
      note_send_timeout(judged_);
    } else if (deadline_ == message_deadline_) {
      connections_.handler->refuse(judged_, {408, "a message took too long (--body-timeout)"});
    } else if (handler_ && !farewell_ && !std::exchange(pinged_, true)) {
      ping();
      return;
    }
    close();
  }

  bool has_unsent_output() const override { return !output_.empty(); }

  std::int64_t buffered_bytes() const override {
    return unsent_->size() + (arriving_ ? arriving_->size() : 0);
  }

  void set_busy(bool busy) override {
    busy_ = busy;
    if (!has_unsent_output()) {
      set_idle(!busy);
    }
  }

  void send(std::string message, task on_sent) override {
    if (closed_ || farewell_) {
      return;
    }
    unsent_->add(std::ssize(message));
    output_.push_back({std::move(message), std::move(on_sent)});
    if (output_.size() == 1) {
      write();
    }
  }

  void receive_next() override {
    message_wanted_ = true;
    read_if_wanted();
  }

private:
  struct outgoing {
    std::string message;
    task on_sent;
  };

  void on_accepted(error_code failed) {
    if (failed || closed_) {
      close();
      return;
    }
    handler_ = connections_.handler->open_socket(*this, judged_.sender.tenant);
    set_idle(true);
    await_client();
    receive_next();
  }

  /// Called at each sign of life. After half of the idle timeout without one, the client is pinged.
  /// Beast's own timers would run on while the process is suspended.
  void await_client() {
    pinged_ = false;
    if (!has_unsent_output() && !farewell_) {
      deadline_ = std::min(time_in(limits_.idle_timeout / 2), message_deadline_);
    }
  }

  void ping() {
    deadline_ = std::min(time_in(limits_.idle_timeout / 2), message_deadline_);
    if (!std::exchange(sending_ping_, true)) {
      stream_.async_ping({}, [self = shared_from_this()](error_code /*a read fails too*/) {
        self->sending_ping_ = false;
      });
    }
  }

  void read_if_wanted() {
    const auto backlog = unsent_->is_budget_spent() ? 0 : backlog_bytes;
    if (message_wanted_ && unsent_->size() <= backlog && !closed_ && !farewell_) {
      message_wanted_ = false;
      arriving_ = connections_.lease_memory(judged_.sender.tenant);
      read();
    }
  }

  void read() {
    input_.resize(received_ + std::clamp(received_, smallest_read, connection_set::read_size));
    stream_.async_read_some(asio::buffer(input_) + received_,
                            [self = shared_from_this()](error_code failed, std::size_t count) {
                              self->on_read(failed, count);
                            });
  }

  void on_read(error_code failed, std::size_t count) {
    if (failed == websocket::error::message_too_big) {
      connections_.handler->refuse(judged_, {413, "a message is too large (--max-body-size)"});
    }
    if (failed || closed_) {
      close();
      return;
    }
    received_ += count;
    const bool is_whole = stream_.is_message_done();
    message_deadline_ =
        is_whole ? never : std::min(message_deadline_, time_in(limits_.body_timeout));
    await_client();
    set_busy(busy_);  // A message that keeps arriving is not stalled.
    if (!arriving_->resize(static_cast<std::int64_t>(received_))) {
      connections_.handler->refuse(judged_, buffers_are_full());
      arriving_.reset();
      std::string().swap(input_);
      say_goodbye(websocket::close_code::try_again_later);
    } else if (!is_whole) {
      read();
    } else if (const auto handler = handler_; !farewell_) {
      input_.resize(std::exchange(received_, 0));
      handler->receive(std::exchange(input_, {}), std::move(arriving_));
    }
  }

  /// Sends what is queued, then a close frame.
  void say_goodbye(websocket::close_code reason) {
    if (!handler_) {
      close();
    } else if (!farewell_) {
      farewell_ = reason;
      if (output_.empty()) {
        write();
      }
    }
  }

  void write() {
    auto self = shared_from_this();
    expire_after(limits_.send_timeout);
    set_idle(has_unsent_output() || !busy_);
    if (!output_.empty()) {
      stream_.async_write(asio::buffer(output_.front().message),
                          [self](error_code failed, std::size_t) { self->on_written(failed); });
    } else if (farewell_) {
      stream_.async_close(*farewell_, [self](error_code /*failed*/) { self->close(); });
    } else {
      await_client();
    }
  }

  void on_written(error_code failed) {
    if (failed || closed_) {
      close();
      return;
    }
    const auto sent = std::move(output_.front());
    output_.pop_front();
    unsent_->add(-std::ssize(sent.message));
    write();
    read_if_wanted();
    if (sent.on_sent) {
      sent.on_sent();
    }
  }

  websocket::stream<lingering_socket, false> stream_;
  verdict judged_;
  std::shared_ptr<socket_handler> handler_;
  bool closed_ = false;
  bool busy_ = false;
  bool pinged_ = false;  ///< Since the last sign of life.
  bool sending_ping_ = false;
  std::optional<websocket::close_code> farewell_;

  bool message_wanted_ = false;
  std::string input_;
  std::size_t received_ = 0;
  std::shared_ptr<lease> arriving_;
  clock::time_point message_deadline_ = never;  ///< Set while a message has arrived in part.

  std::deque<outgoing> output_;  ///< The first message is being written.
  std::shared_ptr<lease> unsent_;
};

}  // namespace

void serve_websocket(tcp_socket socket, const request_head& head, const verdict& judged,
                     std::unique_ptr<lease> place, connection_set& connections) {
  const auto served = std::make_shared<websocket_connection>(std::move(socket), judged,
                                                             std::move(place), connections);
  connections.open.emplace(served.get(), served);
  served->start(head);
}

}  // namespace troupe::server
