// The flags of speculation, which are SGLang's and vLLM's.
#include "troupe/config/support/json.hpp"
#include "troupe/config/support/json_syntax.hpp"
#include "troupe/server/options/flag_kinds.hpp"

namespace troupe::server {
namespace {

using namespace flag_kinds;

/// The peers take longer chains than Troupe's, which are cut to fit.
std::int32_t parse_drafts(std::string_view given, std::int32_t beside_drafts = 0) {
  return std::min(parse_count(given, {.least = 1 + beside_drafts}) - beside_drafts, max_drafts);
}

void apply_config(std::string_view given, engine_options& engine) {
  if (!json::is_object(given)) {
    refuse("a JSON object", given);
  }
  const json::document document(given, json::usual_max_depth);
  const auto& config = document.root();
  const auto method = config["method"].string_or(config["model"].string_or(""));
  const bool is_head = method == "mtp" || method.ends_with("_mtp");
  if (!is_head && method != "suffix" && !method.starts_with("ngram")) {
    refuse(R"(an object whose "method" is "mtp", "ngram" or "suffix": Troupe runs no second model)",
           given);
  }
  engine.speculative_algorithm = is_head ? draft_source::head : draft_source::suffix;
  // For vLLM's suffix decoding the number is only a limit.
  if (const auto count = config["num_speculative_tokens"]; count && method != "suffix") {
    engine.speculative_num_steps = parse_drafts(count.dump());
  }
}

}  // namespace

std::vector<flag> speculation_flags(engine_options& engine) {
  return {
      toggle({"disable-speculation"}, engine.disable_speculation,
             "Decode one token a step, and load no MTP head"),
      choice<draft_source>({"speculative-algorithm"}, engine.speculative_algorithm,
                           {{"auto", draft_source::automatic},
                            {"mtp", draft_source::head},
                            {"nextn", draft_source::head},
                            {"eagle", draft_source::head},
                            {"suffix", draft_source::suffix},
                            {"ngram", draft_source::suffix}},
                           "Draft with the model's MTP head alone, or without it"),
      value_flag({"speculative-num-steps"}, "N", engine.speculative_num_steps,
                 "Always verify this many drafts, up to 7; by default those that pay",
                 [](std::string_view given) { return parse_drafts(given); }),
      {{"speculative-num-draft-tokens"},
       "N",
       "The same plus one; --speculative-num-steps overrides it",
       [&engine](std::string_view given) {
         engine.speculative_num_steps =
             engine.speculative_num_steps.value_or(parse_drafts(given, 1));
       }},
      {{"speculative-config"},
       "JSON",
       "The source and the number of drafts, as vLLM gives them",
       [&engine](std::string_view given) { apply_config(given, engine); }},
  };
}

}  // namespace troupe::server
