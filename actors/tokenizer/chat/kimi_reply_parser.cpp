#include "troupe/actors/tokenizer/chat/kimi_reply_parser.hpp"

#include <utility>

#include "troupe/actors/tokenizer/chat/call_ids.hpp"

namespace troupe::tokenizer {

bool kimi_reply_parser::is_marker(token_id token) const {
  return token == markers_.section_begin || token == markers_.call_begin ||
         token == markers_.arguments_begin || token == markers_.call_end ||
         token == markers_.section_end;
}

void kimi_reply_parser::read_marker(token_id token, generation_delta& parts) {
  if (token == markers_.arguments_begin) {
    if (place_ == place::call_id) {
      open_call(parts);
    }
    return;
  }
  read_end(parts);
  place_ = token == markers_.call_begin    ? place::call_id
           : token == markers_.section_end ? place::content
                                           : place::between_calls;
}

void kimi_reply_parser::read_text(std::string_view text, generation_delta& parts) {
  if (text.empty()) {
    return;
  }
  switch (place_) {
    case place::content:
      add_text(parts, text);
      break;
    case place::between_calls:
      if (const auto start = text.find_first_not_of(" \t\r\n"); start != std::string_view::npos) {
        add_text(parts, text.substr(start));
        place_ = place::content;
      }
      break;
    case place::call_id:
      call_id_ += text;
      break;
    case place::arguments:
      add_call(parts, {.index = calls_ - 1, .arguments = std::string(text)});
      break;
  }
}

void kimi_reply_parser::read_end(generation_delta& parts) {
  add_text(parts, std::exchange(call_id_, {}));
}

void kimi_reply_parser::open_call(generation_delta& parts) {
  const std::string name(parse_call_id(call_id_).name);
  if (name.empty()) {
    read_end(parts);
    place_ = place::content;
    return;
  }
  add_call(parts, {calls_, format_call_id(name, first_call_number_ + calls_), name});
  ++calls_;
  call_id_.clear();
  place_ = place::arguments;
}

}  // namespace troupe::tokenizer
