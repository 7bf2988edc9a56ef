"""Writes small models in the file layout of Kimi-Linear-48B-A3B-Instruct."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Tensor = tuple[str, list[int], bytes]  # safetensors dtype, shape, little-endian data

RANKS = 768  # ordinary tokens; 256 special ids follow, at the released model's offsets
SPECIAL_TOKENS = {
    "[BOS]": RANKS,
    "[EOS]": RANKS + 1,
    "<|im_end|>": RANKS + 2,
    "<|im_user|>": RANKS + 3,
    "<|im_assistant|>": RANKS + 4,
    "[EOT]": RANKS + 9,
    "<|im_system|>": RANKS + 10,
    "<|tool_calls_section_begin|>": RANKS + 11,
    "<|tool_calls_section_end|>": RANKS + 12,
    "<|tool_call_begin|>": RANKS + 13,
    "<|tool_call_argument_begin|>": RANKS + 14,
    "<|tool_call_end|>": RANKS + 15,
    "<|im_middle|>": RANKS + 17,
    "[UNK]": RANKS + 254,
    "[PAD]": RANKS + 255,
}


@dataclass(frozen=True)
class Shape:
    """What varies between the small models. Head sizes are the released model's."""

    layers: str  # One letter a layer: K for KDA, M for MLA.
    hidden: int
    kda_heads: int
    mla_heads: int
    experts: int
    top_k: int


def make_config(shape: Shape) -> dict[str, Any]:
    def numbered(letter: str) -> list[int]:
        return [i + 1 for i, kind in enumerate(shape.layers) if kind == letter]

    return {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": "bfloat16",
        "vocab_size": RANKS + 256,
        "bos_token_id": SPECIAL_TOKENS["[BOS]"],
        "eos_token_id": SPECIAL_TOKENS["<|im_end|>"],
        "pad_token_id": SPECIAL_TOKENS["[PAD]"],
        "model_max_length": 32768,
        "hidden_size": shape.hidden,
        "intermediate_size": 2 * shape.hidden,
        "num_hidden_layers": len(shape.layers),
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "linear_attn_config": {
            "kda_layers": numbered("K"),
            "full_attn_layers": numbered("M"),
            "num_heads": shape.kda_heads,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "num_attention_heads": shape.mla_heads,
        "num_key_value_heads": shape.mla_heads,
        "head_dim": shape.hidden // shape.mla_heads,
        "mla_use_nope": True,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "num_experts": shape.experts,
        "num_experts_per_token": shape.top_k,
        "num_shared_experts": 1,
        "moe_intermediate_size": 128,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "routed_scaling_factor": 2.446,
        "use_grouped_topk": True,
        "num_expert_group": 1,
        "topk_group": 1,
    }


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as shard:
        shard.write(struct.pack("<Q", len(text)) + text)
        shard.writelines(data for _, _, data in tensors.values())


def write_files(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], shards: int = 2
) -> None:
    """Shards and an index. The cuts fall inside layers, as they can in the released files."""
    folder.mkdir(parents=True, exist_ok=True)
    names = list(tensors)
    weight_map: dict[str, str] = {}

    def write(index: int) -> None:
        part = names[index * len(names) // shards : (index + 1) * len(names) // shards]
        shard = f"model-{index + 1:05}-of-{shards:05}.safetensors"
        write_shard(folder / shard, {name: tensors[name] for name in part})
        weight_map.update(dict.fromkeys(part, shard))

    with ThreadPoolExecutor(shards) as pool:
        list(pool.map(write, range(shards)))
    total = sum(len(data) for _, _, data in tensors.values())
    write_json(
        folder / "model.safetensors.index.json",
        {
            "metadata": {"total_size": total},
            "weight_map": {name: weight_map[name] for name in names},
        },
    )
    write_json(folder / "config.json", config)
    write_json(
        folder / "generation_config.json",
        {k: v for k, v in config.items() if k.endswith("_token_id")},
    )
    added = {
        str(i): {"content": text, "special": "tool_call" not in text}
        for text, i in SPECIAL_TOKENS.items()
    }
    roles = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "TikTokenTokenizer", **roles, "added_tokens_decoder": added},
    )
