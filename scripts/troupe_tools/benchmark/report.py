"""The table of results, beside their floors and targets on one H200."""

from typing import NamedTuple

from troupe_tools.benchmark.tiers import restored_name
from troupe_tools.benchmark.workloads import Result, decode_name, first_token_name
from troupe_tools.client import Json

H200_BYTES_PER_MS = 4.3e9
H200_FLOPS_PER_MS = 750e9


class Target(NamedTuple):
    ms: float
    # Random weights can route every token alike, and a step then reads a fraction of the bytes.
    fewest_experts: int = 0


def decode_targets(*times: float, fewest_experts: int = 0) -> dict[str, Target]:
    """For 1, 64 and 256 sequences."""
    sizes = zip((1, 64, 256), times, strict=False)
    return {decode_name(n): Target(ms, fewest_experts if n > 1 else 0) for n, ms in sizes}


COLD = first_token_name(0, 8192)
TARGETS = {  # By the presets' folders in config/models.
    "kimi-linear-48b": {
        **decode_targets(2.3, 25, 35, fewest_experts=200),
        COLD: Target(115, fewest_experts=200),
        first_token_name(32768, 17): Target(20),
        restored_name(32768, "host"): Target(26),
        restored_name(32768, "disk"): Target(130),
    },
    "qwen3.5-9b": decode_targets(4.96, 7.65, 15.86),
    "llama-3.1-8b": decode_targets(4.7, 7.32, 15.31),
    "kimi-linear-48b-fp8": decode_targets(1.65, 13, 20, fewest_experts=200)
    | {COLD: Target(80, 200)},
    "kimi-linear-48b-int4": decode_targets(1.8, 9.5, 16.5, fewest_experts=200)
    | {COLD: Target(115, 200)},
    "qwen3.5-27b-fp8": decode_targets(7.6, 14.5) | {COLD: Target(450)},
    "qwen3.5-27b-int4": decode_targets(5.2, 14) | {COLD: Target(750)},
    "qwen3.5-35b-a3b-fp8": decode_targets(2, 11.3, 20.5, fewest_experts=200)
    | {COLD: Target(85, 200)},
    "falcon-h1-7b": decode_targets(4.3, 10.5) | {COLD: Target(230)},
    "nemotron-3-nano-30b-a3b": {decode_name(64): Target(19.2, 120)},  # 80% of the floor's speed.
    # Of a prompt, one token reaches the last of its 24 layers.
    "gpt-oss-20b": decode_targets(1.7, 5.2, fewest_experts=30) | {COLD: Target(110, 29)},
}


def floor_ms(result: Result, model_info: Json) -> float | None:
    """The time for a step's bytes or for its arithmetic, whichever is longer."""
    if not result.step:
        return None
    sequences, cached, new = result.step
    cost, geometry = model_info["step_cost"], model_info["geometry"]
    # A state is read and written, and a token's rows are read or written.
    cache = (cached + new) * geometry["token_bytes"] + 2 * geometry["state_bytes"]
    cache -= cost["unwritten_bytes"] if new == 1 else 0
    weights = cost["weight_bytes"] + result.experts_per_layer * cost["expert_bytes"]
    flops = sequences * new * (cost["token_flops"] + (cached + new / 2) * cost["pair_flops"])
    return float(max((weights + sequences * cache) / H200_BYTES_PER_MS, flops / H200_FLOPS_PER_MS))


def line(work: str, *cells: str) -> str:
    return f"{work:<36}" + "".join(f"{cell:>10}" for cell in cells)


HEADING = line(
    "Work",
    "ms",
    "experts",
    "busy",
    "baseline",
    "experts",
    "speed-up",
    "floor",
    "of floor",
    "target",
)


def row(result: Result, floor: float | None, target: Target | None, baseline: Json) -> str:
    cells = [f"{result.ms:.2f}", f"{result.experts_per_layer:.1f}", f"{result.device_busy:.1%}"]
    if baseline:
        cells += [f"{baseline['ms']:.2f}", f"{baseline['experts_per_layer']:.1f}"]
        cells.append(f"{baseline['ms'] / result.ms:.2f}x")
    else:
        cells += ["-"] * 3
    cells += [f"{floor:.2f}", f"{floor / result.ms:.0%}"] if floor else ["-"] * 2
    cells.append(f"{target.ms:g}" if target else "-")
    notes = [f"{label}: {value:.0f}" for label, value in result.details.items()]
    notes += [f"VOID: {fault}" for fault in result.faults]
    return "\n  ".join([line(result.work, *cells), *notes])
