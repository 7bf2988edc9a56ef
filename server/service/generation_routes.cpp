// The routes that generate, one for each dialect, and those for stored responses.

#include "troupe/server/dialects/anthropic/messages.hpp"
#include "troupe/server/service/routes.hpp"

namespace troupe::server {
namespace {

template <auto Parser>
void generate(services& server, request& asked) {
  parse(server, asked, Parser,
        [&server, admitted = server.jobs.admit()](generation_call call, const auto& client) {
          server.jobs.start(admitted, std::move(call), http_channel(client), nullptr);
        });
}

void create_response(services& server, request& asked) {
  parse(server, asked, &parse_response_request,
        [&server, admitted = server.jobs.admit()](response_request parsed, const auto& client) {
          server.responses.start(admitted, std::move(parsed), 0, http_channel(client));
        });
}

template <auto Method>
void on_response(services& server, request& asked) {
  const auto& path = asked.head.path;
  (server.responses.*Method)(path.substr(path.rfind('/') + 1), asked.sender.tenant, *asked.client);
}

}  // namespace

std::vector<route> generation_routes() {
  return {{{"POST"}, {"/v1/chat/completions"}, generate<parse_chat_completion>},
          {{"POST"}, {"/v1/completions"}, generate<parse_completion>},
          {{"POST", "PUT"}, {"/generate"}, generate<parse_generate>},
          {.methods = {"POST"},
           .paths = {"/v1/messages"},
           .serve = generate<parse_message>,
           .refuse = anthropic_error_response},
          {{"POST"}, {"/v1/responses"}, create_response},
          {{"GET"}, {"/v1/responses/resp_*"}, on_response<&response_service::retrieve>},
          {{"DELETE"}, {"/v1/responses/resp_*"}, on_response<&response_service::remove>}};
}

}  // namespace troupe::server
