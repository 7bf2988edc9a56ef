// AWQ's version gemm: the matrix is transposed, with eight outputs to a word, out of order.
#include "troupe/actors/worker/weights/packed_source.hpp"

namespace troupe::worker {

std::optional<packed_tensors> take_awq(const stored_module& module) {
  if (!module.has("qweight")) {
    return std::nullopt;
  }
  const auto groups = module.scale_columns();
  const auto words = kernels::ceil_div(module.outputs, 8);
  return packed_tensors{module.take_words("qweight", {module.inputs, words}),
                        module.take_scales("scales", {groups, module.outputs}),
                        module.take_words("qzeros", {groups, words})};
}

}  // namespace troupe::worker
