#include "troupe/config/families/model_builder.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "troupe/config/families/rotary.hpp"

namespace troupe::families {

model_builder::model_builder(const json_file& file, const json_file& text, family_style style)
    : text_(text),
      style_(std::move(style)),
      layers_(style_.layers ? *style_.layers
                            : text.get_between({"num_hidden_layers"}, 1, most_layers)),
      tied_(file.find<bool>({"tie_word_embeddings"})
                .value_or(text.find<bool>({"tie_word_embeddings"}).value_or(false))),
      spec_{.vocabulary = text.get_between({"vocab_size"}, 2, 1 << 20),
            .hidden = read_width(text, "hidden_size"),
            .norm_epsilon = text.get<float>({style_.epsilon_field}),
            .embedding_scale = style_.embedding_scale} {
  text.expect<std::string>({"hidden_act"}, "silu");
  text.expect({"attention_bias"}, style_.attention_bias);
  text.expect({"mlp_bias", "rope_interleaved"}, false);
  if (spec_.norm_epsilon <= 0) {
    text.reject(style_.epsilon_field, "must be positive");
  }
  spec_.tensors.respellings.emplace(style_.prefix, "model.");  // A text model saved alone.
  spec_.embedding = matrix({{.name = style_.prefix + style_.embedding + ".weight",
                             .rows = {.whole = spec_.vocabulary, .divided = division::vocabulary},
                             .columns = {spec_.hidden},
                             .deviation = 1}},
                           stack_kind::bf16);
}

std::string model_builder::layer_prefix(std::int32_t index) const {
  return fmt::format("{}layers.{}.", style_.prefix, index);
}

tensor_part model_builder::input(const std::string& module, tensor_axis rows, float gain) const {
  return linear_tensor(module, rows, {spec_.hidden}, gain);
}

tensor_part model_builder::output(const std::string& module, tensor_axis columns) const {
  return linear_tensor(module, {spec_.hidden}, columns, style_.output_gain);
}

stack_id model_builder::matrix(std::vector<tensor_part> parts, stack_kind kind) {
  return spec_.tensors.add(kind, std::move(parts));
}

stack_id model_builder::floats(std::vector<tensor_part> parts) {
  return spec_.tensors.add(stack_kind::floats, std::move(parts));
}

stack_id model_builder::norm(const std::string& module, std::optional<std::int32_t> size) {
  return floats({norm_tensor(module, size.value_or(spec_.hidden), style_.norm_offset)});
}

stack_id model_builder::biases(stack_id matrix) {
  std::vector<tensor_part> parts;
  for (const auto& part : spec_.tensors[matrix].parts) {
    parts.push_back(bias_tensor(part.module(), part.rows));
  }
  return floats(std::move(parts));
}

stack_id model_builder::choice_bias(const std::string& router, std::int32_t experts) {
  return floats(
      {{.name = router + ".e_score_correction_bias", .rows = {experts}, .deviation = 0.002F}});
}

gqa_block model_builder::attention(const std::string& prefix, const attention_style& style) {
  const auto heads = text_.get_between({"num_attention_heads"}, 1, most_heads);
  const auto key_heads = text_.has("num_key_value_heads")
                             ? read_key_heads(text_, "num_key_value_heads", heads)
                             : heads;
  const auto size =
      text_.find<std::int32_t>({"head_dim", "attention_head_dim"}).value_or(spec_.hidden / heads);
  if (size != 64 && size != 128 && size != 256) {
    text_.reject("head_dim", fmt::format("is {}, but only 64, 128 and 256 are supported", size));
  }
  if (style.turns) {
    spec_.rotary = read_rotary(text_, size, style.rotary_share);
  }

  const auto queries = by_heads(heads, size);
  const auto keys = by_heads(key_heads, size, division::key_heads);
  std::vector in{input(prefix + "q_proj", queries), input(prefix + "k_proj", keys),
                 input(prefix + "v_proj", keys)};
  if (style.gated) {
    in.front().rows = queries.within(2 * queries.whole, 0, size);
    in.push_back(input(prefix + "q_proj", queries.within(2 * queries.whole, size, size)));
  }
  gqa_block block{heads, key_heads, size, matrix(std::move(in))};
  if (style.head_norms) {
    block.query_norm = norm(prefix + "q_norm", size);
    block.key_norm = norm(prefix + "k_norm", size);
  }
  block.out = matrix({output(prefix + "o_proj", queries)});
  return block;
}

mlp_block model_builder::mlp(const std::string& prefix, const activation_spec& activation,
                             std::string_view width_field) {
  const auto inner = by_width(read_width(text_, width_field));
  std::vector in{input(prefix + "up_proj", inner)};
  if (activation.gated) {
    in.insert(in.begin(), input(prefix + "gate_proj", inner));
  }
  return {matrix(std::move(in)), matrix({output(prefix + "down_proj", inner)}), activation};
}

void model_builder::stack_experts(moe_block& block, const std::string& prefix,
                                  const expert_names& names) {
  const auto inner = by_width(read_width(text_, "moe_intermediate_size"));
  std::vector<tensor_part> gate_up;
  std::vector<tensor_part> down;
  for (std::int32_t index = 0; index < block.routed; ++index) {
    const auto expert = fmt::format("{}experts.{}.", prefix, index);
    gate_up.push_back(input(expert + names.gate, inner));
    gate_up.push_back(input(expert + names.up, inner));
    down.push_back(output(expert + names.down, inner));
  }
  // The files hold the shared experts as one wide MLP, which is the sum of its slices.
  for (std::int32_t index = 0; index < block.shared; ++index) {
    const auto slice = inner.within(block.shared * inner.whole, index * inner.whole);
    gate_up.push_back(input(prefix + names.shared + "gate_proj", slice));
    gate_up.push_back(input(prefix + names.shared + "up_proj", slice));
    down.push_back(output(prefix + names.shared + "down_proj", slice));
  }
  block.gate_up = matrix(std::move(gate_up));
  block.down = matrix(std::move(down));
}

model_spec model_builder::finish() {
  if (geometry_of(spec_).token_bytes == 0) {
    text_.reject("layer_types", "has no full attention layer, and one is needed");
  }
  auto final_norm =
      norm_tensor(style_.prefix + style_.final_norm, spec_.hidden, style_.norm_offset);
  final_norm.factor = style_.logit_scale;  // The head is linear.
  spec_.final_norm = floats({final_norm});
  const auto embedding = spec_.tensors[spec_.embedding].parts.front();
  if (tied_) {
    spec_.head = spec_.embedding;
    spec_.tensors.copies.emplace("lm_head.weight", embedding.name);
  } else {
    spec_.head = matrix({input("lm_head", embedding.rows, 2)}, stack_kind::bf16);
  }
  return std::move(spec_);
}

model_builder model_builder::for_draft_head(std::string prefix) const {
  model_builder head = *this;
  head.style_.prefix = std::move(prefix);
  head.spec_.body.clear();
  head.spec_.tensors = {.unused_prefixes = {""}};
  return head;
}

draft_head_spec model_builder::finish_draft_head() {
  const auto& prefix = style_.prefix;
  spec_.final_norm = norm(prefix + style_.final_norm);
  const auto embedding_norm = norm(prefix + "pre_fc_norm_embedding");
  const auto output_norm = norm(prefix + "pre_fc_norm_hidden");
  const auto join = matrix({linear_tensor(prefix + "fc", {spec_.hidden}, {2 * spec_.hidden})});
  return {std::move(spec_), embedding_norm, output_norm, join};
}

tensor_part linear_tensor(const std::string& module, tensor_axis rows, tensor_axis columns,
                          float gain) {
  return {.name = module + ".weight",
          .rows = rows,
          .columns = columns,
          .deviation = gain / std::sqrt(static_cast<float>(columns.whole))};
}

tensor_part norm_tensor(const std::string& module, std::int32_t size, float offset) {
  return {
      .name = module + ".weight", .rows = {size}, .offset = offset, .mean = 1, .deviation = 0.1F};
}

tensor_part bias_tensor(const std::string& module, tensor_axis rows) {
  return {.name = module + ".bias", .rows = rows, .deviation = 0.02F};
}

tensor_part conv_tensor(const std::string& module, tensor_axis channels) {
  return {.name = module + ".weight",
          .rows = channels,
          .columns = {delta_block::conv_width},
          .deviation = 0.5F};
}

std::int32_t read_width(const json_file& file, std::string_view field) {
  const auto width = file.get_between({field}, 8, 1 << 17);
  if (width % 8 != 0) {
    file.reject(field, fmt::format("is {}, but must be a multiple of 8", width));
  }
  return width;
}

std::int32_t read_key_heads(const json_file& file, std::string_view field, std::int32_t heads) {
  const auto key_heads = file.get_between({field}, 1, heads);
  if (heads % key_heads != 0) {
    file.reject(field, fmt::format("is {}, which does not divide {} heads", key_heads, heads));
  }
  return key_heads;
}

std::optional<std::vector<bool>> read_layer_words(const json_file& file, std::string_view field,
                                                  std::size_t layers, std::string_view first,
                                                  std::string_view second) {
  const auto words = file.find<std::vector<std::string>>({field});
  if (!words) {
    return std::nullopt;
  }
  const auto known = [&](const std::string& word) { return word == first || word == second; };
  if (words->size() != layers || !std::all_of(words->begin(), words->end(), known)) {
    file.reject(field, fmt::format("must have {} entries, each {} or {}", layers, first, second));
  }
  std::vector<bool> is_second;
  for (const auto& word : *words) {
    is_second.push_back(word == second);
  }
  return is_second;
}

}  // namespace troupe::families
