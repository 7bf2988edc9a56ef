// Makes valid UTF-8 of arbitrary bytes, and reads and writes its characters.
#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// Assembles characters from bytes that arrive in any split. Each longest run that starts a
/// character but does not finish it becomes one U+FFFD, as in browsers and in Python.
class utf8_assembler {
public:
  /// Returns the text that `bytes` complete.
  std::string push(std::string_view bytes);

  /// Gives up on an unfinished character: returns U+FFFD if there is one.
  std::string flush();

private:
  std::string unfinished_;
};

bool is_valid_utf8(std::string_view bytes);

std::string to_valid_utf8(std::string_view bytes);

/// Removes the first character of a text that is not empty. A byte that starts none reads as
/// U+FFFD.
char32_t take_character(std::string_view& text);

/// The bytes in the last character of a text; 0 if it is empty.
std::size_t last_character_size(std::string_view text);

void append_character(char32_t character, std::string& text);

}  // namespace troupe
