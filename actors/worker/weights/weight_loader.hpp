#pragma once

#include "troupe/actors/worker/weights/weight_table.hpp"
#include "troupe/kernels/backend.hpp"
#include "troupe/protocol/inner/worker_settings.hpp"

namespace troupe::worker {

struct weight_source {
  std::string folder;
  load_format format = load_format::safetensors;
  bool show_progress = false;
};

/// Fills one allocation with the table's tensors, from a checkpoint or with dummy values,
/// and points the table's views into it. Names, shapes, types and the room on the device are all
/// checked before the first byte is copied.
kernels::memory load_weights(const weight_table& table, kernels::backend& device,
                             const weight_source& source);

}  // namespace troupe::worker
