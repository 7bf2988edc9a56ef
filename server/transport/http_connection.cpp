// One HTTP/1.1 connection. It always waits for input, so it notices at once when a client leaves.

#include <array>
#include <deque>
#include <optional>
#include <utility>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <fmt/core.h>

#include "troupe/config/support/byte_size.hpp"
#include "troupe/server/transport/connection.hpp"

namespace troupe::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using request_parser = http::request_parser<http::string_body>;

void append_headers(std::string& out, const header_list& headers) {
  for (const auto& [name, value] : headers) {
    out.append(name).append(": ").append(value).append("\r\n");
  }
}

/// The status line and the response's own headers, without the blank line that ends a head.
std::string head_lines(const http_response& response) {
  const std::string_view reason = http::obsolete_reason(static_cast<http::status>(response.status));
  auto out = fmt::format("HTTP/1.1 {} {}\r\n", response.status, reason);
  if (!response.content_type.empty()) {
    out += fmt::format("Content-Type: {}\r\nX-Content-Type-Options: nosniff\r\n",
                       response.content_type);
  }
  append_headers(out, response.headers);
  return out;
}

request_head head_of(const request_parser::value_type& message) {
  const std::string_view target = message.target();
  const auto mark = target.find('?');
  request_head head;
  head.method = message.method() == http::verb::head ? "GET" : message.method_string();
  head.path = target.substr(0, mark);
  head.query = mark == std::string_view::npos ? "" : target.substr(mark + 1);
  for (const auto& field : message) {
    head.headers.emplace_back(field.name_string(), field.value());
  }
  head.websocket = message.method() == http::verb::get &&
                   equal_ignoring_case(head.header("Upgrade"), "websocket");
  return head;
}

