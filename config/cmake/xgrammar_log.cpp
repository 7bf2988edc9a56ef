// The functions by which xgrammar reports. Its own would put a time and a source path into errors,
// and write to standard error.
#include <stdexcept>
#include <string>
#include <string_view>

namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  constexpr std::string_view end_of_condition = " is false: ";
  const auto condition = message.find(end_of_condition);
  throw std::runtime_error(condition == std::string::npos
                               ? message
                               : message.substr(condition + end_of_condition.size()));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

}  // namespace xgrammar
