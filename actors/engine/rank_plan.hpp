// What each rank is told, and how a rank on this host is started. Local ranks come first.
#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/config/worker_site.hpp"
#include "troupe/protocol/inner/worker_settings.hpp"

namespace troupe::engine {

worker_settings settings_of_rank(const engine_options& options, std::int32_t rank,
                                 std::int32_t max_context);

worker_site site_of_rank(const engine_options& options, std::int32_t rank);

/// The command line of a local rank that is to join at `port`.
std::vector<std::string> command_of_rank(const engine_options& options, std::int32_t rank,
                                         std::uint16_t port);

std::vector<std::string> environment_of_rank(const engine_options& options, std::int32_t rank);

}  // namespace troupe::engine
