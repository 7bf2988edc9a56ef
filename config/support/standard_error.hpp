// Standard error for threads that must not wait for whoever reads it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace troupe::standard_error {

/// Writes to a regular file at once. For a pipe, socket or terminal it queues the text, and a
/// thread of its own writes it. A full queue drops its oldest texts, and says so in their place.
void write(std::string text);

/// Waits until the queue is written, but no longer than `patience`. Both `exit` and `quick_exit`
/// do this for a second.
void flush(std::chrono::seconds patience);

/// The texts that were dropped, or whose write failed.
std::int64_t dropped();

}  // namespace troupe::standard_error
