"""Writes a random model on which mistakes show. Standard library only.

In Kimi-Linear's, each KDA head mixes channels that remember thousands of tokens with channels whose
log-decay reaches the thousands in one token, as in the released weights. A wrong state lingers, and
an unsafe exponent overflows. The bytes are the same on every machine.
"""

import argparse
import math
import shutil
from pathlib import Path

from troupe_tools import DEMO_MODEL, ROOT
from troupe_tools.models.harsh_dense import DENSE_SHAPES, DenseShape, DenseWeights
from troupe_tools.models.model_files import Shape, make_config, write_files
from troupe_tools.models.random_tensors import RandomTensors

SHAPES: dict[str, Shape | DenseShape] = {
    "harsh": Shape("KKMKM", hidden=256, kda_heads=4, mla_heads=4, experts=8, top_k=2),
    "harsh-odd": Shape("KKMKM", hidden=320, kda_heads=3, mla_heads=6, experts=12, top_k=3),
    "harsh-lopsided": Shape("MKKM", hidden=200, kda_heads=1, mla_heads=20, experts=5, top_k=1),
    **DENSE_SHAPES,
}
DENSE_PARTS = ("gate_proj", "up_proj", "down_proj")
DECAY_RATES = (0.5, 8.0, 200.0, 2.0)
DECAY_BIASES = (-12.0, -10.0, -9.0, -8.0, -6.0, -3.0, 0.0, 10.0)


def record_path(name: str) -> Path:
    """Where transformers' log-probabilities for one of SHAPES, or for a real model, are kept."""
    return ROOT / f"tests/e2e/records/{name}.json"


class KimiWeights(RandomTensors):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.config = make_config(shape)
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


def write_model(folder: Path, shape: Shape | DenseShape) -> None:
    weights = KimiWeights(shape) if isinstance(shape, Shape) else DenseWeights(shape)
    write_files(folder, weights.config, weights.tensors)
    for name in ("tiktoken.model", "chat_template.jinja"):
        shutil.copyfile(DEMO_MODEL / name, folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="harsh")
    args = parser.parse_args()
    write_model(args.folder, SHAPES[args.shape])
