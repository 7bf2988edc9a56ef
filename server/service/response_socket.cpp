// OpenAI's Responses WebSocket mode.

#include <deque>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "troupe/server/service/routes.hpp"

namespace troupe::server {
namespace {

class response_socket final : public socket_handler,
                              public std::enable_shared_from_this<response_socket> {
public:
  response_socket(message_socket& socket, response_store::audience identity, services& server,
                  std::shared_ptr<shared_budget> waiting_turns)
      : socket_(socket),
        identity_(identity),
        server_(server),
        waiting_turns_(std::move(waiting_turns), identity.tenant) {}

  response_socket(const response_socket&) = delete;
  response_socket& operator=(const response_socket&) = delete;

  ~response_socket() override { server_.responses.forget_socket(identity_); }

  void receive(std::string message, std::shared_ptr<lease> memory) override {
    const bool heavy = message.size() > light_body_bytes;
    socket_.set_busy(true);
    compute(
        server_.loop, identity_.tenant, heavy,
        [text = std::move(message), parsing = parse_context{server_.options, server_.model}] {
          return parse_socket_message(text, parsing);
        },
        [weak = weak_from_this(), memory,
         admitted = server_.jobs.admit()](outcome<socket_message> parsed) {
          if (const auto self = weak.lock()) {
            self->on_parsed(std::move(parsed), memory, admitted);
            self->socket_.set_busy(self->open_turns_ > 0);
            self->socket_.receive_next();
          }
        });
  }

private:
  struct turn {
    socket_message message;  ///< A request, or the refusal of one, which waits its turn too.
    std::shared_ptr<lease> memory;
    ticket admitted;
  };

  struct stream {
    std::deque<turn> turns;  ///< The first is running. A stream without any is removed.
    std::string response_id;
    std::shared_ptr<void> job;
  };

  class stream_channel final : public reply_channel {
  public:
    stream_channel(response_socket& owner, std::string name, std::shared_ptr<lease> memory)
        : owner_(owner.weak_from_this()), name_(std::move(name)), memory_(std::move(memory)) {}

    void own(std::shared_ptr<void> job) override {
      owner_.lock()->streams_.at(name_).job = std::move(job);
    }

    lease& memory() override { return *memory_; }

    void refuse(const api_error& cause) override {
      if (const auto owner = owner_.lock()) {
        owner->refuse(cause, name_);
        end_stream();
      }
    }

    void send_whole(std::string body) override {
      send({{std::move(body)}}, nullptr);
      end_stream();
    }

    void send(event_list events, task on_sent) override {
      if (const auto owner = owner_.lock()) {
        for (auto& each : events) {
          owner->socket_.send(std::move(each.data), &each == &events.back() ? on_sent : nullptr);
        }
      }
    }

    void end_stream() override {
      if (const auto owner = owner_.lock()) {
        owner->server_.loop.post([weak = owner_, name = name_] {
          if (const auto self = weak.lock()) {
            self->end_turn(name);
          }
        });
      }
    }

    /// The transport's pings do that.
    bool keep_alive(task /*on_sent*/) override { return false; }

  private:
    std::weak_ptr<response_socket> owner_;
    std::string name_;
    std::shared_ptr<lease> memory_;
  };

  void on_parsed(outcome<socket_message> parsed, std::shared_ptr<lease> memory, ticket admitted) {
    auto* message = std::get_if<socket_message>(&parsed);
    if (message == nullptr) {
      refuse(to_api_error(std::get<error>(parsed)), "");
    } else if (const auto* order = std::get_if<response_cancellation>(&message->content)) {
      cancel(message->stream_id, order->response_id);
    } else if (const auto refusal = check_room(message->stream_id, *memory)) {
      refuse(*refusal, message->stream_id);
    } else {
      const auto name = message->stream_id;
      auto& turns = streams_[name].turns;
      turns.push_back({std::move(*message), std::move(memory), std::move(admitted)});
      ++open_turns_;
      if (turns.size() == 1) {
        start_turn(name);
      } else {
        waiting_turns_.add(1);
      }
    }
  }

  void refuse(const api_error& cause, const std::string& name) {
    server_.refusals.record(cause, identity_.tenant, responses_path);
    socket_.send(socket_error_event(cause, name), nullptr);
  }

  std::optional<api_error> check_room(const std::string& name, const lease& memory) const {
    const auto& options = server_.options;
    if (open_turns_ >= options.requests.max_batch_size) {
      return api_error{
          429, fmt::format("this connection has {} open responses (--max-batch-size)", open_turns_),
          "", "overloaded"};
    }
    if (streams_.contains(name) && !waiting_turns_.can_grow_by(1)) {
      return queue_is_full();
    }
    // Small messages are always taken, but only one at a time while the buffers are full.
    if (open_turns_ > 0 && memory.is_budget_spent()) {
      return buffers_are_full();
    }
    return std::nullopt;
  }

  void cancel(const std::string& name, const std::string& response_id) {
    for (const auto& [each_name, each] : streams_) {
      if (response_id.empty() ? each_name == name : each.response_id == response_id) {
        server_.jobs.abort(each.response_id, identity_.tenant);
      }
    }
  }

  void start_turn(const std::string& name) {
    auto& current = streams_.at(name);
    auto& [message, memory, admitted] = current.turns.front();
    auto& content = message.content;
    auto channel = std::make_unique<stream_channel>(*this, name, memory);
    if (auto* request = std::get_if<response_request>(&content)) {
      current.response_id = request->call.ids.front();
      server_.responses.start(admitted, std::move(*request), identity_.socket, std::move(channel));
    } else {
      channel->refuse(std::get<api_error>(content));
    }
  }

  void end_turn(const std::string& name) {
    auto& current = streams_.at(name);
    current.job.reset();
    current.turns.pop_front();
    socket_.set_busy(--open_turns_ > 0);
    if (current.turns.empty()) {
      streams_.erase(name);
    } else {
      waiting_turns_.add(-1);
      start_turn(name);
    }
  }

  message_socket& socket_;
  response_store::audience identity_;
  services& server_;
  lease waiting_turns_;
  std::map<std::string, stream> streams_;
  std::int32_t open_turns_ = 0;
};

}  // namespace

std::shared_ptr<socket_handler> serve_responses(message_socket& socket,
                                                response_store::audience identity, services& server,
                                                std::shared_ptr<shared_budget> waiting_turns) {
  return std::make_shared<response_socket>(socket, identity, server, std::move(waiting_turns));
}

}  // namespace troupe::server
