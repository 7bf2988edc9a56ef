#include "troupe/actors/tokenizer/grammar/fork_server.hpp"

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <system_error>

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

namespace troupe::tokenizer {
namespace {

[[noreturn]] void throw_errno() {
  throw std::system_error(errno, std::generic_category(), "cannot start a process for a grammar");
}

/// One byte, and with it one file descriptor.
struct descriptor_message {
  descriptor_message() = default;
  descriptor_message(const descriptor_message&) = delete;  // It points into itself.

  char kind = 0;
  iovec data{&kind, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

/// Gives up the files, signal handlers and terminal of the process that this one was copied from.
void become_independent(const local_socket& kept) {
  for (int other = 0; other < kept.descriptor(); ++other) {
    close(other);
  }
  closefrom(kept.descriptor() + 1);
  for (int number = 1; number < NSIG; ++number) {
    std::signal(number, number == SIGCHLD ? SIG_IGN : SIG_DFL);  // The kernel collects children.
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  setsid();
}

/// Returns in the server when its owner has gone, and in each new process when its task is done.
void serve(local_socket requests, const fork_server::preparation& prepare) {
  become_independent(requests);
  while (true) {
    descriptor_message request;
    if (TEMP_FAILURE_RETRY(recvmsg(requests.descriptor(), &request.header, 0)) <= 0) {
      return;
    }
    int descriptor = -1;
    if (const auto* rights = CMSG_FIRSTHDR(&request.header)) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    }
    const local_socket link(descriptor);
    const auto work = prepare(request.kind);
    if (fork() == 0) {
      requests = {};
      work(link);
      return;
    }
  }
}

}  // namespace

std::pair<local_socket, local_socket> local_socket::make_pair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno();
  }
  return {local_socket(ends[0]), local_socket(ends[1])};
}

local_socket::~local_socket() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

bool local_socket::is_hung_up() const {
  pollfd state{.fd = descriptor_, .events = POLLRDHUP};
  return poll(&state, 1, 0) > 0;
}

fork_server::fork_server(const char* name, preparation prepare)
    : name_(name), prepare_(std::move(prepare)) {
  fork_anew();
}

void fork_server::start(char kind, local_socket link) {
  descriptor_message request;
  request.kind = kind;
  auto* rights = CMSG_FIRSTHDR(&request.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int descriptor = link.descriptor();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);

  const std::lock_guard lock(mutex_);
  if (requests_.is_hung_up()) {
    fork_anew();
  }
  if (TEMP_FAILURE_RETRY(sendmsg(requests_.descriptor(), &request.header, MSG_NOSIGNAL)) < 0) {
    throw_errno();
  }
}

void fork_server::fork_anew() {
  auto ends = local_socket::make_pair(SOCK_SEQPACKET);
  const pid_t child = fork();
  if (child < 0) {
    throw_errno();
  }
  if (child == 0) {
    // The server is a grandchild, so that a program which waits for its children never meets it.
    try {
      if (fork() == 0) {
        prctl(PR_SET_NAME, name_);
        serve(std::move(ends.second), prepare_);
      }
    } catch (...) {
      _exit(1);  // Nothing may unwind into the code that this process was copied from.
    }
    _exit(0);
  }
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  requests_ = std::move(ends.first);
}

}  // namespace troupe::tokenizer
