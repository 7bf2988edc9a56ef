// How workers come together, talk to each other, and are replaced.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/error.hpp"

namespace troupe {

/// Answered with the workers in rank order, once all have joined and are configured.
struct form_group {};

/// The first message from a worker's process. Other builds must be able to read it, so its fields
/// never change.
struct join_group {
  std::string build;
  std::string weights;               ///< A fingerprint of the model's files.
  std::string name;                  ///< For messages, such as "process 4711 on gpu-2".
  std::optional<std::int32_t> rank;  ///< Set if the engine started this process.
};

struct group_joined {
  std::int32_t rank = 0;
};

/// One rank's part of an all-gather. It is answered when every rank has sent one.
struct exchange_part {
  std::int32_t rank = 0;
  std::string bytes;
};

struct exchanged_parts {
  std::vector<std::string> parts;  ///< By rank.
};

/// From an actor to itself: time to look at its processes or deadlines, or to send a heartbeat.
struct supervision_tick {};

/// From a worker's process to its group, which adds the generation and tells the supervisor.
struct heartbeat {
  std::int32_t rank = 0;
  std::int64_t generation = 0;
};

/// From a group to the supervisor. Its processes may take seconds more to end.
struct group_lost {
  std::int64_t generation = 0;
  error cause;
};

/// The workers are gone. The scheduler forgets the steps in flight, queues every sequence again
/// with the tokens that it has, and plans nothing until `resume_steps`.
struct pause_steps {};

struct steps_paused {};

struct resume_steps {
  std::int32_t context_length = 0;  ///< Shorter than before if the new pool holds less.
};

}  // namespace troupe
