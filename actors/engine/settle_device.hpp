#pragma once

#include "troupe/config/engine_options.hpp"

namespace troupe {

/// Replaces an automatic device by the one that this host's ranks will use, unless every rank is
/// remote. Throws `failure` if the host has a GPU whose driver does not work.
void settle_device(engine_options& options);

}  // namespace troupe
