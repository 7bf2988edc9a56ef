"""Gives a harsh model the tensors of a quantised release. Standard library only.

Any bits are a valid matrix, so they are drawn at random and nothing here packs a weight. What they
mean is up to each format's own library, which library_formats.py asks.
"""

import random
import re
import struct
from dataclasses import dataclass
from typing import Any

from troupe_tools.models.model_files import Tensor
from troupe_tools.models.random_tensors import QUANTILES, RandomTensors

E4M3 = [(b & 7) / 512 if b < 8 else (8 + (b & 7)) * 2.0 ** ((b >> 3) - 10) for b in range(127)]
FP8_DEVIATION = E4M3[-1] / QUANTILES[-1]
FP8_BYTES = bytes(
    min(range(127), key=lambda b: abs(E4M3[b] - abs(q) * FP8_DEVIATION)) | (q < 0) << 7
    for q in QUANTILES
)
INT4_DEVIATION = 2.5
NIBBLES = bytes(round(8 + INT4_DEVIATION * q) for q in QUANTILES)
ZEROS = bytes([0, 15, *(6 + i % 5 for i in range(254))])  # GPTQ stores a zero of 0 with a borrow.


@dataclass(frozen=True)
class Format:
    library: str  # transformers, compressed-tensors, modelopt, gptq or awq.
    bits: int
    block: tuple[int, int]  # The rows and columns that share a scale; 0 for all.
    modules: str = "proj$"  # Finds the quantised ones.
    zeros: bool = False

    @property
    def is_f16(self) -> bool:
        return self.library in ("gptq", "awq")

    def config(self) -> dict[str, Any]:
        rows, columns = self.block
        if self.library == "transformers":
            return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}
        if self.library == "modelopt":
            return {
                "quant_algo": "FP8",
                "kv_cache_quant_algo": "FP8",
                "exclude_modules": ["lm_head"],
            }
        common = {"quant_method": self.library, "bits": 4, "group_size": columns}
        if self.library == "gptq":
            return common | {"sym": not self.zeros, "desc_act": False, "checkpoint_format": "gptq"}
        if self.library == "awq":
            return common | {"zero_point": True, "version": "gemm"}
        group: dict[str, Any] = {"targets": [f"re:.*({self.modules})"]}
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        if self.bits == 4:
            int4 = {"type": "int", "num_bits": 4, "symmetric": not self.zeros}
            group["weights"] = int4 | {"strategy": "group", "group_size": columns}
        elif rows == 0:
            group["weights"] = group["input_activations"] = fp8 | {"strategy": "tensor"}
        else:
            by_block = {"strategy": "block", "block_structure": [rows, columns]}
            group["weights"] = fp8 | (by_block if columns else {"strategy": "channel"})
            by = {"strategy": "group", "group_size": 128} if columns else {"strategy": "token"}
            group["input_activations"] = fp8 | by | {"dynamic": True}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if self.bits == 4 else "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }


def floats(dtype: str, shape: list[int], values: list[float]) -> Tensor:
    if dtype == "BF16":
        return dtype, shape, b"".join(struct.pack("<f", value)[2:] for value in values)
    return dtype, shape, struct.pack(f"<{len(values)}{'e' if dtype == 'F16' else 'f'}", *values)


def as_f16(tensor: Tensor) -> Tensor:
    _, shape, data = tensor
    wide = bytearray(2 * len(data))
    wide[2::4], wide[3::4] = data[::2], data[1::2]
    return floats("F16", shape, list(struct.unpack(f"<{len(data) // 2}f", wide)))


class Quantiser:
    def __init__(self, format: Format, scale_seed: int) -> None:
        self.format = format
        self.rng = random.Random(2)
        self.scale_rng = random.Random(scale_seed)

    def scales(self, dtype: str, shape: list[int], count: int, usual: float) -> Tensor:
        """They differ enough that a scale in the wrong place shows."""
        picks = self.scale_rng.randbytes(count)
        return floats(dtype, shape, [usual * (0.5 + pick / 256) for pick in picks])

    def words(self, rows: int, columns: int, nibbles: bytes, less: int = 0) -> Tensor:
        count = rows * columns
        low, high = (
            int.from_bytes(self.rng.randbytes(4 * count).translate(nibbles)) for _ in range(2)
        )
        words = struct.unpack(f"<{count}I", (low | high << 4).to_bytes(4 * count))
        return (
            "I32",
            [rows, columns],
            struct.pack(f"<{count}I", *((w - less) % 2**32 for w in words)),
        )

    def module(self, rows: int, columns: int, deviation: float) -> dict[str, Tensor]:
        library, (high, wide) = self.format.library, self.format.block
        down, across = -(-rows // (high or rows)), -(-columns // (wide or columns))
        if self.format.bits == 8:
            data = self.rng.randbytes(rows * columns).translate(FP8_BYTES)
            tensors: dict[str, Tensor] = {"weight": ("F8_E4M3", [rows, columns], data)}
            name = "weight_scale_inv" if library == "transformers" else "weight_scale"
            dtype, single = ("F32", []) if library == "modelopt" else ("BF16", [1])
            shape = [down, across] if high else single
            tensors[name] = self.scales(dtype, shape, down * across, deviation / FP8_DEVIATION)
            return tensors | ({} if high else {"input_scale": floats(dtype, single, [0.05])})

        count, usual = rows * across, deviation / INT4_DEVIATION / 1.2
        if library == "compressed-tensors":
            return {
                "weight_packed": self.words(rows, columns // 8, NIBBLES),
                "weight_scale": self.scales("BF16", [rows, across], count, usual),
                "weight_shape": ("I64", [2], struct.pack("<2q", rows, columns)),
            } | (
                {"weight_zero_point": self.words(rows // 8, across, ZEROS)}
                if self.format.zeros
                else {}
            )
        tensors = {"scales": self.scales("F16", [across, rows], count, usual)}
        zeros = ZEROS if self.format.zeros else bytes([8] * 256)
        if library == "awq":
            tensors["qweight"] = self.words(columns, rows // 8, NIBBLES)
            return tensors | {"qzeros": self.words(across, rows // 8, zeros)}
        groups = struct.pack(f"<{columns}i", *(column // wide for column in range(columns)))
        return tensors | {
            "qweight": self.words(columns // 8, rows, NIBBLES),
            "qzeros": self.words(across, rows // 8, zeros, less=0x11111111),
            "g_idx": ("I32", [columns], groups),
        }


def quantise(weights: RandomTensors, format: Format, scale_seed: int) -> dict[str, Tensor]:
    quantiser = Quantiser(format, scale_seed)
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights.tensors.items():
        module = name.removesuffix(".weight")
        if module in weights.deviations and re.search(format.modules, module):
            rows, columns = tensor[1]
            own = quantiser.module(rows, columns, weights.deviations[module])
            if format.library == "modelopt" and module.endswith(("k_proj", "v_proj")):
                own[f"{module[-6]}_scale"] = floats("F32", [], [1.0])  # For an FP8 cache.
            tensors |= {f"{module}.{suffix}": stored for suffix, stored in own.items()}
        else:
            tensors[name] = as_f16(tensor) if format.is_f16 and tensor[0] == "BF16" else tensor
    return tensors
