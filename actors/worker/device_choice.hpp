#pragma once

#include "troupe/protocol/option_values.hpp"

namespace troupe::worker {

/// Turns `automatic` into `cuda` on a host with a GPU and into `cpu` on one without, and returns
/// any other choice as it is. Throws `failure` if there is a GPU whose driver does not work,
/// rather than serve a hundred times slower. It makes no CUDA context.
device_kind choose_device(device_kind wanted);

}  // namespace troupe::worker
