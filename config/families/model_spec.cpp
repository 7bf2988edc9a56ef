#include "troupe/config/families/model_spec.hpp"

#include <algorithm>

namespace troupe {

model_spec shard_of(model_spec spec, model_shard shard) {
  spec.tensors = shard_of(std::move(spec.tensors), shard);
  const auto divide_heads = [&](auto& block) {
    if constexpr (requires { block.heads; }) {
      block.heads /= shard.ranks;
    }
    if constexpr (requires { block.key_heads; }) {
      block.key_heads = std::max(block.key_heads / shard.ranks, 1);
    }
  };
  for (auto& layer : spec.body) {
    std::visit(divide_heads, layer.block);
  }
  return spec;
}

cache_geometry geometry_of(const block_spec& block) {
  constexpr std::int64_t bf16_bytes = 2;
  constexpr std::int64_t float_bytes = 4;
  if (const auto* gqa = std::get_if<gqa_block>(&block)) {
    return {.token_bytes = bf16_bytes * 2 * gqa->key_heads * gqa->head_size};
  }
  if (std::holds_alternative<mla_block>(block)) {  // Whole, on every rank.
    return {.token_bytes = bf16_bytes * (mla_block::latent_size + mla_block::shared_key_size)};
  }
  if (const auto* delta = std::get_if<delta_block>(&block)) {
    // A square matrix for each head, and the convolution's last inputs for its q, k and v.
    constexpr auto size = delta_block::head_size;
    constexpr auto history = bf16_bytes * (delta_block::conv_width - 1) * 3 * size;
    return {.state_bytes = delta->heads * (float_bytes * size * size + history)};
  }
  return {};
}

cache_geometry geometry_of(const model_spec& spec) {
  cache_geometry sum;
  for (const auto& layer : spec.body) {
    sum += geometry_of(layer.block);
  }
  return sum;
}

}  // namespace troupe
