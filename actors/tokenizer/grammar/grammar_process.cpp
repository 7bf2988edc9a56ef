#include "troupe/actors/tokenizer/grammar/grammar_process.hpp"

#include <cerrno>
#include <csignal>
#include <fstream>
#include <map>
#include <optional>
#include <system_error>
#include <tuple>

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "troupe/actors/tokenizer/grammar/grammar_compiler.hpp"
#include "troupe/config/support/byte_size.hpp"
#include "troupe/protocol/wire.hpp"

namespace troupe::tokenizer {
namespace {

// A message travels as its length, and then its bytes.

template <class Message>
std::string frame(const Message& message) {
  const auto bytes = wire::encode(message);
  const std::uint64_t length = bytes.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + bytes;
}

bool send_all(const local_socket& link, std::string_view bytes) {
  while (!bytes.empty()) {
    const auto sent =
        TEMP_FAILURE_RETRY(send(link.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (sent < 0) {
      return false;
    }
    bytes.remove_prefix(sent);
  }
  return true;
}

bool receive_all(const local_socket& link, char* bytes, std::size_t count) {
  for (std::size_t done = 0; done < count;) {
    const auto got =
        TEMP_FAILURE_RETRY(recv(link.descriptor(), bytes + done, count - done, MSG_WAITALL));
    if (got <= 0) {
      return false;
    }
    done += got;
  }
  return true;
}

template <class Message>
bool receive(const local_socket& link, Message& message) {
  std::uint64_t length = 0;
  if (!receive_all(link, reinterpret_cast<char*>(&length), sizeof length)) {
    return false;
  }
  std::string bytes(length, '\0');
  return receive_all(link, bytes.data(), length) && wire::decode(bytes, message);
}

grammar_result too_costly(std::string_view cost) {
  return {.error = error{errc::invalid_request,
                         fmt::format("the grammar is too costly: it takes more than {}", cost)}};
}

/// While it exists, it counts this process's processor time. The longer the work takes, the more it
/// gives way to other processes. At the limit it sends `last_words` and ends the process.
class time_guard {
public:
  time_guard(const local_socket& link, std::string_view last_words,
             std::chrono::milliseconds limit) {
    watched_ = {&link, last_words, limit / tick};
    std::signal(SIGPROF, on_tick);
    set_interval(tick);
  }
  time_guard(const time_guard&) = delete;
  ~time_guard() { set_interval({}); }

private:
  static constexpr std::chrono::microseconds tick{250'000};

  struct watch {
    const local_socket* link;
    std::string_view last_words;
    std::int64_t ticks_left;
  };

  static void set_interval(std::chrono::microseconds interval) {
    const itimerval timer{{0, interval.count()}, {0, interval.count()}};
    setitimer(ITIMER_PROF, &timer, nullptr);
  }

  static void on_tick(int /*signal*/) {
    if (--watched_.ticks_left <= 0 || watched_.link->is_hung_up()) {
      send_all(*watched_.link, watched_.last_words);
      _exit(0);
    }
    std::ignore = nice(2);
  }

  static inline watch watched_;
};

void limit_memory(std::int64_t more_bytes) {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const auto bytes = static_cast<rlim_t>(pages * getpagesize() + more_bytes);
  const rlimit address_space{bytes, bytes};
  setrlimit(RLIMIT_AS, &address_space);
  const rlimit no_core{};  // It would hold a copy of the server's keys.
  setrlimit(RLIMIT_CORE, &no_core);
  std::ofstream("/proc/self/oom_score_adj") << 1000;  // If the host runs out, this goes first.
}

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

void run_grammar(const local_socket& link, grammar_compiler& compiler, grammar_limits limits) {
  limit_memory(limits.memory_bytes);
  const auto shared_bytes = resident_bytes();
  const auto out_of_time = frame(too_costly(fmt::format("{} ms", limits.time.count())));
  std::unique_ptr<grammar_guide> guide;
  send_all(link, frame(grammar_result{}));  // It says that the process exists.
  for (grammar_work work; receive(link, work);) {
    grammar_result result;
    try {
      const time_guard guard(link, out_of_time, limits.time);
      if (work.compile) {
        guide = compiler.compile(*work.compile);
      }
      result.masks = guide->advance(work);
    } catch (const std::bad_alloc&) {
      guide.reset();
      result = too_costly(format_byte_size(limits.memory_bytes));
    } catch (const std::exception& thrown) {
      result.error = to_error(thrown);
    }
    if (work.compile || !work.ended.empty()) {
      result.memory_bytes = resident_bytes() - shared_bytes;
    }
    if (!send_all(link, frame(result)) || result.error) {
      return;
    }
  }
}

}  // namespace

std::shared_ptr<fork_server> make_grammar_server(std::shared_ptr<const model_tokenizer> model,
                                                 grammar_limits limits) {
  auto compilers = std::make_shared<std::map<marker_view, grammar_compiler>>();
  return std::make_shared<fork_server>("troupe-grammar", [model = std::move(model), compilers,
                                                          limits](char kind) {
    const auto view = static_cast<marker_view>(kind);
    auto& compiler = compilers->try_emplace(view, *model, view).first->second;
    return [&compiler, limits](const local_socket& link) { run_grammar(link, compiler, limits); };
  });
}

grammar_process::grammar_process(std::shared_ptr<fork_server> server) : server_(std::move(server)) {
  try {
    std::tie(link_, far_end_) = local_socket::make_pair(SOCK_STREAM);
  } catch (const std::system_error& thrown) {
    fault_ = {errc::overloaded, thrown.what()};
  }
}

grammar_result grammar_process::run(const grammar_work& work) {
  if (work.compile && !fault_) {
    field_ = field_of(*work.compile);
    try {
      server_->start(static_cast<char>(view_for(*work.compile)), std::move(far_end_));
      if (grammar_result greeting; !receive(link_, greeting)) {
        fault_ = {errc::overloaded, "the system has no process left for another grammar"};
      }
    } catch (const std::system_error& thrown) {
      fault_ = {errc::overloaded, thrown.what()};
    }
  }
  grammar_result result{.error = fault_};
  if (!fault_ && !(send_all(link_, frame(work)) && receive(link_, result))) {
    result.error = {work.compile ? errc::invalid_request : errc::internal,
                    "the process that ran the grammar has crashed, or was killed"};
  }
  if (result.error && result.error->field.empty()) {
    result.error->field = field_;
  }
  return result;
}

void grammar_process::stop() {
  shutdown(link_.descriptor(), SHUT_RDWR);
}

}  // namespace troupe::tokenizer
