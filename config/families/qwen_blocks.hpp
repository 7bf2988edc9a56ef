// What several of Qwen's families have in common.
#pragma once

#include "troupe/config/families/model_builder.hpp"

namespace troupe::families {

enum class qwen_mlps : std::uint8_t {
  dense,
  experts,            ///< Routed ones alone.
  with_shared_expert  ///< Whose output has a gate.
};

/// Adds the second sublayer of a layer: an MLP, or a mixture of experts with a softmax router.
void add_qwen_mlp(model_builder& model, const json_file& text, std::int32_t index, qwen_mlps kind);

}  // namespace troupe::families
