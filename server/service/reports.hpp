// What the server says about itself, in the shapes that SGLang's clients and router read.
#pragma once

#include <string>
#include <string_view>

#include "troupe/server/options/server_options.hpp"
#include "troupe/server/service/http.hpp"
#include "troupe/server/service/metrics.hpp"

namespace troupe::server {

std::string model_report(const server_options& options, const model_info& model);
std::string model_list_report(const server_options& options, const model_info& model);
std::string model_info_report(const server_options& options, const model_info& model);
std::string tokenizer_report(const model_info& model, std::string_view eos_token);

std::string server_report(const server_options& options, const model_info& model,
                          const engine_load& load);
std::string loads_report(const server_options& options, const model_info& model,
                         const engine_load& load);
/// For the older /get_load.
std::string brief_load_report(const server_options& options, const model_info& model,
                              const engine_load& load);

/// The page, under a policy that runs its own inline script and style, and loads nothing else.
http_response page_response(std::string_view page);

}  // namespace troupe::server
