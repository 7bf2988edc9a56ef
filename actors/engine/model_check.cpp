#include "troupe/actors/engine/model_check.hpp"

#include "troupe/actors/engine/context_length.hpp"
#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/config/support/json_file.hpp"

namespace troupe {

void check_all_but_weights(const engine_options& options) {
  const auto model = read_model_config(options.model_path);
  const json_file config(std::filesystem::path(options.model_path) / "config.json");
  if (config.find<std::string>({"dtype", "torch_dtype"}) == "float16") {
    config.reject("dtype", "is float16, but only bfloat16 and float32 weights are supported");
  }
  geometry_of(model, options.tp_size);
  engine::wanted_context_length(options, model);
  const tokenizer::model_tokenizer loaded(options, model);
}

}  // namespace troupe
