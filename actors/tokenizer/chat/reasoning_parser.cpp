#include "troupe/actors/tokenizer/chat/reasoning_parser.hpp"

namespace troupe::tokenizer {

reasoning_parser::reasoning_parser(marker_pair think, bool is_open,
                                   std::unique_ptr<reply_parser> answer)
    : think_(think), place_(is_open ? place::reasoning : place::start), answer_(std::move(answer)) {
  reasoning_.trim_here();
}

bool reasoning_parser::is_marker(token_id token) const {
  if (place_ == place::reasoning) {
    return token == think_.end || (answer_ && answer_->opening_of(token));
  }
  return (place_ == place::start && token == think_.begin) ||
         (answer_ && answer_->is_marker(token));
}

void reasoning_parser::read_marker(token_id token, generation_delta& parts) {
  settle_call(true, parts);
  if (token == think_.begin) {
    place_ = place::reasoning;
  } else if (token == think_.end) {
    place_ = place::before_answer;
  } else if (const auto opening = answer_->opening_of(token); opening && is_reasoning()) {
    call_ = possible_call{token, *opening, {}};
    settle_call(false, parts);
  } else {
    place_ = place::answer;
    answer_->read_marker(token, parts);
  }
}

void reasoning_parser::read_text(std::string_view text, generation_delta& parts) {
  if (call_) {
    call_->text += text;
    settle_call(false, parts);
    return;
  }
  if (place_ == place::reasoning) {
    add_reasoning(parts, reasoning_.push(text));
    return;
  }
  text = place_ == place::before_answer ? trim_start(text) : text;
  if (text.empty()) {
    return;
  }
  place_ = place::answer;
  if (answer_) {
    answer_->read_text(text, parts);
  } else {
    add_text(parts, text);
  }
}

void reasoning_parser::read_end(generation_delta& parts) {
  settle_call(true, parts);
  if (answer_) {
    answer_->read_end(parts);
  }
}

void reasoning_parser::read_cut(generation_delta& parts) {
  settle_call(true, parts);
  if (answer_) {
    answer_->read_cut(parts);
  }
}

void reasoning_parser::settle_call(bool is_final, generation_delta& parts) {
  if (!call_) {
    return;
  }
  const auto& [marker, opening, text] = *call_;
  if (skip_layout(text).starts_with(opening.sequel)) {
    place_ = place::answer;
    answer_->read_marker(marker, parts);
    answer_->read_text(text, parts);
    call_.reset();
  } else if (is_final || !opening.sequel.starts_with(skip_layout(text))) {
    add_reasoning(parts, reasoning_.push(opening.marker));
    add_reasoning(parts, reasoning_.push(text));
    call_.reset();
  }
}

}  // namespace troupe::tokenizer
