"""Records what transformers (5.17 or later) computes for a harsh or a real model.

The reference is float32 with the token-by-token delta rule. transformers' own bfloat16 error is
recorded beside it, as the yardstick for other bfloat16 implementations.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
import transformers
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from troupe_tools import ROOT
from troupe_tools.models import harsh
from troupe_tools.models.model_files import RANKS


def random_tokens() -> Iterator[int]:
    rng = random.Random(1)
    while True:
        yield rng.randrange(RANKS)


def text_tokens(model: str) -> Iterator[int]:
    """This project's manual: prose, tables and code."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for page in sorted((ROOT / "docs").glob("*.md"), reverse=True):
        yield from tokenizer.encode(page.read_text())


def make_sequences(tokens: Iterator[int]) -> dict[str, list[int]]:
    def fresh(count: int) -> list[int]:
        return list(islice(tokens, count))

    long = fresh(3000)
    return {
        "long": long,
        "fork390": long[:390] + fresh(250),
        "fork1500": long[:1500] + fresh(300),
        "other": fresh(700),
    }


def load(folder: str, dtype: torch.dtype) -> torch.nn.Module:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"transformers did not load the model cleanly: {report}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def logprobs(model: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    """Entry i is the log-probability of token i + 1."""
    tokens = torch.tensor(ids, device=model.device)
    with torch.inference_mode():
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def record(folder: str, tokens: Iterator[int]) -> dict[str, object]:
    torch.backends.cudnn.allow_tf32 = False
    kimi.chunk_kimi_delta_attention = kimi.recurrent_kimi_delta_attention
    qwen.torch_chunk_gated_delta_rule = qwen.torch_recurrent_gated_delta_rule
    exact, rounded = load(folder, torch.float32), load(folder, torch.bfloat16)
    sequences, differences = {}, []
    for name, ids in make_sequences(tokens).items():
        scores = logprobs(exact, ids)
        differences.append((logprobs(rounded, ids) - scores).abs())
        sequences[name] = {"ids": ids, "logprobs": [None, *(round(x, 5) for x in scores.tolist())]}
    errors = torch.cat(differences)
    return {
        "source": f"transformers {transformers.__version__}, float32",
        "bf16_error": {
            "median": errors.median().item(),
            "mean": errors.mean().item(),
            "max": errors.max().item(),
        },
        "sequences": sequences,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(harsh.SHAPES)}, or org/name on the hub")
    model = parser.parse_args().model
    if model in harsh.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            harsh.write_model(Path(folder), harsh.SHAPES[model])
            result = record(folder, random_tokens())
    else:
        result = record(model, text_tokens(model))
    name = Path(model).name
    harsh.record_path(name).write_text(json.dumps(result, separators=(",", ":")) + "\n")
    print(harsh.record_path(name), result["bf16_error"])


if __name__ == "__main__":
    main()
