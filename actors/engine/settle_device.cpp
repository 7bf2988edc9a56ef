#include "troupe/actors/engine/settle_device.hpp"

#include "troupe/actors/worker/device_choice.hpp"

namespace troupe {

void settle_device(engine_options& options) {
  if (options.local_workers() > 0) {
    options.device = worker::choose_device(options.device);
  }
}

}  // namespace troupe
