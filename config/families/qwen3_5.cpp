// Qwen3.5's text model and Qwen3-Next: gated DeltaNet, and in some layers attention with normed
// heads and a gate.
#include "troupe/config/families/families.hpp"
#include "troupe/config/families/qwen_blocks.hpp"

namespace troupe::families {
namespace {

// Text has the same position on all three axes of M-RoPE, so its sections make no difference.
constexpr attention_style attention{.head_norms = true, .gated = true, .rotary_share = 0.25F};

std::vector<bool> read_attention_layers(const json_file& text, std::int32_t layers) {
  if (auto listed =
          read_layer_words(text, "layer_types", layers, "linear_attention", "full_attention")) {
    return *listed;
  }
  const auto interval = text.has("full_attention_interval")
                            ? text.get_between({"full_attention_interval"}, 1, 1024)
                            : 4;
  std::vector<bool> attends;
  for (std::int32_t number = 1; number <= layers; ++number) {
    attends.push_back(number % interval == 0);
  }
  return attends;
}

/// Qwen3-Next stores DeltaNet's projections in two tensors, with each key head's rows together:
/// [q | k | v | z] and [b | a].
std::vector<tensor_part> joined_inputs(const model_builder& model, const std::string& prefix,
                                       std::int32_t key_heads, std::int32_t group) {
  constexpr auto size = delta_block::head_size;
  const auto slice = [&](const char* module, std::int32_t each_head, std::int32_t start,
                         std::int32_t rows) {
    return model.input(
        prefix + module,
        by_heads(key_heads, rows).within(key_heads * each_head, start, each_head - rows));
  };
  const auto values = group * size;
  const auto qkvz = 2 * size + 2 * values;
  return {slice("in_proj_qkvz", qkvz, 0, size),
          slice("in_proj_qkvz", qkvz, size, size),
          slice("in_proj_qkvz", qkvz, 2 * size, values),
          slice("in_proj_qkvz", qkvz, 2 * size + values, values),
          slice("in_proj_ba", 2 * group, group, group),
          slice("in_proj_ba", 2 * group, 0, group)};
}

delta_block delta_net(model_builder& model, const json_file& text, const std::string& prefix,
                      bool joined) {
  constexpr auto size = delta_block::head_size;
  text.expect({"linear_key_head_dim", "linear_value_head_dim"}, size);
  text.expect({"linear_conv_kernel_dim"}, delta_block::conv_width);
  const auto heads = text.get_between({"linear_num_value_heads"}, 1, most_heads);
  const auto key_heads = read_key_heads(text, "linear_num_key_heads", heads);
  const auto keys = by_heads(key_heads, size);
  const auto values = by_heads(heads, size);
  const auto scalars = by_heads(heads, 1);

  // One projection and one convolution hold all queries, then all keys, then all values.
  const auto channels = 2 * keys.whole + values.whole;
  std::vector<tensor_part> in;
  std::vector<tensor_part> conv;
  for (const auto& rows : {keys.within(channels, 0), keys.within(channels, keys.whole),
                           values.within(channels, 2 * keys.whole)}) {
    in.push_back(model.input(prefix + "in_proj_qkv", rows));
    conv.push_back(conv_tensor(prefix + "conv1d", rows));
  }
  in.push_back(model.input(prefix + "in_proj_z", values));
  in.push_back(model.input(prefix + "in_proj_a", scalars));
  in.push_back(model.input(prefix + "in_proj_b", scalars));
  if (joined) {
    in = joined_inputs(model, prefix, key_heads, heads / key_heads);
  }
  return {.heads = heads,
          .group = heads / key_heads,
          .in = model.matrix(std::move(in)),
          .conv = model.floats(std::move(conv)),
          .a_log = model.floats({{.name = prefix + "A_log", .rows = scalars, .deviation = 1}}),
          .dt_bias = model.floats(
              {{.name = prefix + "dt_bias", .rows = scalars, .mean = -4, .deviation = 2}}),
          .norm = model.floats({norm_tensor(prefix + "norm", size)}),  // The one without an offset.
          .out = model.matrix({model.output(prefix + "out_proj", values)})};
}

draft_head_spec describe_draft_head(model_builder head, const json_file& text, qwen_mlps mlps) {
  const auto layer = head.layer_prefix(0);
  auto block = head.attention(layer + "self_attn.", attention);
  block.hides_first_key = true;
  head.add({head.norm(layer + "input_layernorm"), {block}});
  add_qwen_mlp(head, text, 0, mlps);
  return head.finish_draft_head();
}

model_spec describe(const json_file& file, const json_file& text, qwen_mlps mlps, bool is_next) {
  text.expect({"attn_output_gate"}, true);
  if (text.find<std::string>({"output_gate_type"}) != "swish") {  // Another name for SiLU.
    text.expect<std::string>({"output_gate_type"}, "silu");
  }
  model_builder model(file, text,
                      {.prefix = is_next ? "model." : "model.language_model.",
                       .norm_offset = 1,
                       .output_gain = mlps == qwen_mlps::dense ? 1 : output_gain_with_experts});
  model.tensors().unused_prefixes = {"model.visual.", "visual.", "mtp."};
  const auto attends = read_attention_layers(text, model.layers());
  for (std::int32_t index = 0; index < model.layers(); ++index) {
    const auto layer = model.layer_prefix(index);
    model.add({model.norm(layer + "input_layernorm"),
               {attends[index] ? block_spec(model.attention(layer + "self_attn.", attention))
                               : delta_net(model, text, layer + "linear_attn.", is_next)}});
    add_qwen_mlp(model, text, index, mlps);
  }
  auto head = model.for_draft_head("mtp.");
  auto spec = model.finish();
  // Qwen3-Next's config does not mention its head.
  if (text.find<std::int32_t>({"mtp_num_hidden_layers"}).value_or(is_next ? 1 : 0) > 0 &&
      geometry_of(spec).has_state()) {
    spec.draft_head =
        std::make_shared<draft_head_spec>(describe_draft_head(std::move(head), text, mlps));
  }
  return spec;
}

}  // namespace

model_spec qwen3_5(const json_file& file, const json_file& text) {
  return describe(file, text, qwen_mlps::dense, false);
}

model_spec qwen3_5_moe(const json_file& file, const json_file& text) {
  text.expect({"norm_topk_prob"}, true);
  return describe(file, text, qwen_mlps::with_shared_expert, false);
}

model_spec qwen3_next(const json_file& file, const json_file& text) {
  return describe(file, text, qwen_mlps::with_shared_expert, true);
}

}  // namespace troupe::families
