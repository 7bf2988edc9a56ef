"""Writes a random model on which mistakes show. Standard library only.

In Kimi-Linear's, each KDA head mixes channels that remember thousands of tokens with channels whose
log-decay reaches the thousands in one token, as in the released weights. A wrong state lingers, and
an unsafe exponent overflows. The bytes are the same on every machine.
"""

import argparse
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from troupe_tools import DEMO_MODEL, ROOT
from troupe_tools.models.harsh_dense import (
    DENSE_SHAPES,
    DRAFTING_SHAPES,
    EXPERT_SHAPES,
    DenseShape,
    DenseWeights,
    experts,
    hybrid,
)
from troupe_tools.models.harsh_formats import Format, quantise
from troupe_tools.models.harsh_gpt_oss import GPT_OSS_CONFIGS, GptOssWeights
from troupe_tools.models.harsh_mamba import MAMBA_CONFIGS, NEMOTRON, FalconWeights, NemotronWeights
from troupe_tools.models.model_files import Shape, make_config, write_files, write_json
from troupe_tools.models.random_tensors import RandomTensors

# A dictionary is a whole config.json.
AnyShape = Shape | DenseShape | dict[str, Any]


class Quantised(NamedTuple):
    shape: AnyShape
    format: Format
    scale_seed: int = 0


KIMI = Shape("KMK", hidden=128, kda_heads=2, mla_heads=2, experts=6, top_k=2)
LLAMA = DenseShape("llama", "AA", 256, 2, 2, 128, {})
CT = "compressed-tensors"
QUANTISED_SHAPES = {  # Each leaves out the modules that a release in its format does.
    "harsh-block-fp8": Quantised(
        hybrid("qwen3_5_moe", 256, experts(256, shared=1)),
        Format("transformers", 8, (128, 128), "proj(_qkv|_z)?$"),
    ),
    "harsh-ct-fp8-block": Quantised(
        hybrid("qwen3_next", 256, experts(256, shared=1)),
        Format(CT, 8, (128, 128), "proj(_qkvz|_ba)?$"),
    ),
    "harsh-ct-fp8-channel": Quantised(KIMI, Format(CT, 8, (1, 0), r"(proj|mqa|w\d)$")),
    "harsh-ct-fp8-tensor": Quantised(LLAMA, Format(CT, 8, (0, 0))),
    "harsh-modelopt": Quantised(LLAMA, Format("modelopt", 8, (0, 0))),
    "harsh-modelopt-nemotron": Quantised(NEMOTRON, Format("modelopt", 8, (0, 0))),
    "harsh-ct-int4": Quantised(KIMI, Format(CT, 4, (1, 32), r"w\d$")),
    "harsh-ct-int4-zeros": Quantised(
        hybrid("qwen3_5", 128, {}), Format(CT, 4, (1, 64), "(proj(_qkv|_z)?|lm_head)$", zeros=True)
    ),
    "harsh-gptq": Quantised(
        hybrid("qwen3_5_moe", 256, experts(128, shared=1)),
        Format("gptq", 4, (1, 128), r"experts\."),
    ),
    "harsh-gptq-zeros": Quantised(LLAMA, Format("gptq", 4, (1, 32), zeros=True)),
    "harsh-awq": Quantised(LLAMA, Format("awq", 4, (1, 128), zeros=True)),
}
SHAPES: dict[str, AnyShape | Quantised] = {
    "harsh": Shape("KKMKM", hidden=256, kda_heads=4, mla_heads=4, experts=8, top_k=2),
    "harsh-odd": Shape("KKMKM", hidden=320, kda_heads=3, mla_heads=6, experts=12, top_k=3),
    "harsh-lopsided": Shape("MKKM", hidden=200, kda_heads=1, mla_heads=20, experts=5, top_k=1),
    **DENSE_SHAPES,
    **EXPERT_SHAPES,
    **DRAFTING_SHAPES,
    **MAMBA_CONFIGS,
    **GPT_OSS_CONFIGS,
    **QUANTISED_SHAPES,
}
# These differ from their family's model in one respect, and have short records.
VARIANTS = (
    "harsh-falcon-unnormed",
    "harsh-falcon-groups",
    "harsh-gpt-oss-bf16",
    "harsh-gpt-oss-2880",
)
DENSE_PARTS = ("gate_proj", "up_proj", "down_proj")
DECAY_RATES = (0.5, 8.0, 200.0, 2.0)
DECAY_BIASES = (-12.0, -10.0, -9.0, -8.0, -6.0, -3.0, 0.0, 10.0)


def record_path(name: str) -> Path:
    """Where transformers' log-probabilities for one of SHAPES, or for a real model, are kept."""
    return ROOT / f"tests/e2e/records/{name}.json"


