"""Times the load of a full-size model from the page cache, and weighs it on the device.

The model is random, in the layout of Kimi-Linear-48B with INT4 experts. It takes 31 GB of the
folder's disk, and as much free memory. Any flag that is not listed here goes to the server.
"""

import argparse
import json
import math
import re
import shutil
import time
from functools import cache
from pathlib import Path

from troupe_tools import DEMO_MODEL, ROOT
from troupe_tools.cli import ToolError, positive, start_server
from troupe_tools.models.harsh import CT, KimiWeights
from troupe_tools.models.harsh_formats import Format, Quantiser
from troupe_tools.models.model_files import Shape, Tensor, write_files
from troupe_tools.models.random_tensors import RandomTensors

PRESET = ROOT / "config/models/kimi-linear-48b-int4/config.json"
FORMAT = Format(CT, 4, (1, 32), r"w\d$")
LOADED = re.compile(r"loaded ([\d.]+) ([KMG])iB of weights in ([\d.]+) s")
PATTERN_VALUES = 1_000_003


@cache
def repeated_normal(shape: tuple[int, ...], std: float, mean: float) -> Tensor:
    count, drawn = math.prod(shape), RandomTensors()
    drawn.normal("pattern", [min(count, PATTERN_VALUES)], std, mean)
    pattern = drawn.tensors["pattern"][2]
    return "BF16", list(shape), (pattern * math.ceil(count / PATTERN_VALUES))[: 2 * count]


@cache
def repeated_module(rows: int, columns: int, deviation: float) -> dict[str, Tensor]:
    return Quantiser(FORMAT, scale_seed=0).module(rows, columns, deviation)


class RepeatedWeights(KimiWeights):
    """Tensors of one shape have the same bytes, since drawing them all would take minutes."""

    def normal(self, name: str, shape: list[int], std: float, mean: float = 0.0) -> None:
        self.tensors[name] = repeated_normal(tuple(shape), std, mean)

    def linear(self, name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        if re.search(FORMAT.modules, name):
            module = repeated_module(rows, columns, gain / math.sqrt(columns))
            self.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in module.items()}
        else:
            super().linear(name, rows, columns, gain)


def write_model(folder: Path, experts: int) -> None:
    config = json.loads(PRESET.read_text()) | {"num_experts": experts}
    kda = config["linear_attn_config"]
    numbers = range(1, config["num_hidden_layers"] + 1)
    shape = Shape(
        layers="".join("K" if number in kda["kda_layers"] else "M" for number in numbers),
        hidden=config["hidden_size"],
        kda_heads=kda["num_heads"],
        mla_heads=config["num_attention_heads"],
        experts=experts,
        top_k=config["num_experts_per_token"],
    )
    write_files(folder, config, RepeatedWeights(shape, config).tensors, shards=8)
    for name in ("tiktoken.model", "chat_template.jinja"):
        shutil.copyfile(DEMO_MODEL / name, folder / name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", type=Path, help="the model is written there, unless the folder exists")
    add("--experts", type=positive, default=256, help="fewer make a smaller model")
    add("--repeats", type=positive, default=3, help="starts to time")
    args, flags = parser.parse_known_args()
    if not args.folder.exists():
        write_model(args.folder, args.experts)
    stored = sum(path.stat().st_size for path in args.folder.glob("*.safetensors"))
    print(f"{stored / 1e9:.2f} GB in the files", flush=True)

    for _ in range(args.repeats):
        began = time.monotonic()
        with start_server("--model-path", args.folder, "--show-progress", *flags) as server:
            ready = time.monotonic() - began
            server.generate(list(range(200)), 4)  # It fails if the logits are not finite.
            if not (loaded := LOADED.search(server.log())):
                raise ToolError("the server's log does not report the load")
            device = server.get("/model_info")["device_name"]
        size, seconds = float(loaded[1]) * 1024 ** " KMG".index(loaded[2]), float(loaded[3])
        print(
            f"{device}: loaded in {seconds:.2f} s, {stored / seconds / 1e9:.1f} GB/s; "
            f"{size / stored:.3f} times the files' size; ready after {ready:.1f} s",
            flush=True,
        )
    return 0
