// GPTQ: the matrix is transposed, with eight inputs to a word and eight outputs to a word of zeros.
#include "troupe/actors/worker/weights/packed_source.hpp"

namespace troupe::worker {

std::optional<packed_tensors> take_gptq(const stored_module& module) {
  if (!module.has("qweight")) {
    return std::nullopt;
  }
  auto& stored = module.stored;
  const auto& scheme = module.scheme;
  const auto groups = module.scale_columns();
  packed_tensors tensors{
      module.take_words("qweight", {module.inputs / 8, module.outputs}),
      module.take_scales("scales", {groups, module.outputs}),
      module.take_words("qzeros", {groups, kernels::ceil_div(module.outputs, 8)})};
  if (!scheme.has_zeros) {
    // Symmetric zeros are 8. The first version stores one less, but Qwen's releases do not.
    const auto is_all = [&](char nibbles) {
      return tensors.zeros->bytes.find_first_not_of(nibbles) == std::string_view::npos;
    };
    if (!is_all('\x77') && !is_all('\x88')) {
      stored.reject(module.prefix + "qzeros", "has zeros other than 8, but sym is true");
    }
    tensors.zeros = nullptr;
  }
  if (module.has("g_idx")) {
    const auto* groups_of_inputs = module.take_words("g_idx", {module.inputs});
    for (std::int32_t input = 0; input < module.inputs; ++input) {
      const auto in_order = scheme.block_columns == 0 ? 0 : input / scheme.block_columns;
      if (groups_of_inputs->at<std::int32_t>(input) != in_order) {
        stored.reject(module.prefix + "g_idx",
                      "reorders the inputs; only GPTQ without desc_act can be run");
      }
    }
  }
  // AutoGPTQ gives every module a bias, of zeros if it has none.
  const auto* bias = stored.find(module.prefix + "bias");
  if (bias != nullptr && bias->bytes.find_first_not_of('\0') == std::string_view::npos) {
    module.take_scales("bias", {module.outputs});
  }
  return tensors;
}

}  // namespace troupe::worker
