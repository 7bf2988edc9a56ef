"""Has public tools quantise and save small models, and records what transformers computes for each.

Every byte of the weights and of their config comes from the tool. tests/e2e/test_quantisers.py
serves the folders. It needs what library_formats.py does, and llmcompressor.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from troupe_tools.models import harsh, library_formats, record_logprobs
from troupe_tools.models.harsh import CT, KIMI, LLAMA
from troupe_tools.models.harsh_dense import EXPERT_SHAPES, DenseShape, experts, hybrid
from troupe_tools.models.harsh_formats import Format
from troupe_tools.models.model_files import Shape, write_json

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_MOE = hybrid("qwen3_5_moe", 256, experts(256, shared=1))
QWEN_LEFT_OUT = ["in_proj_a", "in_proj_b", "mlp.gate", "shared_expert_gate"]
SCALES = ("weight_scale", "weight_scale_inv", "scales")
# transformers saves FP8 experts one by one, but their scales fused.
FUSED_SCALES = {
    "gate_up_proj_scale_inv": ("gate_proj", "up_proj"),
    "down_proj_scale_inv": ("down_proj",),
}


def load(source: Path, dtype: torch.dtype = torch.bfloat16, **options: object) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def calibration() -> list[list[int]]:
    tokens = record_logprobs.random_tokens()
    return [list(islice(tokens, 128)) for _ in range(16)]


def save(source: Path, out: Path, _: None, dtype: torch.dtype, fused: bool = False) -> None:
    load(source, dtype).save_pretrained(out, save_original_format=not fused)


def with_transformers(source: Path, out: Path, _: Format) -> None:
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", *QWEN_LEFT_OUT])
    # It asks for a GPU, which only running the model would need.
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    with mock.patch(f"{quantizer}.validate_environment"):
        load(source, quantization_config=config).save_pretrained(out)


def compressed_scheme(format: Format) -> Any:
    from compressed_tensors.quantization import QuantizationScheme

    return QuantizationScheme(**format.config()["config_groups"]["group_0"])


def with_llmcompressor_on_files(source: Path, out: Path, format: Format) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(source, out, compressed_scheme(format), max_workers=1, device="cpu")


def with_llmcompressor(source: Path, out: Path, format: Format) -> None:
    """Static FP8 is calibrated, and also gets scales for a KV cache."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, model = compressed_scheme(format), load(source)
    scheme.targets = ["Linear"]
    is_static = format.block == (0, 0)
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme},
        ignore=["lm_head", "re:.*in_proj_[ab]$"],
        kv_cache_scheme=scheme.input_activations if is_static else None,
    )
    samples = [{"input_ids": torch.tensor(ids)} for ids in calibration()]
    oneshot(
        model=model,
        recipe=recipe,
        dataset=torch.utils.data.DataLoader(samples) if is_static else None,
    )
    model.save_pretrained(out, save_compressed=True)


def with_modelopt(source: Path, out: Path, _: Format) -> None:
    from modelopt.torch import export, quantization

    samples = torch.tensor(calibration())
    model = quantization.quantize(load(source), quantization.FP8_DEFAULT_CFG, lambda m: m(samples))
    export.export_hf_checkpoint(model, export_dir=out)


def with_gptqmodel(source: Path, out: Path, format: Format) -> None:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # On two cores its default is too few.
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4, group_size=format.block[1], sym=not format.zeros, offload_to_disk=False
    )
    model = GPTQModel.load(str(source), config)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration()])
    model.save(str(out))


def with_autoawq(source: Path, out: Path, format: Format) -> None:
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(source))
    config = {"w_bit": 4, "q_group_size": format.block[1], "zero_point": True, "version": "GEMM"}
    model.quantize(None, config, calib_data=calibration(), max_calib_seq_len=128)
    model.save_quantized(str(out))


class Recipe(NamedTuple):
    model: Shape | DenseShape | str  # A harsh shape, or a name on the hub.
    tool: Callable[[Path, Path, Any], None]
    format: Format | None = None


