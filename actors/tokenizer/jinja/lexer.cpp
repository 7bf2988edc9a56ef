#include "troupe/actors/tokenizer/jinja/lexer.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/jinja/strings.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::jinja {
namespace {

constexpr auto npos = std::string_view::npos;

/// Jinja reads every kind of line end as "\n", and drops the last.
std::string normalize_line_ends(std::string_view source) {
  std::string text;
  for (std::size_t index = 0; index < source.size(); ++index) {
    if (source.substr(index, 2) != "\r\n") {
      text += source[index] == '\r' ? '\n' : source[index];
    }
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

bool is_digit(char byte) {
  return byte >= '0' && byte <= '9';
}

bool is_word_byte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '_';
}

class lexer {
public:
  explicit lexer(std::string_view source) : source_(normalize_line_ends(source)), rest_(source_) {}

  std::vector<token> run() && {
    while (!rest_.empty()) {
      auto start = rest_.find('{');
      while (start != npos && rest_.substr(start + 1, 1).find_first_of("{%#") == npos) {
        start = rest_.find('{', start + 1);
      }
      read_data(std::min(start, rest_.size()));
      if (!rest_.empty()) {
        read_tag();
      }
    }
    emit(token_type::end, "");
    return std::move(tokens_);
  }

private:
  std::string_view take(std::size_t size) {
    const auto taken = rest_.substr(0, size);
    line_ += static_cast<std::int32_t>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(std::string_view text) {
    return rest_.starts_with(text) && !take(text.size()).empty();
  }
  void skip_spaces() { take(rest_.size() - strip(rest_, sides::left).size()); }
  void emit(token_type type, std::string_view text) {
    tokens_.push_back({type, std::string(text), line_});
  }
  [[noreturn]] void refuse(const std::string& problem) const { throw fault(problem, line_); }

  /// Reads up to a tag, which decides what becomes of the white space before it.
  void read_data(std::size_t size) {
    const bool at_line_start = rest_.size() == source_.size() || rest_.data()[-1] == '\n';
    auto data = take(size);
    const auto sign = rest_.size() > 2 ? rest_[2] : '\0';
    if (sign == '-') {
      data = strip(data, sides::right);
    } else if (sign != '+' && !rest_.empty() && !rest_.starts_with("{{")) {
      const auto line_start = data.rfind('\n') + 1;
      if ((line_start > 0 || at_line_start) && strip(data.substr(line_start)).empty()) {
        data = data.substr(0, line_start);
      }
    }
    if (!data.empty()) {
      emit(token_type::data, data);
    }
  }

  void read_tag() {
    const auto line = line_;
    const auto opener = take(2);
    take(rest_.starts_with('-') || rest_.starts_with('+') ? 1 : 0);
    if (opener == "{#") {
      const auto end = std::min(rest_.find("#}"), rest_.size());
      take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      if (!accept_closer("#}")) {
        throw fault("a comment is not closed", line);
      }
      return;
    }
    emit(opener == "{{" ? token_type::output_begin : token_type::block_begin, opener);
    const std::string_view closer = opener == "{{" ? "}}" : "%}";
    int open_braces = 0;
    for (skip_spaces(); open_braces > 0 || !accept_closer(closer); skip_spaces()) {
      if (rest_.empty()) {
        throw fault(fmt::format("{} is not closed", opener), line);
      }
      open_braces += rest_.starts_with('{') ? 1 : rest_.starts_with('}') ? -1 : 0;
      read_token();
    }
    tokens_.push_back({token_type::tag_end, std::string(closer), tokens_.back().line});
  }

  /// Also takes the white space that goes with it.
  bool accept_closer(std::string_view closer) {
    const bool trims_line_end = closer != "}}";
    if (accept(fmt::format("-{}", closer))) {
      skip_spaces();
    } else if (accept(closer)) {
      take(trims_line_end && rest_.starts_with('\n') ? 1 : 0);
    } else {
      return trims_line_end && accept(fmt::format("+{}", closer));
    }
    return true;
  }

  /// The offset of the first byte from `start` on that fails `test`.
  std::size_t end_of_run(std::size_t start, bool (*test)(char)) const {
    return std::find_if_not(rest_.begin() + start, rest_.end(), test) - rest_.begin();
  }

  void read_token() {
    if (is_digit(rest_.front())) {
      read_number();
    } else if (is_word_byte(rest_.front())) {
      emit(token_type::name, take(end_of_run(0, is_word_byte)));
    } else if (rest_.starts_with('"') || rest_.starts_with('\'')) {
      read_string();
    } else if (const auto pair = rest_.substr(0, 2); pair == "==" || pair == "!=" || pair == "<=" ||
                                                     pair == ">=" || pair == "//" || pair == "**") {
      emit(token_type::symbol, take(2));
    } else {
      auto after = rest_;
      take_character(after);
      emit(token_type::symbol, take(rest_.size() - after.size()));
    }
  }

  void read_number() {
    auto end = end_of_run(0, is_digit);
    const auto extend_by = [&](std::string_view lead) {
      if (const auto digits = end + lead.size();
          rest_.substr(end).starts_with(lead) && digits < rest_.size() && is_digit(rest_[digits])) {
        end = end_of_run(digits, is_digit);
      }
    };
    // In `rows.0.1` the digits are subscripts.
    if (tokens_.back().type != token_type::symbol || tokens_.back().text != ".") {
      for (const auto* lead : {".", "e", "e-", "e+", "E", "E-", "E+"}) {
        extend_by(lead);
      }
    }
    emit(token_type::number, take(end));
  }

  void read_string() {
    const auto line = line_;
    const auto quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) {
        throw fault("a string is not closed", line);
      }
      if (accept("\\") && !rest_.empty()) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    tokens_.push_back({token_type::string, std::move(text), line});
  }

  void read_escape(std::string& text) {
    constexpr std::string_view letters = "\\'\"abfnrtv";
    constexpr std::string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = take(1).front();
    if (const auto index = letters.find(letter); index != npos) {
      text += meanings[index];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      const std::size_t size = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      const auto digits = take(size);
      std::uint32_t character = 0;
      const auto* end = std::from_chars(digits.begin(), digits.end(), character, 16).ptr;
      if (static_cast<std::size_t>(end - digits.begin()) != size || character > 0x10FFFF ||
          (character >= 0xD800 && character <= 0xDFFF)) {
        refuse(fmt::format("\\{}{} is no character", letter, digits));
      }
      append_character(character, text);
    } else if (letter == 'N' || (letter >= '0' && letter <= '7')) {
      refuse(fmt::format("the escape \\{} is not supported", letter));
    } else if (letter != '\n') {
      text += {'\\', letter};
    }
  }

  std::string source_;
  std::string_view rest_;
  std::int32_t line_ = 1;
  std::vector<token> tokens_;
};

}  // namespace

std::vector<token> read_tokens(std::string_view source) {
  return lexer(source).run();
}

const token& token_stream::peek(std::size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const token& token_stream::take() {
  const auto& taken = peek();
  ++next_;
  return taken;
}

bool token_stream::is_at(std::string_view word, std::size_t ahead) const {
  const auto& next = peek(ahead);
  return (next.type == token_type::name || next.type == token_type::symbol) && next.text == word;
}

bool token_stream::accept(std::string_view word) {
  const bool found = is_at(word);
  next_ += found ? 1 : 0;
  return found;
}

void token_stream::expect(std::string_view word) {
  if (!accept(word)) {
    refuse_next(fmt::format("'{}'", word));
  }
}

const token& token_stream::expect(token_type type, std::string_view wanted) {
  if (peek().type != type) {
    refuse_next(wanted);
  }
  return take();
}

void token_stream::refuse(const std::string& problem) const {
  throw fault(problem, peek().line);
}

void token_stream::refuse_next(std::string_view wanted) const {
  refuse(peek().type == token_type::end
             ? fmt::format("the template ends where {} is needed", wanted)
             : fmt::format("{} is needed, not '{:.40}'", wanted, peek().text));
}

}  // namespace troupe::jinja
