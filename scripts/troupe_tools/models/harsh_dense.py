"""The harsh models of Llama and of the Qwens, in their released layouts. Standard library only.

Attention is peaked, so that single rows and their positions matter. DeltaNet's heads range from
memories of thousands of tokens to log-decays of thousands in one token.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from troupe_tools.models.model_files import RANKS, SPECIAL_TOKENS
from troupe_tools.models.random_tensors import RandomTensors

VOCABULARY = RANKS + 256
DECAYS = ((0.5, -8.0), (200.0, -9.0), (8.0, -5.0), (200.0, 10.0))  # A rate and a bias, by head.


@dataclass(frozen=True)
class DenseShape:
    family: str  # Its model_type.
    layers: str  # One letter a layer: A for attention, D for DeltaNet.
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    fields: dict[str, Any]  # More of config.json.
    tied: bool = False
    delta_heads: int = 0
    delta_key_heads: int = 0
    fused_layers: tuple[int, ...] = ()  # Those whose experts are stored as two tensors.


# Its first context length is short, so that all three kinds of frequency show in 3,000 tokens.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
QWEN_ROTARY = {
    "rope_type": "default",
    "rope_theta": 10_000_000,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}
QWEN3_AS_RELEASED = {
    "rope_theta": 1_000_000,
    "rope_scaling": None,
    "use_sliding_window": False,
    "sliding_window": None,
    "max_window_layers": 28,
}
QWEN3_AS_SAVED = {  # By transformers.
    "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
    "layer_types": ["full_attention"] * 2,
}
DENSE_SHAPES = {
    "harsh-llama": DenseShape(
        "llama", "AAA", 256, 4, 2, 128, {"rope_theta": 500_000.0, "rope_scaling": LLAMA3_SCALING}
    ),
    "harsh-smollm": DenseShape("llama", "AAA", 192, 3, 1, 64, {"rope_theta": 100_000}, tied=True),
    "harsh-qwen": DenseShape(
        "qwen3_5",
        "DDADA",
        256,
        4,
        1,
        256,
        {"rope_parameters": QWEN_ROTARY},
        delta_heads=4,
        delta_key_heads=2,
    ),
    "harsh-qwen3": DenseShape("qwen3", "AAA", 192, 4, 2, 128, QWEN3_AS_RELEASED),
    "harsh-qwen3-tied": DenseShape("qwen3", "AA", 128, 2, 1, 128, QWEN3_AS_SAVED, tied=True),
}


def experts(inner: int, shared: int = 0, **more: object) -> dict[str, Any]:
    fields = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": inner, **more}
    return fields | ({"shared_expert_intermediate_size": shared * inner} if shared else {})


def hybrid(
    family: str, hidden: int, fields: dict[str, Any], fused_layers: tuple[int, ...] = ()
) -> DenseShape:
    return DenseShape(
        family,
        "DAD",
        hidden,
        2,
        1,
        128,
        {"rope_parameters": QWEN_ROTARY} | fields,
        False,
        4,
        2,
        fused_layers,
    )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
QWEN3_MOE = experts(64, norm_topk_prob=True, mlp_only_layers=[0], rope_scaling=YARN)
QWEN3_NEXT = experts(64, shared=2, norm_topk_prob=False)
EXPERT_SHAPES = {
    "harsh-qwen3-moe": DenseShape(
        "qwen3_moe", "AAA", 128, 2, 1, 128, QWEN3_AS_RELEASED | QWEN3_MOE
    ),
    "harsh-qwen-moe": hybrid("qwen3_5_moe", 128, experts(64, shared=1), fused_layers=(0, 1)),
    "harsh-qwen-next": hybrid("qwen3_next", 128, QWEN3_NEXT),
}


def with_draft_head(shape: DenseShape) -> DenseShape:
    return replace(shape, fields=shape.fields | {"mtp_num_hidden_layers": 1})


# The head's tensors are drawn last, so the rest equals the model without one. transformers builds
# a head only for a model whose last layer attends.
DRAFTING_SHAPES = {
    "harsh-qwen-mtp": with_draft_head(DENSE_SHAPES["harsh-qwen"]),
    "harsh-qwen-moe-mtp": with_draft_head(replace(EXPERT_SHAPES["harsh-qwen-moe"], layers="DA")),
}


def make_config(shape: DenseShape) -> dict[str, Any]:
    text = {
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "eos_token_id": SPECIAL_TOKENS["<|im_end|>"],
        "max_position_embeddings": 32768,
        "hidden_size": shape.hidden,
        "intermediate_size": 2 * shape.hidden,
        "num_hidden_layers": len(shape.layers),
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": shape.tied,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_size,
        **shape.fields,
    }
    if "D" in shape.layers:
        kinds = {"A": "full_attention", "D": "linear_attention"}
        text |= {
            "layer_types": [kinds[letter] for letter in shape.layers],
            "linear_num_value_heads": shape.delta_heads,
            "linear_num_key_heads": shape.delta_key_heads,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
        }
    name = shape.family.capitalize().replace("_moe", "Moe").replace("_next", "Next")
    if not shape.family.startswith("qwen3_5"):
        return {"architectures": [f"{name}ForCausalLM"], "model_type": shape.family, **text}
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": shape.family,
        "tie_word_embeddings": shape.tied,
        "text_config": {"model_type": f"{shape.family}_text", **text},
    }


class DenseWeights(RandomTensors):
    def __init__(self, shape: DenseShape) -> None:
        super().__init__()
        self.shape = shape
        self.config = make_config(shape)
        self.is_hybrid = "D" in shape.layers
        has_vision = shape.family.startswith("qwen3_5")
        hidden = shape.hidden
        model = "model.language_model" if has_vision else "model"
        # A tied table is also the head, whose logits should have a deviation of about 2.
        deviation = 2 / math.sqrt(hidden) if shape.tied else 1.0
        self.normal(f"{model}.embed_tokens.weight", [VOCABULARY, hidden], deviation)
        for index, kind in enumerate(shape.layers):
            self.layer(f"{model}.layers.{index}", kind, index)
        self.family_norm(f"{model}.norm", hidden)
        if not shape.tied:
            self.linear("lm_head", VOCABULARY, hidden, 2.0)
        if has_vision:  # Parts that a text server must pass over.
            self.norm("model.visual.merger.norm", 8)
            self.norm("mtp.norm", hidden)
        if "mtp_num_hidden_layers" in shape.fields:
            for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
                self.family_norm(f"mtp.{name}", hidden)
            self.linear("mtp.fc", hidden, 2 * hidden)
            self.layer("mtp.layers.0", "A", 0)

    def layer(self, prefix: str, kind: str, index: int) -> None:
        hidden, fields = self.shape.hidden, self.shape.fields
        self.family_norm(f"{prefix}.input_layernorm", hidden)
        if kind == "A":
            self.attention(f"{prefix}.self_attn")
        else:
            self.delta_net(f"{prefix}.linear_attn")
        self.family_norm(f"{prefix}.post_attention_layernorm", hidden)
        if "num_experts" in fields and index not in fields.get("mlp_only_layers", []):
            self.experts(f"{prefix}.mlp", index in self.shape.fused_layers)
        else:
            self.mlp(f"{prefix}.mlp", 2 * hidden)

    def family_norm(self, name: str, size: int, gain: float = 1.0) -> None:
        """Qwen3.5 multiplies by 1 + w."""
        self.normal(f"{name}.weight", [size], 0.2, mean=gain - 1 if self.is_hybrid else gain)

    def mlp(self, prefix: str, inner: int) -> None:
        self.linear(f"{prefix}.gate_proj", inner, self.shape.hidden)
        self.linear(f"{prefix}.up_proj", inner, self.shape.hidden)
        self.linear(f"{prefix}.down_proj", self.shape.hidden, inner, 0.5)

    def experts(self, prefix: str, fused: bool) -> None:
        hidden, fields = self.shape.hidden, self.shape.fields
        count, inner = fields["num_experts"], fields["moe_intermediate_size"]
        self.linear(f"{prefix}.gate", count, hidden)
        if fused:
            self.normal(f"{prefix}.experts.gate_up_proj", [count, 2 * inner, hidden], hidden**-0.5)
            self.normal(f"{prefix}.experts.down_proj", [count, hidden, inner], 0.5 * inner**-0.5)
        else:
            for expert in range(count):
                self.mlp(f"{prefix}.experts.{expert}", inner)
        if width := fields.get("shared_expert_intermediate_size"):
            self.mlp(f"{prefix}.shared_expert", width)
            self.linear(f"{prefix}.shared_expert_gate", 1, hidden, 2.0)

    def attention(self, prefix: str) -> None:
        hidden, size = self.shape.hidden, self.shape.head_size
        width = self.shape.heads * size
        self.linear(f"{prefix}.q_proj", 2 * width if self.is_hybrid else width, hidden, 2.5)
        for part in "kv":
            self.linear(f"{prefix}.{part}_proj", self.shape.key_heads * size, hidden)
        self.linear(f"{prefix}.o_proj", hidden, width, 1.5)
        if self.shape.family != "llama":
            self.family_norm(f"{prefix}.q_norm", size, 2.5)
            self.family_norm(f"{prefix}.k_norm", size)

    def delta_net(self, prefix: str) -> None:
        hidden, heads = self.shape.hidden, self.shape.delta_heads
        channels = (2 * self.shape.delta_key_heads + heads) * 128
        if self.shape.family == "qwen3_next":
            inputs = {"qkvz": channels + heads * 128, "ba": 2 * heads}
        else:
            inputs = {"qkv": channels, "z": heads * 128, "a": heads, "b": heads}
        for part, rows in inputs.items():
            self.linear(f"{prefix}.in_proj_{part}", rows, hidden)
        self.normal(f"{prefix}.conv1d.weight", [channels, 1, 4], 0.5)
        decays = [DECAYS[head % len(DECAYS)] for head in range(heads)]
        self.exact(f"{prefix}.A_log", [heads], [math.log(rate) for rate, _ in decays])
        self.exact(f"{prefix}.dt_bias", [heads], [bias for _, bias in decays])
        self.norm(f"{prefix}.norm", 128)
        self.linear(f"{prefix}.out_proj", hidden, heads * 128)
