// The routes at which the server tells of its model, its load and its health.

#include "troupe/server/service/reports.hpp"
#include "troupe/server/service/routes.hpp"

namespace troupe::server {
namespace {

template <auto Report>
void of_model(services& server, request& asked) {
  asked.client->respond(json_response(Report(server.options, server.monitor.model())));
}

/// Gives `then` the part of the engine's load that the sender may see.
template <class Then>
void with_load(services& server, const request& asked, Then then) {
  const bool conceals = server.options.has_several_keys() && !asked.sender.is_admin;
  server.monitor.load(or_refuse<engine_load>(asked.client, [=](engine_load load) {
    if (conceals) {
      load.conceal();
    }
    then(load);
  }));
}

template <auto Report>
void of_load(services& server, request& asked) {
  with_load(server, asked, [&server, client = asked.client](const engine_load& load) {
    client->respond(json_response(Report(server.options, server.monitor.model(), load)));
  });
}

void metrics(services& server, request& asked) {
  with_load(server, asked, [&server, client = asked.client](const engine_load& load) {
    server.engine.health(or_refuse<engine_health>(client, [=, &server](engine_health state) {
      client->respond(
          {.content_type = "text/plain; version=0.0.4; charset=utf-8",
           .body = prometheus_text(server.metrics, server.refusals.totals(), state.restarts, load,
                                   server.options.served_model_name)});
    }));
  });
}

void tokenizer_info(services& server, request& asked) {
  detokenize_request end_of_text{.tokens = server.model.stop_tokens, .skip_special_tokens = false};
  end_of_text.tokens.resize(end_of_text.tokens.empty() ? 0 : 1);
  const auto reply = [&server, client = asked.client](const detokenized& eos) {
    client->respond(json_response(tokenizer_report(server.monitor.model(), eos.text)));
  };
  server.engine.detokenize(std::move(end_of_text), or_refuse<detokenized>(asked.client, reply));
}

/// A probe's 503 is its answer, and is not counted as a refusal.
void health(services& server, request& asked) {
  if (!server.is_open || server.jobs.is_draining()) {
    asked.client->respond(error_response(server.is_open ? shutting_down() : still_loading()));
    return;
  }
  const auto reply = [client = asked.client](bool healthy) {
    client->respond(healthy
                        ? http_response{}
                        : error_response({503, "the engine is not serving", "", "unavailable"}));
  };
  const bool generates = asked.head.path == "/health_generate";
  server.engine.health([=, &server](const outcome<engine_health>& answer) {
    const auto* state = std::get_if<engine_health>(&answer);
    const bool serving = state != nullptr && state->serving;
    (serving && generates) ? server.monitor.probe(reply) : reply(serving);
  });
}

}  // namespace

std::vector<route> report_routes(const server_options& options, std::string_view page) {
  const auto show_page = [page](services&, request& asked) {
    asked.client->respond(page_response(page));
  };
  const auto live = [](services&, request& asked) { asked.client->respond({}); };
  // With several keys, the admin key is the one that sees every figure.
  const auto observer = options.has_several_keys() ? clearance::user_or_admin : clearance::user;
  const auto anyone = clearance::anyone;
  return {{{"GET"}, {"/v1/models"}, of_model<model_list_report>},
          {{"GET"}, {"/v1/models/*"}, of_model<model_report>},
          {{"GET"}, {"/model_info", "/get_model_info"}, of_model<model_info_report>},
          {{"GET"}, {"/tokenizer_info"}, tokenizer_info},
          {{"GET"}, {"/server_info", "/get_server_info"}, of_load<server_report>, observer},
          {{"GET"}, {"/v1/loads"}, of_load<loads_report>, observer},
          {{"GET"}, {"/get_load"}, of_load<brief_load_report>, observer},
          {{"GET"}, {"/metrics"}, metrics, anyone},
          {{"GET"}, {"/"}, show_page, anyone, false},
          {{"GET"}, {"/live"}, live, anyone, false, true},
          {{"GET"}, {"/health", "/ready", "/health_generate"}, health, anyone, false, true}};
}

}  // namespace troupe::server