class KimiWeights(RandomTensors):
    def __init__(self, shape: Shape, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.config = config or make_config(shape)
        self.normal("model.embed_tokens.weight", [self.config["vocab_size"], shape.hidden], 1.0)
        for index, kind in enumerate(shape.layers):
            layer = f"model.layers.{index}"
            self.norm(f"{layer}.input_layernorm", shape.hidden)
            (self.kda if kind == "K" else self.mla)(f"{layer}.self_attn")
            self.norm(f"{layer}.post_attention_layernorm", shape.hidden)
            if index < self.config["first_k_dense_replace"]:
                self.mlp(f"{layer}.mlp", DENSE_PARTS, self.config["intermediate_size"], 0.5)
            else:
                self.moe(f"{layer}.block_sparse_moe")
        self.norm("model.norm", shape.hidden)
        self.linear("lm_head", self.config["vocab_size"], shape.hidden, 2.0)

    def mlp(self, prefix: str, parts: tuple[str, str, str], inner: int, gain: float) -> None:
        self.linear(f"{prefix}.{parts[0]}", inner, self.shape.hidden)
        self.linear(f"{prefix}.{parts[1]}", inner, self.shape.hidden)
        self.linear(f"{prefix}.{parts[2]}", self.shape.hidden, inner, gain)

    def moe(self, prefix: str) -> None:
        inner = self.config["moe_intermediate_size"]
        self.linear(f"{prefix}.gate", self.shape.experts, self.shape.hidden)
        self.normal(f"{prefix}.gate.e_score_correction_bias", [self.shape.experts], 0.2)
        for expert in range(self.shape.experts):
            self.mlp(f"{prefix}.experts.{expert}", ("w1", "w3", "w2"), inner, 0.3)
        self.mlp(f"{prefix}.shared_experts", DENSE_PARTS, inner, 0.5)

    def kda(self, prefix: str) -> None:
        hidden, heads = self.shape.hidden, self.shape.kda_heads
        width = heads * 128
        for part in "qkv":
            self.linear(f"{prefix}.{part}_proj", width, hidden)
            self.normal(f"{prefix}.{part}_conv1d.weight", [width, 1, 4], 0.5)
        log_rates = [math.log(DECAY_RATES[head % len(DECAY_RATES)]) for head in range(heads)]
        self.exact(f"{prefix}.A_log", [1, 1, heads, 1], log_rates)
        biases = [DECAY_BIASES[pick % len(DECAY_BIASES)] for pick in self.rng.randbytes(width)]
        self.exact(f"{prefix}.dt_bias", [width], biases)
        for gate in "fg":
            self.linear(f"{prefix}.{gate}_a_proj", 128, hidden)
            self.linear(f"{prefix}.{gate}_b_proj", width, 128)
        self.linear(f"{prefix}.b_proj", heads, hidden)
        self.norm(f"{prefix}.o_norm", 128)
        self.linear(f"{prefix}.o_proj", hidden, width)

    def mla(self, prefix: str) -> None:
        hidden, heads = self.shape.hidden, self.shape.mla_heads
        # The gain makes attention peaked, so that single rows matter.
        self.linear(f"{prefix}.q_proj", heads * 192, hidden, 2.5)
        self.linear(f"{prefix}.kv_a_proj_with_mqa", 576, hidden)
        self.norm(f"{prefix}.kv_a_layernorm", 512)
        self.linear(f"{prefix}.kv_b_proj", heads * 256, 512)
        self.linear(f"{prefix}.o_proj", hidden, heads * 128, 1.5)


def make_weights(shape: AnyShape) -> RandomTensors:
    if isinstance(shape, dict):
        kinds = {
            "falcon_h1": FalconWeights,
            "nemotron_h": NemotronWeights,
            "gpt_oss": GptOssWeights,
        }
        return kinds[shape["model_type"]](shape)
    return KimiWeights(shape) if isinstance(shape, Shape) else DenseWeights(shape)


def write_quantised(folder: Path, model: Quantised) -> None:
    weights = make_weights(model.shape)
    tensors, declared = quantise(weights, model.format, model.scale_seed), model.format.config()
    config = weights.config | ({"dtype": "float16"} if model.format.is_f16 else {})
    if model.format.library == "modelopt":
        write_files(folder, config, tensors)
        write_json(folder / "hf_quant_config.json", {"quantization": declared})
    else:
        write_files(folder, config | {"quantization_config": declared}, tensors)


def write_model(folder: Path, shape: AnyShape | Quantised) -> None:
    if isinstance(shape, Quantised):
        write_quantised(folder, shape)
    else:
        weights = make_weights(shape)
        write_files(folder, weights.config, weights.tensors)
    for name in ("tiktoken.model", "chat_template.jinja"):
        shutil.copyfile(DEMO_MODEL / name, folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="harsh")
    args = parser.parse_args()
    write_model(args.folder, SHAPES[args.shape])
