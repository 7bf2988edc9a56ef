// compressed-tensors' pack-quantized: eight inputs to a word, and eight outputs to a word of zeros.
#include "troupe/actors/worker/weights/packed_source.hpp"

namespace troupe::worker {

std::optional<packed_tensors> take_compressed_int4(const stored_module& module) {
  if (!module.has("weight_packed")) {
    return std::nullopt;
  }
  const auto groups = module.scale_columns();
  packed_tensors tensors{module.take_words("weight_packed", {module.outputs, module.inputs / 8}),
                         module.take_scales("weight_scale", {module.outputs, groups})};
  if (module.scheme.has_zeros) {
    tensors.zeros =
        module.take_words("weight_zero_point", {kernels::ceil_div(module.outputs, 8), groups});
  } else if (module.has("weight_zero_point")) {
    module.stored.reject(module.prefix + "weight_zero_point", "belongs to no symmetric matrix");
  }
  if (module.has("weight_shape")) {
    module.stored.take(module.prefix + "weight_shape", {"I64", "I32"}, {2});
  }
  return tensors;
}

}  // namespace troupe::worker