class http_connection final : public connection,
                              public std::enable_shared_from_this<http_connection> {
public:
  http_connection(tcp_socket socket, connection_set& connections)
      : connection(connections), socket_(std::move(socket)) {}

  void start() {
    begin_request();
    expire_after(limits_.header_timeout);
    await_input();
  }

  void close() override {
    const auto self = shared_from_this();
    error_code ignored;
    socket_.close(ignored);
    phase_ = phase::closed;
    place_.reset();
    connections_.open.erase(this);
    const auto abandoned = std::exchange(current_, {});
  }

  void close_when_done() override {
    closing_ = true;
    if (phase_ != phase::handling && output_.empty()) {
      close();
    }
  }

  void expire() override {
    if (phase_ == phase::head && parser_->got_some()) {
      refuse({408, "the request's headers took too long (--header-timeout)"});
    } else if (phase_ == phase::body) {
      refuse({408, "the request's body took too long (--body-timeout)"});
    } else {
      if (has_unsent_output()) {
        note_send_timeout(current_.judged);
      }
      close();
    }
  }

  bool has_unsent_output() const override { return !output_.empty(); }

  std::int64_t buffered_bytes() const override {
    return current_.memory ? current_.memory->size() : 0;
  }

private:
  enum class phase : std::uint8_t { head, body, handling, replied, lingering, closed };

  /// What lasts from a request's first byte to its reply's last.
  struct request_state {
    request_head head;
    verdict judged;
    bool keep_alive = false;
    bool chunked = true;  ///< HTTP/1.0 ends a stream by closing instead.
    bool head_only = false;
    bool streaming = false;
    std::shared_ptr<lease> memory;
    std::shared_ptr<void> work;
  };

  struct piece {
    std::string bytes;
    task on_sent;
    std::size_t sent = 0;
  };

  /// Names one request of a connection, so that a late answer cannot reach the next.
  class http_exchange final : public exchange {
  public:
    explicit http_exchange(http_connection& owner)
        : owner_(owner.weak_from_this()), serial_(owner.serial_), memory_(owner.current_.memory) {}

    bool is_open() const override { return lock() != nullptr; }

    const std::shared_ptr<lease>& memory() const override { return memory_; }

    void own(std::shared_ptr<void> work) override {
      if (const auto owner = lock()) {
        owner->current_.work = std::move(work);
      }
    }

    void respond(http_response response) override {
      if (const auto owner = lock()) {
        owner->respond(std::move(response));
      }
    }

    void refuse(const api_error& cause) override {
      if (const auto owner = lock()) {
        owner->respond_with(cause);
      }
    }

    void stream(std::string events, task on_sent) override {
      if (const auto owner = lock()) {
        owner->stream(std::move(events), std::move(on_sent));
      }
    }

    void end_stream() override {
      if (const auto owner = lock()) {
        owner->end_reply(owner->current_.chunked ? "0\r\n\r\n" : "");
      }
    }

  private:
    std::shared_ptr<http_connection> lock() const {
      auto owner = owner_.lock();
      return owner && owner->serial_ == serial_ && owner->phase_ == phase::handling ? owner
                                                                                    : nullptr;
    }

    std::weak_ptr<http_connection> owner_;
    std::uint64_t serial_;
    std::shared_ptr<lease> memory_;  ///< Counts until the work ends, even if the client has left.
  };

  void begin_request() {
    ++serial_;
    phase_ = phase::head;
    current_ = {.memory = connections_.lease_memory(tenant())};
    parser_.emplace();
    parser_->header_limit(static_cast<std::uint32_t>(limits_.max_header_size));
    parser_->body_limit(static_cast<std::uint64_t>(limits_.max_body_size));
    set_idle(true);
    expire_after(limits_.idle_timeout);
  }

  bool is_reading_request() const { return phase_ == phase::head || phase_ == phase::body; }

  bool input_is_full() const {
    return input_.size() > static_cast<std::size_t>(limits_.max_header_size);
  }

  void await_input() {
    // Pipelined requests wait in `input_`, and beyond its bound in the kernel.
    if (awaiting_input_ || phase_ == phase::closed || input_is_full()) {
      return;
    }
    awaiting_input_ = true;
    socket_.async_wait(tcp_socket::wait_read, [self = shared_from_this()](error_code /*failed*/) {
      self->awaiting_input_ = false;
      self->read();
    });
  }

  void read() {
    if (phase_ == phase::closed) {
      return;
    }
    error_code failed;
    // Pipelined requests count against no budget while they wait, so few are taken at a time.
    const auto most = phase_ == phase::body || phase_ == phase::lingering
                          ? connection_set::read_size
                          : static_cast<std::size_t>(limits_.max_header_size);
    const auto count = socket_.read_some(asio::buffer(connections_.read_buffer, most), failed);
    if (failed && failed != asio::error::would_block) {
      close();
      return;
    }
    if (phase_ != phase::lingering) {
      input_.append(connections_.read_buffer.data(), count);
      parse();
    }
    await_input();
  }

  /// If a route throws, its client is disconnected rather than left waiting.
  void parse() {
    try {
      parse_requests();
    } catch (const std::exception&) {
      close();
      throw;
    }
  }

  void parse_requests() {
    while (is_reading_request() && !input_.empty()) {
      if (!parser_->got_some()) {
        expire_after(limits_.header_timeout);
      }
      error_code failed;
      input_.erase(0, parser_->put(asio::buffer(input_), failed));
      if (failed == http::error::need_more && !input_is_full()) {
        return;
      }
      if (failed) {
        if (phase_ == phase::head && !parser_->get().target().empty()) {
          // The route is known, and with it the shape of the refusal.
          current_.judged = connections_.handler->screen(head_of(parser_->get()));
        }
        refuse(describe(failed));
      } else if (phase_ == phase::body) {
        take_body();
      } else if (parser_->is_header_done()) {
        take_head();
      }
    }
    if (phase_ != phase::body) {
      input_.shrink_to_fit();
    }
  }

  api_error describe(error_code failed) const {
    if (failed == http::error::body_limit) {
      return {413, fmt::format("the request's body is larger than {} (--max-body-size)",
                               format_byte_size(limits_.max_body_size))};
    }
    if (failed == http::error::header_limit || failed == http::error::need_more) {
      return {431, fmt::format("the request's headers are larger than {} (--max-header-size)",
                               format_byte_size(limits_.max_header_size))};
    }
    return {400, fmt::format("the request is not valid HTTP: {}", failed.message())};
  }

  void take_head() {
    const auto& message = parser_->get();
    set_idle(false);
    current_.head = head_of(message);
    current_.keep_alive = message.keep_alive() && message.version() >= 11;
    current_.chunked = message.version() >= 11;
    current_.head_only = message.method() == http::verb::head;
    current_.judged = connections_.handler->screen(current_.head);
    const auto sender = current_.judged.sender.tenant;
    current_.memory = connections_.lease_memory(sender);
    if (current_.judged.refusal) {
      refuse(*current_.judged.refusal);
    } else if (!claim_place(sender)) {
      current_.keep_alive = false;
      refuse(connections_.all_busy());
    } else if (current_.head.websocket) {
      upgrade();
    } else {
      phase_ = phase::body;
      parser_->eager(true);
      expire_after(limits_.body_timeout);
      if (equal_ignoring_case(current_.head.header("Expect"), "100-continue")) {
        send({"HTTP/1.1 100 Continue\r\n\r\n"});
      }
      take_body();
    }
  }

  bool claim_place(tenant_id sender) {
    if (sender == keyless || sender == tenant()) {
      return true;
    }
    place_.reset();
    place_ = connections_.take_place(sender);
    return place_ != nullptr;
  }

  void take_body() {
    set_idle(!parser_->is_done());
    const auto size = std::ssize(parser_->get().body());
    const auto& method = current_.head.method;
    // Some of these routes take no key, and nobody without one may fill the buffers.
    if (size > small_buffer_bytes && method != "POST" && method != "PUT") {
      refuse({413, "only POST and PUT take a body"});
    } else if (size > current_.memory->size() && !current_.memory->resize(size)) {
      refuse(buffers_are_full());
    } else if (parser_->is_done()) {
      phase_ = phase::handling;
      deadline_ = never;
      const auto head = std::move(current_.head);
      connections_.handler->handle(head, current_.judged.sender, std::move(parser_->get().body()),
                                   std::make_shared<http_exchange>(*this));
    }
  }

  void upgrade() {
    error_code ignored;
    socket_.cancel(ignored);
    serve_websocket(std::move(socket_), current_.head, current_.judged, std::move(place_),
                    connections_);
    close();
  }

  /// Answers a request that has not been read to its end, after which no other can follow.
  void refuse(const api_error& cause) {
    current_.keep_alive &= parser_->is_done();
    parser_.reset();
    respond_with(cause);
  }

  void respond_with(const api_error& cause) {
    respond(connections_.handler->refuse(current_.judged, cause));
  }

  std::string finish_head(std::string lines) const {
    append_headers(lines, current_.judged.reply_headers);
    return lines.append(current_.keep_alive && !closing_ ? "\r\n" : "Connection: close\r\n\r\n");
  }

  void respond(http_response response) {
    // The reply takes the place of all that the request has held, and `send` counts it.
    if (!current_.memory->resize(std::ssize(response.body))) {
      response = connections_.handler->refuse(current_.judged, buffers_are_full());
    }
    current_.memory->resize(0);
    auto head = finish_head(head_lines(response) +
                            fmt::format("Content-Length: {}\r\n", response.body.size()));
    end_reply(current_.head_only ? head : enclose(std::move(head), std::move(response.body), ""));
  }

  /// Returns what is left to send of the three. A small body is copied, to leave in one write.
  std::string enclose(std::string before, std::string body, std::string_view after) {
    if (body.size() <= light_copy_bytes) {
      return std::move(before.append(body).append(after));
    }
    send({std::move(before)});
    send({std::move(body)});
    return std::string(after);
  }

  void stream(std::string events, task on_sent) {
    std::string bytes;
    if (!std::exchange(current_.streaming, true)) {
      http_response response{
          .content_type = "text/event-stream; charset=utf-8",
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
      if (current_.chunked) {
        response.headers.emplace_back("Transfer-Encoding", "chunked");
      }
      bytes = finish_head(head_lines(response));
    }
    const bool as_chunk = current_.chunked && !events.empty();
    if (as_chunk) {
      bytes += fmt::format("{:x}\r\n", events.size());
    }
    send(
        {enclose(std::move(bytes), std::move(events), as_chunk ? "\r\n" : ""), std::move(on_sent)});
  }

  void end_reply(std::string last_bytes) {
    phase_ = phase::replied;
    const auto finished = std::move(current_.work);
    send({std::move(last_bytes), [this] { after_reply(); }});
  }

  void after_reply() {
    if (closing_) {
      close();
      return;
    }
    if (current_.keep_alive) {
      begin_request();
      parse();
    } else {
      linger();
    }
    await_input();
  }

  /// Closing with input unread would reset the connection, and could destroy the reply in transit.
  void linger() {
    error_code ignored;
    socket_.shutdown(tcp_socket::shutdown_send, ignored);
    phase_ = phase::lingering;
    current_ = {};
    input_.clear();
    set_idle(true);
    expire_after(limits_.header_timeout);
  }

  void send(piece next) {
    current_.memory->add(std::ssize(next.bytes));
    output_.push_back(std::move(next));
    if (output_.size() == 1) {
      write();
    }
  }

  void write() {
    if (phase_ != phase::body) {
      expire_after(limits_.send_timeout);
      set_idle(true);
    }
    const auto& front = output_.front();
    socket_.async_write_some(asio::buffer(front.bytes) + front.sent,
                             [self = shared_from_this()](error_code failed, std::size_t count) {
                               self->on_written(failed, count);
                             });
  }

  void on_written(error_code failed, std::size_t count) {
    if (failed || phase_ == phase::closed) {
      if (phase_ != phase::closed) {
        close();
      }
      return;
    }
    task on_sent;
    if ((output_.front().sent += count) == output_.front().bytes.size()) {
      current_.memory->add(-std::ssize(output_.front().bytes));
      on_sent = std::move(output_.front().on_sent);
      output_.pop_front();
    }
    if (!output_.empty()) {
      write();
    } else if (phase_ == phase::handling) {
      deadline_ = never;
      set_idle(false);
    }
    if (on_sent) {
      on_sent();
    }
  }

  tcp_socket socket_;
  phase phase_ = phase::head;
  std::uint64_t serial_ = 0;
  bool awaiting_input_ = false;
  bool closing_ = false;
  std::string input_;
  std::optional<request_parser> parser_;
  request_state current_;
  std::deque<piece> output_;  ///< The first piece is being written.
};

}  // namespace

void serve_http(tcp_socket socket, connection_set& connections) {
  const auto served = std::make_shared<http_connection>(std::move(socket), connections);
  connections.open.emplace(served.get(), served);
  served->start();
}

void turn_away(tcp_socket socket, const http_response& response) {
  const auto bytes = fmt::format("{}Content-Length: {}\r\nConnection: close\r\n\r\n{}",
                                 head_lines(response), response.body.size(), response.body);
  error_code ignored;
  socket.write_some(asio::buffer(bytes), ignored);
  // Input that has already arrived would turn the close into a reset.
  std::array<char, 16384> discarded{};
  socket.read_some(asio::buffer(discarded), ignored);
}

}  // namespace troupe::server
