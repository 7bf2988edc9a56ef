// What the families' descriptions share: transformers' usual fields, tensor names and blocks.
#pragma once

#include "troupe/config/families/model_spec.hpp"
#include "troupe/config/support/json_file.hpp"

namespace troupe::families {

inline constexpr std::int32_t most_heads = 256;
inline constexpr std::int32_t most_layers = 1024;

/// The habits of a family.
struct family_style {
  std::string prefix = "model.";  ///< Of all tensors but the head.
  float norm_offset = 0;          ///< Norms multiply by their stored weight plus this.
  float output_gain = 1;          ///< Scales the dummy weights of each block's last matrix.
  std::string embedding = "embed_tokens";
  std::string final_norm = "norm";
  std::string epsilon_field = "rms_norm_eps";
  std::optional<std::int32_t> layers;  ///< If `num_hidden_layers` does not count them.
  bool attention_bias = false;
  float embedding_scale = 1;
  float logit_scale = 1;
};

/// With more, dummy tokens drift toward one direction, and routers send them to the same few
/// experts.
inline constexpr float output_gain_with_experts = 0.25F;

/// The names of a routed expert's three modules, and the prefix of the shared experts' MLP.
struct expert_names {
  std::string gate, up, down, shared;
};

struct attention_style {
  bool head_norms = false;  ///< Each head of the queries and keys is normed before it turns.
  bool gated = false;       ///< In `q_proj`, a gate for its output follows each head's query.
  bool turns = true;        ///< Without, there are no rotary positions.
  /// The default of `partial_rotary_factor`. Without one, the whole head must turn.
  std::optional<float> rotary_share;
};

/// Collects a `model_spec`: the embedding, the sublayers that a family adds, a norm and the head.
/// Modules are named in full, without ".weight". Fields that are not implemented are refused.
class model_builder {
public:
  /// `text` is the text model's part of `file`, or all of it.
  model_builder(const json_file& file, const json_file& text, family_style style = {});

  std::int32_t layers() const { return layers_; }
  /// Such as "model.layers.3."
  std::string layer_prefix(std::int32_t index) const;
  tensor_table& tensors() { return spec_.tensors; }

  /// A matrix that reads the residual stream, and one that writes to it.
  tensor_part input(const std::string& module, tensor_axis rows, float gain = 1) const;
  tensor_part output(const std::string& module, tensor_axis columns) const;

  stack_id matrix(std::vector<tensor_part> parts, stack_kind kind = stack_kind::any_format);
  stack_id floats(std::vector<tensor_part> parts);
  /// Of the residual stream, unless it has a `size`.
  stack_id norm(const std::string& module, std::optional<std::int32_t> size = {});
  /// Those of the modules in a matrix, row for row.
  stack_id biases(stack_id matrix);
  /// What a router with sigmoid scores adds to them, for the choice of experts alone.
  stack_id choice_bias(const std::string& router, std::int32_t experts);

  gqa_block attention(const std::string& prefix, const attention_style& style = {});
  mlp_block mlp(const std::string& prefix, const activation_spec& activation = {},
                std::string_view width_field = "intermediate_size");
  /// Sets `gate_up` and `down`, for as many experts as the block has.
  void stack_experts(moe_block& block, const std::string& prefix, const expert_names& names);

  void add(const sublayer& layer) { spec_.body.push_back(layer); }
  model_spec finish();

  /// A builder with these habits but no tensors yet, for layers whose names start with `prefix`.
  model_builder for_draft_head(std::string prefix) const;
  draft_head_spec finish_draft_head();

private:
  const json_file& text_;
  family_style style_;
  std::int32_t layers_;
  bool tied_;
  model_spec spec_;
};

/// A linear module, whose dummy weights scale an input of deviation 1 by `gain`.
tensor_part linear_tensor(const std::string& module, tensor_axis rows, tensor_axis columns,
                          float gain = 1);
tensor_part norm_tensor(const std::string& module, std::int32_t size, float offset = 0);
tensor_part bias_tensor(const std::string& module, tensor_axis rows);
tensor_part conv_tensor(const std::string& module, tensor_axis channels);

/// A multiple of 8, because rows of weights start at multiples of 16 bytes.
std::int32_t read_width(const json_file& file, std::string_view field);

/// A number of key heads, which must divide the `heads` that share them.
std::int32_t read_key_heads(const json_file& file, std::string_view field, std::int32_t heads);

/// Reads a list that has one of two words for each layer, and says which layers have the second.
std::optional<std::vector<bool>> read_layer_words(const json_file& file, std::string_view field,
                                                  std::size_t layers, std::string_view first,
                                                  std::string_view second);

}  // namespace troupe::families