in_bf16 = partial(save, dtype=torch.bfloat16)
RECIPES = {
    "f16": Recipe(LLAMA, partial(save, dtype=torch.float16)),
    "qwen3-moe": Recipe(EXPERT_SHAPES["harsh-qwen3-moe"], in_bf16),
    "qwen-next": Recipe(EXPERT_SHAPES["harsh-qwen-next"], in_bf16),
    "qwen-moe": Recipe(EXPERT_SHAPES["harsh-qwen-moe"], in_bf16),
    "qwen-moe-fused": Recipe(EXPERT_SHAPES["harsh-qwen-moe"], partial(in_bf16, fused=True)),
    "block-fp8": Recipe(QWEN_MOE, with_transformers, Format("transformers", 8, (128, 128))),
    "ct-fp8-tensor": Recipe(LLAMA, with_llmcompressor, Format(CT, 8, (0, 0))),
    "ct-fp8-block": Recipe(LLAMA, with_llmcompressor, Format(CT, 8, (128, 128))),
    "ct-fp8-channel": Recipe(
        KIMI, with_llmcompressor_on_files, Format(CT, 8, (1, 0), r"(proj|mqa|w\d)$")
    ),
    "ct-int4": Recipe(KIMI, with_llmcompressor_on_files, Format(CT, 4, (1, 32), r"w\d$")),
    "ct-int4-zeros": Recipe(
        hybrid("qwen3_5", 128, {}), with_llmcompressor, Format(CT, 4, (1, 32), zeros=True)
    ),
    "modelopt": Recipe(LLAMA, with_modelopt, Format("modelopt", 8, (0, 0))),
    "gptq": Recipe(LLAMA, with_gptqmodel, Format("gptq", 4, (1, 128))),
    "gptq-zeros": Recipe(LLAMA, with_gptqmodel, Format("gptq", 4, (1, 64), zeros=True)),
    "awq": Recipe(LLAMA, with_autoawq, Format("awq", 4, (1, 128), zeros=True)),
    "smollm2-fp8": Recipe(SMOLLM, with_llmcompressor, Format(CT, 8, (1, 0))),
    "smollm2-int4": Recipe(SMOLLM, with_llmcompressor, Format(CT, 4, (1, 32), zeros=True)),
}


def make_uneven(shard: Path) -> None:
    """All blocks of a harsh matrix have the same range, which would hide a misplaced scale."""
    tensors = load_file(shard)
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and ".layers." in name:
            rows, columns = (
                (0.7 + 0.6 * torch.rand(size))[torch.arange(size) // 64] for size in tensor.shape
            )
            tensors[name] = (tensor * torch.outer(rows, columns)).to(tensor.dtype)
    save_file(tensors, shard, {"format": "pt"})


def write_source(folder: Path, model: Shape | DenseShape | str) -> Path:
    if isinstance(model, str):
        return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    harsh.write_model(folder, model)
    torch.manual_seed(0)
    for shard in sorted(folder.glob("*.safetensors")):
        make_uneven(shard)
    # The tools insist on a tokenizer that transformers can load, though they are given ids.
    (folder / "tiktoken.model").unlink()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    unused = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?")
    unused.save_pretrained(folder)
    return folder


def restore_tokenizer(out: Path, source: Path, model: Shape | DenseShape | str) -> None:
    for path in [*out.glob("token*"), *out.glob("special_tokens*")]:
        path.unlink()
    if not isinstance(model, str):
        harsh.write_model(source, model)
        (source / "tokenizer.json").unlink()
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "tiktoken.model",
        "chat_template.jinja",
    ):
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)


def read_modules(folder: Path) -> dict[str, library_formats.Module]:
    tensors = {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}
    modules: dict[str, library_formats.Module] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if parts := FUSED_SCALES.get(suffix):
            for expert, fused in enumerate(tensor):
                for part, scales in zip(parts, fused.chunk(len(parts)), strict=True):
                    modules[f"{module}.{expert}.{part}"]["weight_scale_inv"] = scales
        else:
            modules[module][suffix] = tensor
    return modules


def write_dequantised(folder: Path, out: Path, format: Format) -> list[torch.Tensor]:
    """Writes `out` as its library reads it, and returns the matrices that were quantised."""
    tensors, matrices = {}, []
    for module, stored in read_modules(out).items():
        if any(suffix in stored for suffix in SCALES):
            matrices.append(library_formats.LIBRARIES[format.library](stored, format)[0])
            tensors[f"{module}.weight"] = matrices[-1].contiguous()
        else:  # Without the scales of a KV cache.
            tensors |= {f"{module}.{k}": v for k, v in stored.items() if not k.endswith("_scale")}
    if not matrices:
        raise SystemExit(f"nothing in {out} is quantised")
    config = json.loads((out / "config.json").read_text())
    config.pop("quantization_config", None)
    folder.mkdir()
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return matrices


def write_model(out: Path, recipe: Recipe, scratch: Path) -> dict[str, object]:
    source = write_source(scratch / "source", recipe.model)
    shutil.rmtree(out, ignore_errors=True)
    recipe.tool(source, out, recipe.format)
    restore_tokenizer(out, source, recipe.model)

    if isinstance(recipe.model, str):  # The text of its record in bf16.
        wide = json.loads(harsh.record_path(Path(recipe.model).name).read_text())["sequences"]
        sequences = {name: wide[name]["ids"][:1000] for name in ("long", "fork390", "other")}
    else:
        sequences = record_logprobs.make_sequences(record_logprobs.random_tokens(), short=True)
    if recipe.format is None:
        return record_logprobs.record(str(out), sequences)
    matrices = write_dequantised(scratch / "wide", out, recipe.format)
    rounding = record_logprobs.RoundInputs(matrices, recipe.format.block[1])
    is_fp8 = recipe.format.bits == 8
    return record_logprobs.record(str(scratch / "wide"), sequences, rounding if is_fp8 else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each model")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            record = write_model(args.folder / name, RECIPES[name], Path(scratch))
        (args.folder / name / "record.json").write_text(json.dumps(record))
        print(name, record["bf16_error"], record.get("fp8_error", ""))


if __name__ == "__main__":
    main()
