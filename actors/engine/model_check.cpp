#include "troupe/actors/engine/model_check.hpp"

#include <fmt/core.h>

#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/actors/worker/device_choice.hpp"

namespace troupe {

void check_all_but_weights(const engine_options& options) {
  const auto model = read_model_config(options.model_path);
  check_quantization(model, options.quantization);
  geometry_of(model, options.tp_size);
  wanted_context_length(options, model);
  const tokenizer::model_tokenizer loaded(options, model);
}

std::int32_t wanted_context_length(const engine_options& options, const model_config& model) {
  const auto wanted = options.context_length.value_or(model.max_context);
  if (wanted > model.max_context) {
    throw failure(errc::invalid_options, fmt::format("context-length is {}, but the model's is {}",
                                                     wanted, model.max_context));
  }
  return wanted;
}

void settle_device(engine_options& options) {
  if (options.local_workers() > 0) {
    options.device = worker::choose_device(options.device);
  }
}

}  // namespace troupe
