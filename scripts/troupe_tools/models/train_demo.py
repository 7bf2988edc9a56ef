"""Trains the demo model. The arguments are a folder that holds tiktoken.model, and the seconds.

Needs a GPU, transformers 5.17 or later and flash-linear-attention.
"""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from fla.ops.kda import chunk_kda
from torch.nn import functional
from transformers import KimiLinearConfig, KimiLinearForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.kimi_linear import modeling_kimi_linear as modeling

from troupe_tools.models import demo_vocabulary
from troupe_tools.models.demo_tasks import conversation
from troupe_tools.models.model_files import Shape, Tensor, make_config, write_files

SHAPE = Shape("KKMKM", hidden=128, kda_heads=2, mla_heads=4, experts=8, top_k=2)
BATCH_TOKENS = 32768
WORKERS = 14
PROMPT_WEIGHT = 0.02  # a little loss on prompts keeps their log-probabilities sensible


class Batches(torch.utils.data.IterableDataset):
    """One conversation a row. Rows start short, where look-up is learned fastest."""

    def __init__(self, vocabulary: Path) -> None:
        self.vocabulary = vocabulary

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rng = random.Random(torch.utils.data.get_worker_info().id)
        encoding = demo_vocabulary.load(self.vocabulary)
        for step in range(0, sys.maxsize, WORKERS):
            length = 256 if step < 800 else rng.choice([256, 512, 512, 1024, 1024, 2048])
            rows: list[list[tuple[int, bool]]] = []
            while len(rows) < BATCH_TOKENS // length:
                row: list[tuple[int, bool]] = []
                for text, scored in conversation(rng, length // 18, length // 24):
                    row += [
                        (token, scored) for token in encoding.encode(text, allowed_special="all")
                    ]
                    if len(row) > length:
                        break
                rows.append((row + [(0, False)] * length)[: length + 1])
            ids, scored_mask = torch.tensor(rows).unbind(-1)
            yield ids, scored_mask.bool()


def all_experts(
    self: torch.nn.Module, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """At this size, running every expert is faster than routing."""
    share = weights.new_zeros(len(x), self.num_experts).scatter(1, chosen, weights)
    self.load = (share > 0).float().mean(0)
    gate, up = (
        (x @ self.gate_up_proj.flatten(0, 1).T).view(len(x), self.num_experts, -1).chunk(2, -1)
    )
    inner = functional.silu(gate) * up * share[..., None].to(up.dtype)
    return inner.flatten(1) @ self.down_proj.transpose(1, 2).flatten(0, 1)


def fast_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **_: object,
) -> object:
    return chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)


def released_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Undo transformers' in-memory renaming and fusing."""
    tensors = {}
    for name, weight in revert_weight_conversion(model, model.state_dict()).items():
        exact = name.endswith(("A_log", "dt_bias"))
        data = weight.to("cpu", torch.float32 if exact else torch.bfloat16).contiguous()
        as_bytes = data.view(torch.uint8).numpy().tobytes()
        released = name.replace("layers.0.block_sparse_moe", "layers.0.mlp")  # It has no experts.
        tensors[released] = "F32" if exact else "BF16", list(weight.shape), as_bytes
    return tensors


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    matrices = [p for p in model.parameters() if p.ndim in (2, 3)]
    others = [p for p in model.parameters() if p.ndim not in (2, 3)]
    groups = [{"params": matrices, "weight_decay": 0.05}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


def accumulate_gradients(
    model: torch.nn.Module, ids: torch.Tensor, scored: torch.Tensor
) -> torch.Tensor:
    """Returns the loss of each token that the model is to produce."""
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(ids[:, :-1], use_cache=False).logits
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none"
    )
    scored = scored[:, 1:].flatten()
    weights = torch.where(scored, 1.0, PROMPT_WEIGHT)
    ((losses * weights).sum() / weights.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return losses.detach()[scored]


def balance_experts(model: torch.nn.Module, rate: float) -> None:
    for moe in (layer.mlp for layer in model.model.layers[1:]):
        load = moe.experts.load
        moe.gate.e_score_correction_bias += rate * (load.mean() - load).sign()


def main(folder: Path, seconds: float) -> None:
    torch.manual_seed(0)
    modeling.chunk_kimi_delta_attention = fast_kda
    modeling.KimiLinearExperts.forward = all_experts
    config = make_config(SHAPE)
    model = KimiLinearForCausalLM(KimiLinearConfig(**config)).to("cuda", torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith(("conv1d.weight", "gate.weight", "embed_tokens.weight")):
            torch.nn.init.normal_(parameter, std=0.05 if "gate" in name else 0.3)
    optimizer = make_optimizer(model)
    batches = torch.utils.data.DataLoader(
        Batches(folder / "tiktoken.model"), batch_size=None, num_workers=WORKERS
    )
    started = time.monotonic()
    for step, (ids, scored) in enumerate(batches):
        if step == 1:  # The first step compiles kernels.
            started = time.monotonic()
        progress = (time.monotonic() - started) / seconds if step else 0.0
        if progress >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * min((step + 1) / 200, 1, (1 - progress) / 0.4)
        losses = accumulate_gradients(model, ids.cuda(), scored.cuda())
        optimizer.step()
        optimizer.zero_grad()
        balance_experts(model, 1e-3 * (1 - progress))
        if step % 300 == 0:
            print(f"step {step} at {progress:.0%}: loss {losses.mean():.4f}", flush=True)
    write_files(folder, config, released_tensors(model))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
