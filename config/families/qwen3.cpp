// Qwen3: Llama's layers, with a norm on each head of the queries and the keys.
#include "troupe/config/families/families.hpp"

namespace troupe::families {

model_spec qwen3(const json_file& file, const json_file& text) {
  text.expect({"use_sliding_window"}, false);
  for (const auto& type :
       text.find<std::vector<std::string>>({"layer_types"}).value_or(std::vector<std::string>{})) {
    if (type != "full_attention") {
      text.reject("layer_types", "has " + type + ", but only full_attention is supported");
    }
  }
  model_builder model(file, text);
  for (std::int32_t index = 0; index < model.layers(); ++index) {
    const auto layer = model.layer_prefix(index);
    model.add({model.norm(layer + "input_layernorm"),
               model.attention(layer + "self_attn.", {.head_norms = true})});
    model.add({model.norm(layer + "post_attention_layernorm"), model.mlp(layer + "mlp.")});
  }
  return model.finish();
}

}  // namespace troupe::families
