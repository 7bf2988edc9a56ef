// The description of a model, from which the decoder builds it. A block names its tensors as stacks
// of the table; the brackets give their rows. Ranks divide a block's heads or its inner width, so
// each computes a partial sum of the block's output.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <variant>

#include "troupe/config/families/tensor_table.hpp"
#include "troupe/protocol/geometry.hpp"

namespace troupe {

/// Grouped-query attention with rotary positions (kernels/gqa.hpp).
struct gqa_block {
  std::int32_t heads;
  std::int32_t key_heads;
  std::int32_t head_size;
  stack_id in;                         ///< [queries | keys | values | gates, if any]
  std::optional<stack_id> query_norm;  ///< Both norms or neither.
  std::optional<stack_id> key_norm;
  stack_id out;
  std::optional<stack_id> in_bias;
  std::optional<stack_id> sinks;
  std::int32_t window = 0;  ///< The tokens that one sees, if not all (kernels/window.hpp).
  float score_scale = 1;
  float out_scale = 1;
  bool hides_first_key = false;  ///< For a draft head.
};

/// Multi-head latent attention (kernels/mla.hpp).
struct mla_block {
  static constexpr std::int32_t latent_size = 512;
  static constexpr std::int32_t shared_key_size = 64;
  static constexpr std::int32_t head_size = 128;  ///< Of a head's own key, and of its value.

  std::int32_t heads;
  stack_id in;  ///< [queries | latent | shared key]
  stack_id latent_norm;
  float latent_norm_epsilon;
  stack_id kv_up;
  stack_id out;
};

/// The delta rule (kernels/kda.hpp): KDA if it has `decay_up` and `gate_up`, else gated DeltaNet.
struct delta_block {
  static constexpr std::int32_t head_size = 128;
  static constexpr std::int32_t conv_width = 4;

  std::int32_t heads;
  std::int32_t group = 1;  ///< The heads that share one query and key.
  stack_id
      in;  ///< [q | k | v], then KDA's [decay | gate | beta] or DeltaNet's [gate | decay | beta]
  stack_id conv;
  stack_id a_log;
  stack_id dt_bias;
  std::optional<stack_id> decay_up;
  std::optional<stack_id> gate_up;
  stack_id norm;
  stack_id out;
};

/// Mamba-2 (kernels/ssm.hpp).
struct ssm_block {
  static constexpr std::int32_t conv_width = 4;
  static constexpr std::int32_t most_group_channels = 8192;

  std::int32_t heads;
  std::int32_t head_size;
  std::int32_t groups;
  std::int32_t state_size;
  std::int32_t group_sharers = 1;  ///< The ranks among which one group's heads are divided.
  stack_id in;                     ///< [gates | x | B | C | steps]
  stack_id conv;
  stack_id conv_bias;
  stack_id a_log;
  stack_id step_bias;
  stack_id skip;
  std::optional<stack_id> norm;
  stack_id out;
  bool norms_first = false;
  float gate_scale = 1;
  float step_scale = 1;
  float out_scale = 1;
};

/// SwiGLU by default (kernels/activation.hpp).
struct activation_spec {
  bool gated = true;
  float gate_scale = 1;
  float up_scale = 1;
  float up_offset = 0;
  float limit = std::numeric_limits<float>::infinity();
};

/// `down * activation(gate_up * x)`
struct mlp_block {
  stack_id gate_up;  ///< [gate, if gated | up]
  stack_id down;
  activation_spec activation;
};

/// A mixture of such MLPs (kernels/moe.hpp).
struct moe_block {
  std::int32_t routed;
  std::int32_t shared = 0;
  std::int32_t top_k;
  bool renormalize;
  float scale = 1;
  bool sigmoid_scores = false;  ///< Or else a softmax.
  stack_id router;  ///< [routed], then the gate of the shared experts, if they have one.
  std::optional<stack_id> bias;
  stack_id gate_up;  ///< Each routed expert's, then each shared one's.
  stack_id down;
  activation_spec activation;
  std::optional<stack_id> gate_up_bias;
  std::optional<stack_id> down_bias;
};

using block_spec = std::variant<gqa_block, mla_block, delta_block, ssm_block, mlp_block, moe_block>;

/// `h += sum of branch(norm(h)) + bias`
struct sublayer {
  stack_id norm;
  /// One or two, which may run at the same time. The second must not talk to other ranks.
  std::vector<block_spec> branches;
  std::optional<stack_id> bias;
};

struct rotary_spec {
  /// The angle from one position to the next, for each pair of channels.
  std::vector<float> frequencies;
  float factor = 1;          ///< Scales the channels that turn.
  std::int32_t context = 0;  ///< The length that YaRN stretches the model's context to.
};

struct draft_head_spec;

struct model_spec {
  std::int32_t vocabulary = 0;
  std::int32_t hidden = 0;
  float norm_epsilon = 0;
  rotary_spec rotary;
  tensor_table tensors;
  stack_id embedding{};
  float embedding_scale = 1;
  std::vector<sublayer> body;
  stack_id final_norm{};
  stack_id head{};  ///< The same as `embedding` if they are tied.
  /// If the config names one, though the files may lack it. Only for a model with a state.
  std::shared_ptr<draft_head_spec> draft_head;
};

/// A multi-token-prediction head. Its input is `join * [norm(embedding) | norm(model's output)]`.
struct draft_head_spec {
  /// Attention over pages, and then sublayers that keep nothing. Its table has the stacks below,
  /// but no embedding or head: those are the model's.
  model_spec layer;
  stack_id embedding_norm;
  stack_id output_norm;
  stack_id join;
};

/// What one rank computes. Throws `failure` if the model cannot be divided so.
model_spec shard_of(model_spec spec, model_shard shard);

/// What a block keeps in the pool. Pages and states hold the blocks' parts in the body's order.
cache_geometry geometry_of(const block_spec& block);
cache_geometry geometry_of(const model_spec& spec);

}  // namespace troupe
