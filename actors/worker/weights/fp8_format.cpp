// FP8 with a scale for the tensor, for each row or for each block, as transformers,
// compressed-tensors and ModelOpt write it. A weight is its value times its scale.
#include "troupe/actors/worker/weights/packed_source.hpp"

namespace troupe::worker {

std::optional<packed_tensors> take_fp8(const stored_module& module) {
  auto& stored = module.stored;
  const auto* values = stored.find(module.prefix + "weight");
  if (values == nullptr || !values->dtype.starts_with("F8")) {
    return std::nullopt;
  }
  // Activations stay bf16 or get their scales at run time, so a calibrated one has no use.
  for (const auto* suffix : {"input_scale", "activation_scale"}) {
    if (module.has(suffix)) {
      module.take_scales(suffix, {1});
    }
  }
  if (stored.has_fused_scales() && module.scheme.block_rows > 1 &&
      module.outputs % module.scheme.block_rows != 0 &&
      module.prefix.ends_with(".experts.0.gate_proj.")) {
    stored.reject(module.prefix + "weight",
                  "shares a block of scales with up_proj; fused experts in FP8 must have a "
                  "multiple of 128 channels");
  }
  // transformers calls it weight_scale_inv, but multiplies by it too.
  const auto* name = module.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  if (!module.has(name)) {
    stored.reject(module.prefix + "weight", "is FP8, but has no weight_scale or weight_scale_inv");
  }
  return packed_tensors{
      &stored.take(module.prefix + "weight", {"F8_E4M3"}, {module.outputs, module.inputs}),
      module.take_scales(name, {module.scale_rows(), module.scale_columns()})};
}

}  // namespace troupe::worker
