// The routes at which the server tells of its model, its load and its health, in the shapes that
// SGLang's clients and router read.

#include <fmt/chrono.h>

#include "troupe/server/options/flags.hpp"
#include "troupe/server/service/routes.hpp"

namespace troupe::server {
namespace {

const std::string& tokenizer_path(const engine_options& options) {
  return options.tokenizer_path.empty() ? options.model_path : options.tokenizer_path;
}

void write_hardware(json::writer& out, const model_info& model) {
  out.field("device_name", model.device_name).field("pool_bytes", model.pool_bytes);
  out.key("geometry").begin_object().field("token_bytes", model.geometry.token_bytes);
  out.field("page_bytes", model.geometry.page_bytes());
  out.field("state_bytes", model.geometry.state_bytes).end_object();
  out.key("step_cost").begin_object().field("weight_bytes", model.cost.weight_bytes);
  out.field("expert_bytes", model.cost.expert_bytes).field("token_flops", model.cost.token_flops);
  out.field("pair_flops", model.cost.pair_flops);
  out.field("unwritten_bytes", model.cost.unwritten_bytes).end_object();
}

void write_tier(json::writer& out, const tier_stats& tier) {
  out.begin_object();
  out.field("capacity_bytes", tier.capacity_bytes);
  out.field("used_bytes", tier.used_bytes);
  out.field("transfers", tier.transfers);
  out.field("hit_tokens", tier.hit_tokens);
  out.field("written_bytes", tier.written_bytes);
  out.field("read_bytes", tier.read_bytes);
  out.field("failures", tier.failures);
  out.end_object();
}

void write_cache(json::writer& out, const cache_stats& cache) {
  out.begin_object();
  out.field("pool_bytes", cache.pool_bytes);
  out.field("free_bytes", cache.free_bytes);
  out.field("cached_bytes", cache.cached_bytes);
  out.field("active_bytes", cache.active_bytes);
  out.field("kv_bytes", cache.kv_bytes);
  out.field("checkpoint_bytes", cache.checkpoint_bytes);
  out.field("live_state_bytes", cache.live_state_bytes);
  out.field("checkpoints", cache.checkpoints);
  out.field("lookups", cache.lookups);
  out.field("hits", cache.hits);
  out.field("lookup_tokens", cache.lookup_tokens);
  out.field("hit_tokens", cache.hit_tokens);
  out.field("tokens_without_checkpoint", cache.tokens_without_checkpoint);
  out.field("checkpoints_taken", cache.checkpoints_taken);
  out.field("evicted_pages", cache.evicted_pages);
  out.field("evicted_checkpoints", cache.evicted_checkpoints);
  out.field("moved_pages", cache.moved_pages);
  out.field("moved_states", cache.moved_states);
  write_tier(out.key("host"), cache.host);
  write_tier(out.key("disk"), cache.disk);
  out.end_object();
}

void write_state(json::writer& out, const engine_load& load) {
  const auto& stats = load.stats;
  out.begin_object();
  out.field("running", stats.running);
  out.field("queued", stats.queued);
  out.field("steps", stats.steps);
  out.field("generated_tokens", stats.generated_tokens);
  out.field("preemptions", stats.preemptions);
  if (!load.is_concealed) {
    out.field("prefill_tokens", stats.prefill_tokens);
    out.field("device_busy_us", stats.device_busy_us);
    out.field("experts_per_layer", stats.experts_per_layer);
    write_cache(out.key("cache"), stats.cache);
    out.field("draft_chains", stats.speculation.chains);
    out.field("drafted_tokens", stats.speculation.drafted_tokens);
    out.field("accepted_draft_tokens", stats.speculation.accepted_tokens);
    out.field("avg_spec_accept_length", stats.speculation.accept_length());
  }
  out.field("last_gen_throughput", load.throughput);
  out.key("memory_usage").begin_object().field("token_capacity", load.total_tokens);
  out.field("kvcache", static_cast<double>(stats.cache.pool_bytes) / (1U << 30U)).end_object();
  out.end_object();
}

std::string model_report(const server_options& options, const model_info& model) {
  json::writer out;
  out.begin_object().field("id", options.served_model_name).field("object", "model");
  out.field("created", unix_time()).field("owned_by", "troupe");
  out.field("root", options.engine.model_path).key("parent").null();
  return out.field("max_model_len", model.context_length).end_object().take();
}

std::string model_list_report(const server_options& options, const model_info& model) {
  return R"({"object":"list","data":[)" + model_report(options, model) + "]}";
}

std::string model_info_report(const server_options& options, const model_info& model) {
  json::writer out;
  out.begin_object().field("model_path", options.engine.model_path);
  out.field("tokenizer_path", tokenizer_path(options.engine));
  out.field("served_model_name", options.served_model_name).field("is_generation", true);
  out.key("preferred_sampling_params").null().field("weight_version", "default");
  out.field("has_image_understanding", false).field("has_audio_understanding", false);
  out.field("model_type", model.model_type).field("architectures", model.architectures);
  out.field("vocab_size", model.vocab_size).field("context_length", model.context_length);
  out.field("has_tokenizer", model.has_tokenizer).field("device", model.device);
  write_hardware(out, model);
  return out.end_object().take();
}

std::string tokenizer_report(const model_info& model, std::string_view eos_token) {
  json::writer out;
  out.begin_object().key("eos_token").string_or_null(eos_token);
  out.field("vocab_size", model.vocab_size).field("model_max_length", model.context_length);
  return out.end_object().take();
}

std::string server_report(const server_options& options, const model_info& model,
                          const engine_load& load) {
  auto in_effect = options;
  in_effect.engine.tokenizer_path = tokenizer_path(options.engine);
  in_effect.engine.device = model.device == "cpu" ? device_kind::cpu : device_kind::cuda;
  in_effect.engine.context_length = model.context_length;
  in_effect.engine.chunked_prefill_size = model.chunked_prefill_size;
  in_effect.engine.cache_memory = model.pool_bytes;
  in_effect.engine.host_cache_memory = model.host_cache_bytes;

  json::writer out;
  write_public_options(out.begin_object(), in_effect);
  out.field("status", "ready").field("version", TROUPE_VERSION).field("is_generation", true);
  out.field("dp_size", 1).field("disaggregation_mode", "null").field("page_size", page_tokens);
  out.field("max_total_num_tokens", load.total_tokens);
  out.field("max_req_input_len", model.context_length - 1);
  write_hardware(out, model);
  write_state(out.key("internal_states").begin_array(), load);
  return out.end_array().end_object().take();
}

std::string loads_report(const server_options& options, const model_info& /*model*/,
                         const engine_load& load) {
  json::writer out;
  out.begin_object().field("timestamp", fmt::format("{:%FT%TZ}", fmt::gmtime(unix_time())));
  out.field("dp_rank_count", 1);
  out.key("loads").begin_array().begin_object().field("dp_rank", 0);
  out.field("num_running_reqs", load.stats.running).field("num_waiting_reqs", load.stats.queued);
  out.field("num_used_tokens", load.used_tokens).field("max_total_num_tokens", load.total_tokens);
  out.field("token_usage", load.usage).field("gen_throughput", load.throughput);
  if (!load.is_concealed) {
    out.field("cache_hit_rate", load.hit_rate);
  }
  out.field("max_running_requests", options.engine.max_running_requests);
  return out.end_object().end_array().end_object().take();
}

/// For the older /get_load.
std::string brief_load_report(const server_options& /*options*/, const model_info& /*model*/,
                              const engine_load& load) {
  json::writer out;
  out.begin_array().begin_object().field("dp_rank", 0);
  out.field("num_reqs", load.stats.running + load.stats.queued);
  out.field("num_waiting_reqs", load.stats.queued).field("num_tokens", load.used_tokens);
  return out.end_object().end_array().take();
}

/// The page, under a policy that runs its own inline script and style, and loads nothing else.
http_response page_response(std::string_view page) {
  const auto nonce = random_id("");
  std::string body(page);
  for (const std::string_view tag : {"<script", "<style"}) {
    for (auto at = body.find(tag); at != std::string::npos; at = body.find(tag, at + 1)) {
      body.insert(at + tag.size(), fmt::format(R"( nonce="{}")", nonce));
    }
  }
  auto policy = fmt::format(
      "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; "
      "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
      nonce);
  return {.content_type = "text/html; charset=utf-8",
          .body = std::move(body),
          .headers = {{"Content-Security-Policy", std::move(policy)},
                      {"Cache-Control", "no-store"},
                      {"Referrer-Policy", "no-referrer"}}};
}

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
