"""Records what transformers (5.17 or later) computes for a harsh or a real model.

The reference is float32 with the token-by-token delta rule. transformers' own bfloat16 error is
recorded beside it, as the yardstick for other bfloat16 implementations. A quantised model is
what its format's library makes of it. If it is in FP8, a second yardstick also rounds the inputs of
its matrices to FP8.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_next import modeling_qwen3_next

from troupe_tools import ROOT
from troupe_tools.models import harsh, harsh_formats, library_formats
from troupe_tools.models.model_files import RANKS, write_files


def random_tokens() -> Iterator[int]:
    rng = random.Random(1)
    while True:
        yield rng.randrange(RANKS)


def text_tokens(model: str) -> Iterator[int]:
    """This project's manual: prose, tables and code."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for page in sorted((ROOT / "docs").glob("*.md"), reverse=True):
        yield from tokenizer.encode(page.read_text())


def make_sequences(tokens: Iterator[int], short: bool) -> dict[str, list[int]]:
    def fresh(count: int) -> list[int]:
        return list(islice(tokens, count))

    long = fresh(1000 if short else 3000)
    if short:
        return {"long": long, "fork390": long[:390] + fresh(250)}
    return {
        "long": long,
        "fork390": long[:390] + fresh(250),
        "fork1500": long[:1500] + fresh(300),
        "other": fresh(700),
    }


def load(folder: str, dtype: torch.dtype) -> torch.nn.Module:
    declared = getattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config", {})
    in_mxfp4 = declared.get("quant_method") == "mxfp4"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **({"quantization_config": transformers.Mxfp4Config(dequantize=True)} if in_mxfp4 else {}),
    )
    for name, parameter in model.named_parameters():
        if in_mxfp4 and name.endswith("_proj"):
            # They always come as bfloat16, and in an order in which a CPU multiplies very slowly.
            parameter.data = parameter.data.to(dtype).mT.contiguous().mT
    if any(report.values()):
        raise SystemExit(f"transformers did not load the model cleanly: {report}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def logprobs(model: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    """Entry i is the log-probability of token i + 1."""
    tokens = torch.tensor(ids, device=model.device)
    with torch.inference_mode():
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


class RoundInputs(torch.overrides.TorchFunctionMode):
    """Rounds the inputs of some matrices to FP8, with a scale for each token and `group` inputs."""

    def __init__(self, weights: Iterable[torch.Tensor], group: int) -> None:
        super().__init__()
        self.marks = {self.mark(weight) for weight in weights}
        self.group = group

    @staticmethod
    def mark(weight: torch.Tensor) -> tuple[float, ...]:
        """transformers renames and stacks matrices, so they are known by their first values."""
        return tuple(weight[0, :16].bfloat16().tolist())

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and self.mark(args[1]) in self.marks:
            groups = args[0].float().unflatten(-1, (-1, self.group or args[0].shape[-1]))
            scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
            rounded = (groups / scales).to(torch.float8_e4m3fn).float() * scales
            args = (rounded.flatten(-2).to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


def summary(differences: list[torch.Tensor]) -> dict[str, float]:
    errors = torch.cat(differences)
    return {
        "median": errors.median().item(),
        "mean": errors.mean().item(),
        "max": errors.max().item(),
    }


def use_recurrent_rules() -> None:
    torch.backends.cudnn.allow_tf32 = False
    kimi.chunk_kimi_delta_attention = kimi.recurrent_kimi_delta_attention
    for qwen in (modeling_qwen3_5, modeling_qwen3_5_moe, modeling_qwen3_next):
        qwen.torch_chunk_gated_delta_rule = qwen.torch_recurrent_gated_delta_rule


def record(
    folder: str, id_lists: dict[str, list[int]], fp8: RoundInputs | None = None
) -> dict[str, object]:
    use_recurrent_rules()
    exact, rounded = load(folder, torch.float32), load(folder, torch.bfloat16)
    sequences, differences, fp8_differences = {}, [], []
    for name, ids in id_lists.items():
        scores = logprobs(exact, ids)
        differences.append((logprobs(rounded, ids) - scores).abs())
        if fp8:
            with fp8:
                fp8_differences.append((logprobs(rounded, ids) - scores).abs())
        sequences[name] = {"ids": ids, "logprobs": [None, *(round(x, 5) for x in scores.tolist())]}
    return {
        "source": f"transformers {transformers.__version__}, float32",
        "bf16_error": summary(differences),
        **({"fp8_error": summary(fp8_differences)} if fp8 else {}),
        "sequences": sequences,
    }


def record_quantised(folder: Path, model: harsh.Quantised) -> dict[str, object]:
    base = harsh.make_weights(model.shape)
    stored = harsh_formats.quantise(base, model.format, model.scale_seed)
    weights = library_formats.dequantise(stored, model.format)
    tensors = {name: stored[name] for name in base.tensors if name in stored} | {
        f"{module}.weight": ("F32", list(weight.shape), library_formats.as_bytes(weight))
        for module, weight in weights.items()
    }
    write_files(folder, base.config, tensors)
    fp8 = RoundInputs(weights.values(), model.format.block[1]) if model.format.bits == 8 else None
    return record(str(folder), make_sequences(random_tokens(), short=True), fp8)


def config_as_saved(folder: Path) -> object:
    """transformers' spelling of config.json. It must save the tensors just as they are."""
    config = json.loads((folder / "config.json").read_text())
    if "quantization_config" in config:  # It writes MXFP4 only with Triton, on a GPU.
        transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder / "saved")
    else:
        load(str(folder), torch.float32).save_pretrained(folder / "saved")
        given, saved = (
            {name: tensor for path in paths for name, tensor in load_file(path).items()}
            for paths in (folder.glob("*.safetensors"), folder.glob("saved/*.safetensors"))
        )
        if given.keys() != saved.keys() or not all(
            torch.equal(tensor.float(), saved[name]) for name, tensor in given.items()
        ):
            raise SystemExit(f"transformers saves other tensors: {given.keys() ^ saved.keys()}")
    return json.loads((folder / "saved/config.json").read_text())


def record_harsh(name: str) -> dict[str, object]:
    shape = harsh.SHAPES[name]
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(shape, harsh.Quantised):
            return record_quantised(Path(folder), shape)
        harsh.write_model(Path(folder), shape)
        result = record(folder, make_sequences(random_tokens(), short=name in harsh.VARIANTS))
        if isinstance(shape, dict):
            result["saved_config"] = config_as_saved(Path(folder))
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help=f"{', '.join(harsh.SHAPES)}, or org/name on the hub"
    )
    for model in parser.parse_args().models:
        if model in harsh.SHAPES:
            result = record_harsh(model)
        else:
            result = record(model, make_sequences(text_tokens(model), short=False))
        path = harsh.record_path(Path(model).name)
        path.write_text(json.dumps(result, separators=(",", ":")) + "\n")
        print(path, result["bf16_error"], result.get("fp8_error", ""))


if __name__ == "__main__":
    main()
