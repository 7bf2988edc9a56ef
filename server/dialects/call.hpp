// A request of any dialect, in the engine's terms, and the parsers that make one from a body.
// They need no socket and no actor, and refuse bad input with a `failure` that names the field.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/protocol/control.hpp"
#include "troupe/protocol/generation.hpp"
#include "troupe/server/dialects/reply.hpp"
#include "troupe/server/options/server_options.hpp"

namespace troupe::server {

struct parse_context {
  const server_options& options;
  const model_info& model;
};

/// One item, or a list of them. The reply has the same shape.
template <class Item>
struct one_or_many {
  std::vector<Item> items;
  bool is_list = false;
};

struct generation_call {
  std::vector<generate_request> prompts;  ///< At least one, all with as many samples.
  std::vector<std::string> ids;           ///< For each prompt, its name for `/abort_request`.
  bool stream = false;
  std::unique_ptr<server::reply> reply;
  /// What this request calls the fields that the engine's errors name, where that differs.
  std::map<std::string, std::string> field_names;
};

/// `/v1/chat/completions`
generation_call parse_chat_completion(std::string_view body, const parse_context& context);
/// `/v1/completions`
generation_call parse_completion(std::string_view body, const parse_context& context);
/// SGLang's `/generate`
generation_call parse_generate(std::string_view body, const parse_context& context);

}  // namespace troupe::server
