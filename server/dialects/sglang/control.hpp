// The requests that generate nothing: /tokenize, /detokenize and /abort_request.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

/// One item, or a list of them. The reply has the same shape.
template <class Item>
struct one_or_many {
  std::vector<Item> items;
  bool is_list = false;
};

one_or_many<tokenize_request> parse_tokenize(std::string_view body, const parse_context& context);
std::string tokenize_reply(const one_or_many<tokenized>& results, const model_info& model);

one_or_many<detokenize_request> parse_detokenize(std::string_view body,
                                                 const parse_context& context);
std::string detokenize_reply(const one_or_many<detokenized>& results, const model_info& model);

struct abort_order {
  std::string id;
  bool all = false;
};

abort_order parse_abort(std::string_view body, const parse_context& context);

}  // namespace troupe::server
