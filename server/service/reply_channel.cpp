#include "troupe/server/service/reply_channel.hpp"

#include <utility>

namespace troupe::server {
namespace {

class exchange_channel final : public reply_channel {
public:
  explicit exchange_channel(std::shared_ptr<exchange> client) : client_(std::move(client)) {}

  void own(std::shared_ptr<void> job) override { client_->own(std::move(job)); }

  lease& memory() override { return *client_->memory(); }

  void refuse(const api_error& cause) override { client_->refuse(cause); }

  void send_whole(std::string body) override { client_->respond(json_response(std::move(body))); }

  void send(event_list events, task on_sent) override {
    std::string text;
    for (auto& [data, name] : events) {
      if (!name.empty()) {
        text.append("event: ").append(name).append("\n");
      }
      text.append("data: ");
      if (text.size() + data.size() > light_copy_bytes) {
        client_->stream(std::exchange(text, {}), nullptr);
        client_->stream(std::move(data), nullptr);
      } else {
        text.append(data);
      }
      text.append("\n\n");
    }
    client_->stream(std::move(text), std::move(on_sent));
  }

  void end_stream() override { client_->end_stream(); }

  bool keep_alive(task on_sent) override {
    client_->stream(": keep-alive\n\n", std::move(on_sent));
    return true;
  }

private:
  std::shared_ptr<exchange> client_;
};

}  // namespace

std::unique_ptr<reply_channel> http_channel(std::shared_ptr<exchange> client) {
  return std::make_unique<exchange_channel>(std::move(client));
}

}  // namespace troupe::server
