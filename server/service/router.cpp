#include "troupe/server/service/router.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include <fmt/core.h>

#include "troupe/server/json/reader.hpp"
#include "troupe/server/service/compute.hpp"
#include "troupe/server/service/reports.hpp"
#include "troupe/server/service/response_socket.hpp"

namespace troupe::server {
namespace {

constexpr seconds flush_retry_interval{0.01};
constexpr seconds longest_flush_wait{3600};
/// The engine may still be finishing a step for a request whose client has had its reply or left.
constexpr seconds flush_settling_time{5};

bool matches(std::string_view pattern, std::string_view path) {
  return pattern.ends_with('*') ? path.starts_with(pattern.substr(0, pattern.size() - 1))
                                : path == pattern;
}

std::string last_segment(const std::string& path) {
  return path.substr(path.rfind('/') + 1);
}

/// A callback that gives a reply to `then`, and an error to the client.
template <class Reply, class Then>
auto or_refuse(std::shared_ptr<exchange> client, Then then) {
  return [client = std::move(client), then = std::move(then)](outcome<Reply> answer) {
    if (auto* reply = std::get_if<Reply>(&answer)) {
      then(std::move(*reply));
    } else {
      client->refuse(to_api_error(std::get<error>(answer)));
    }
  };
}

std::int64_t entries_in(const tokenized& result) {
  return std::ssize(result.tokens);
}

std::int64_t entries_in(const detokenized& result) {
  return std::ssize(result.text);
}

std::int64_t bytes_in(const tokenized& result) {
  return std::ssize(result.tokens) * std::int64_t{sizeof(token_id)};
}

std::int64_t bytes_in(const detokenized& result) {
  return std::ssize(result.text);
}

api_error still_loading() {
  return {503, "the model is still loading", "", "unavailable"};
}

/// A probe's 503 is its answer, and is not counted as a refusal.
void respond_with_health(exchange& client, bool healthy) {
  client.respond(healthy ? http_response{}
                         : error_response({503, "the engine is not serving", "", "unavailable"}));
}

}  // namespace

router::router(const server_options& options, event_loop& loop, engine_client& engine,
               const site& where)
    : options_(options),
      loop_(loop),
      engine_(engine),
      site_(where),
      refusals_(loop, options.log_requests),
      monitor_(loop, engine),
      jobs_({options, loop, engine, metrics_, refusals_}),
      responses_(jobs_, options.requests.response_store_size),
      waiting_turns_(std::make_shared<shared_budget>(options.engine.max_queued_requests,
                                                     options.api_keys.size())) {
  add_generation_routes();
  add_control_routes();
  add_report_routes();
  add_health_routes();
}

void router::open(model_info model) {
  model_ = std::move(model);
  open_ = true;
  monitor_.start(model_);
}

verdict router::screen(const request_head& head) {
  auto judged = check_origin(head, options_, site_.on_loopback);
  const auto* found = find_route(head.websocket ? "POST" : head.method, head.path);
  judged.sender = identify(head, options_);
  judged.route = found != nullptr ? found->paths.front() : "";
  if (judged.refusal || head.method == "OPTIONS") {
    return judged;
  }
  const auto needed = found != nullptr ? found->needed : clearance::user;
  judged.refusal = check_clearance(judged.sender, needed, options_);
  // A foreign page knows no key, so a request that has one may come through any proxy.
  const bool has_key = judged.sender.tenant != keyless || judged.sender.is_admin;
  if (!judged.refusal && site_.on_loopback && !has_key && (found == nullptr || !found->is_probe)) {
    judged.refusal = check_host(head, options_);
  }
  if (judged.refusal) {
    return judged;
  }
  if (found == nullptr || (head.websocket && head.path != responses_path)) {
    judged.refusal = describe_missing_route(head);
  } else if (found->needs_engine && !open_) {
    judged.refusal = still_loading();
  } else if (head.websocket && jobs_.is_draining()) {
    judged.refusal = shutting_down();
  } else if (const auto subprotocol = chosen_subprotocol(head); !subprotocol.empty()) {
    judged.reply_headers.emplace_back("Sec-WebSocket-Protocol", subprotocol);
  }
  return judged;
}

void router::handle(const request_head& head, caller sender, std::string body,
                    std::shared_ptr<exchange> client) {
  if (const auto* found = find_route(head.method, head.path)) {
    request asked{head, sender, std::move(body), std::move(client)};
    found->serve(asked);
  } else {
    client->respond({});  // OPTIONS, whose answer is in the headers from `screen`.
  }
}

std::shared_ptr<socket_handler> router::open_socket(message_socket& socket, tenant_id tenant) {
  return serve_responses(socket, {tenant, ++opened_sockets_},
                         {{options_, model_}, loop_, jobs_, responses_, refusals_, waiting_turns_});
}

http_response router::refuse(const verdict& judged, const api_error& cause) {
  refusals_.record(cause, judged.sender.tenant, judged.route);
  return error_response(cause);
}

const router::route* router::find_route(std::string_view method, std::string_view path) const {
  const auto found = std::find_if(routes_.begin(), routes_.end(), [&](const route& each) {
    return std::count(each.methods.begin(), each.methods.end(), method) > 0 &&
           std::any_of(each.paths.begin(), each.paths.end(),
                       [&](std::string_view pattern) { return matches(pattern, path); });
  });
  return found != routes_.end() ? &*found : nullptr;
}

api_error router::describe_missing_route(const request_head& head) const {
  if (head.websocket) {
    return {404, fmt::format("the only WebSocket route is {}", responses_path)};
  }
  for (const auto* method : {"POST", "GET"}) {
    if (find_route(method, head.path) != nullptr) {
      return {405, fmt::format("{} takes {}", json::excerpt(head.path), method)};
    }
  }
  return {404, fmt::format("there is no route {}", json::excerpt(head.path))};
}

template <class Parsed, class Then>
void router::parse(request& asked, Parsed (*parser)(std::string_view, const parse_context&),
                   Then then) {
  const bool heavy = asked.body.size() > light_body_bytes;
  compute(
      loop_, asked.sender.tenant, heavy,
      [parser, body = std::move(asked.body), context = parse_context{options_, model_}] {
        return parser(body, context);
      },
      or_refuse<Parsed>(asked.client, [client = asked.client, then](Parsed parsed) {
        if (client->is_open()) {
          then(std::move(parsed), client);
        }
      }));
}

template <class Item, class Result>
void router::convert(one_or_many<Item> asked,
                     void (engine_client::*ask)(Item, reply_handler<Result>),
                     std::string (*write)(const one_or_many<Result>&, const model_info&),
                     const std::shared_ptr<exchange>& client, one_or_many<Result> results) {
  if (const auto next = results.items.size(); next < asked.items.size()) {
    auto item = std::move(asked.items[next]);
    item.tenant = name_of(client->memory()->tenant());
    const auto rest = std::make_shared<std::pair<one_or_many<Item>, one_or_many<Result>>>(
        std::move(asked), std::move(results));
    (engine_.*ask)(std::move(item), or_refuse<Result>(client, [=, this](Result result) {
                     auto& memory = *client->memory();
                     if (!memory.resize(memory.size() + bytes_in(result))) {
                       client->refuse(buffers_are_full());
                     } else if (client->is_open()) {
                       rest->second.items.push_back(std::move(result));
                       convert(std::move(rest->first), ask, write, client, std::move(rest->second));
                     }
                   }));
    return;
  }
  results.is_list = asked.is_list;
  std::int64_t entries = 0;
  for (const auto& result : results.items) {
    entries += entries_in(result);
  }
  compute(
      loop_, client->memory()->tenant(), entries > light_reply_entries,
      [results = std::move(results), write, model = monitor_.model()] {
        return write(results, model);
      },
      or_refuse<std::string>(
          client, [client](std::string body) { client->respond(json_response(std::move(body))); }));
}

void router::add_generation_routes() {
  const auto generate_with = [this](auto parser) {
    return [this, parser](request& asked) {
      parse(asked, parser,
            [this, admitted = jobs_.admit()](generation_call call, const auto& client) {
              jobs_.start(admitted, std::move(call), http_channel(client), nullptr);
            });
    };
  };
  const auto user = clearance::user;
  routes_.push_back(
      {{"POST"}, {"/v1/chat/completions"}, user, generate_with(&parse_chat_completion)});
  routes_.push_back({{"POST"}, {"/v1/completions"}, user, generate_with(&parse_completion)});
  routes_.push_back({{"POST", "PUT"}, {"/generate"}, user, generate_with(&parse_generate)});

  const auto create = [this](request& asked) {
    parse(asked, &parse_response_request,
          [this, admitted = jobs_.admit()](response_request parsed, const auto& client) {
            responses_.start(admitted, std::move(parsed), 0, http_channel(client));
          });
  };
  const auto retrieve = [this](request& asked) {
    responses_.retrieve(last_segment(asked.head.path), asked.sender.tenant, *asked.client);
  };
  const auto remove = [this](request& asked) {
    responses_.remove(last_segment(asked.head.path), asked.sender.tenant, *asked.client);
  };
  routes_.push_back({{"POST"}, {responses_path}, user, create});
  routes_.push_back({{"GET"}, {"/v1/responses/*"}, user, retrieve});
  routes_.push_back({{"DELETE"}, {"/v1/responses/*"}, user, remove});
}

void router::add_control_routes() {
  const auto tokenize = [this](request& asked) {
    parse(asked, &parse_tokenize, [this](auto parsed, const auto& client) {
      this->convert(std::move(parsed), &engine_client::tokenize, &tokenize_reply, client);
    });
  };
  const auto detokenize = [this](request& asked) {
    parse(asked, &parse_detokenize, [this](auto parsed, const auto& client) {
      this->convert(std::move(parsed), &engine_client::detokenize, &detokenize_reply, client);
    });
  };
  const auto abort = [this](request& asked) { serve_abort(asked); };
  // With one key nothing tells its clients apart, so an admin key guards every abort.
  const auto may_abort = options_.has_several_keys() ? clearance::user_or_admin : clearance::admin;
  const auto flush = [this](request& asked) { serve_flush(asked); };
  routes_.push_back({{"POST"}, {"/tokenize", "/v1/tokenize"}, clearance::user, tokenize});
  routes_.push_back({{"POST"}, {"/detokenize", "/v1/detokenize"}, clearance::user, detokenize});
  routes_.push_back({{"POST"}, {"/abort_request"}, may_abort, abort});
  routes_.push_back(
      {{"GET", "POST"}, {"/flush_cache", "/reset_prefix_cache"}, clearance::admin, flush});
}

void router::add_report_routes() {
  const auto add = [this](std::vector<std::string_view> paths, std::function<void(request&)> serve,
                          clearance needed = clearance::user) {
    routes_.push_back({{"GET"}, std::move(paths), needed, std::move(serve)});
  };
  const auto of_model = [this](auto report) {
    return [this, report](request& asked) {
      asked.client->respond(json_response(report(options_, monitor_.model())));
    };
  };
  const auto of_load = [this](auto report) {
    return [this, report](request& asked) { serve_load(asked.sender, asked.client, report); };
  };
  // With several keys, the admin key is the one that sees every figure.
  const auto observer = options_.has_several_keys() ? clearance::user_or_admin : clearance::user;
  add({"/v1/models"}, of_model(&model_list_report));
  add({"/v1/models/*"}, of_model(&model_report));
  add({"/model_info", "/get_model_info"}, of_model(&model_info_report));
  add({"/tokenizer_info"}, [this](request& asked) { serve_tokenizer_info(asked); });
  add({"/server_info", "/get_server_info"},
      of_load([this](const auto& load) { return server_report(options_, monitor_.model(), load); }),
      observer);
  add({"/v1/loads"}, of_load([this](const auto& load) { return loads_report(options_, load); }),
      observer);
  add({"/get_load"}, of_load(&brief_load_report), observer);
  add(
      {"/metrics"}, [this](request& asked) { serve_metrics(asked); }, clearance::anyone);
}

void router::add_health_routes() {
  const auto page = [this](request& asked) { asked.client->respond(page_response(site_.page)); };
  const auto live = [](request& asked) { asked.client->respond({}); };
  const auto health = [this](request& asked) { serve_health(asked); };
  routes_.push_back({{"GET"}, {"/"}, clearance::anyone, page, false});
  routes_.push_back({{"GET"}, {"/live"}, clearance::anyone, live, false, true});
  routes_.push_back(
      {{"GET"}, {"/health", "/ready", "/health_generate"}, clearance::anyone, health, false, true});
}

void router::serve_load(caller sender, const std::shared_ptr<exchange>& client,
                        std::function<std::string(const engine_load&)> report,
                        const char* content_type) {
  const bool conceals = options_.has_several_keys() && !sender.is_admin;
  monitor_.load(or_refuse<engine_load>(client, [=, report = std::move(report)](engine_load load) {
    if (conceals) {
      load.conceal();
    }
    client->respond({.content_type = content_type, .body = report(load)});
  }));
}

void router::serve_metrics(request& asked) {
  engine_.health(or_refuse<engine_health>(
      asked.client, [this, sender = asked.sender, client = asked.client](engine_health state) {
        const auto report = [this, restarts = state.restarts](const engine_load& load) {
          return prometheus_text(metrics_, refusals_.totals(), restarts, load,
                                 options_.served_model_name);
        };
        serve_load(sender, client, report, "text/plain; version=0.0.4; charset=utf-8");
      }));
}

void router::serve_health(request& asked) {
  if (!open_ || jobs_.is_draining()) {
    asked.client->respond(error_response(open_ ? shutting_down() : still_loading()));
    return;
  }
  const bool generates = asked.head.path == "/health_generate";
  engine_.health([this, generates, client = asked.client](const outcome<engine_health>& answer) {
    const auto* state = std::get_if<engine_health>(&answer);
    const bool serving = state != nullptr && state->serving;
    if (serving && generates) {
      monitor_.probe([client](bool healthy) { respond_with_health(*client, healthy); });
    } else {
      respond_with_health(*client, serving);
    }
  });
}

void router::serve_abort(request& asked) {
  const auto sender = asked.sender;
  parse(asked, &parse_abort, [this, sender](const abort_order& order, const auto& client) {
    if (!order.all) {
      jobs_.abort(order.id, sender.is_admin ? std::nullopt : std::optional(sender.tenant));
    } else if (const auto refusal = check_clearance(sender, clearance::admin, options_)) {
      client->refuse(*refusal);
      return;
    } else {
      jobs_.abort_all();
    }
    client->respond({});
  });
}

void router::serve_flush(request& asked) {
  const auto text = asked.head.query_parameter("timeout").value_or("0");
  double timeout = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), timeout).ptr !=
          text.data() + text.size() ||
      !(timeout >= 0)) {
    asked.client->refuse({400, "timeout must be a number of seconds", "timeout"});
    return;
  }
  const auto wait = std::clamp(seconds(timeout), jobs_.is_idle() ? flush_settling_time : seconds(0),
                               longest_flush_wait);
  flush_until(loop_.now() + std::chrono::duration_cast<clock::duration>(wait), asked.client);
}

void router::flush_until(clock::time_point deadline, const std::shared_ptr<exchange>& client) {
  if (!client->is_open()) {
    return;
  }
  engine_.flush([this, deadline, client](const outcome<cache_flushed>& answer) {
    const auto* refusal = std::get_if<error>(&answer);
    if (refusal == nullptr) {
      client->respond({.content_type = "text/plain; charset=utf-8", .body = "Cache flushed.\n"});
    } else if (refusal->code == errc::busy && loop_.now() < deadline) {
      loop_.after(flush_retry_interval,
                  [this, deadline, client] { flush_until(deadline, client); });
    } else {
      client->refuse(to_api_error(*refusal));
    }
  });
}

void router::serve_tokenizer_info(request& asked) {
  detokenize_request end_of_text{.tokens = {}, .skip_special_tokens = false};
  if (!model_.stop_tokens.empty()) {
    end_of_text.tokens = {model_.stop_tokens.front()};
  }
  engine_.detokenize(
      std::move(end_of_text),
      or_refuse<detokenized>(asked.client, [this, client = asked.client](const detokenized& eos) {
        client->respond(json_response(tokenizer_report(monitor_.model(), eos.text)));
      }));
}

}  // namespace troupe::server
