"""Times decode steps and first tokens through streaming HTTP, on random token ids.

It starts a server on a preset's shapes with random weights, and passes it any flag that is not
listed here; or it measures the server at --url. It exits with 1 if a figure is void.
`benchmark race` and `benchmark compare` set Troupe beside SGLang and vLLM, and have their own help.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from troupe_tools import DEMO_MODEL, ROOT
from troupe_tools.benchmark import drafts, kernel_report, programs, report, tiers, traffic
from troupe_tools.benchmark.plot import plot_decodes
from troupe_tools.benchmark.workloads import ENDLESS_SCHEMA, Result, Workloads, decode_name
from troupe_tools.cli import positive, start_server
from troupe_tools.client import Client, Json

PRESETS = sorted(path.name for path in (ROOT / "config/models").iterdir() if path != DEMO_MODEL)
BASELINE_PRESET = "kimi-linear-48b"
USUAL_KINDS = ("decode", "cold", "cached")
KINDS = (*USUAL_KINDS, "fresh", "long", "host", "disk", "agents", "drafted", "rewrite")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--preset", choices=PRESETS, default=BASELINE_PRESET, help="the shapes to time")
    add("--url", help="a running server that has no other load")
    add("--only", nargs="+", choices=KINDS, default=USUAL_KINDS, help="the kinds of work to time")
    add("--kernels", action="store_true", help="also time each CUDA kernel at the 48B shapes")
    add("--baseline", action="store_true", help="--kernels, and stock libraries on the same work")
    add("--sequences", nargs="+", type=positive, default=[1, 64, 256], help="decode batch sizes")
    add("--context", type=positive, default=1024, help="prompt tokens of a decoding sequence")
    add("--steps", type=positive, help="decode steps to time (40 to 256, by the batch size)")
    add("--cold-tokens", type=positive, default=8192)
    add("--cached-tokens", type=positive, default=32768)
    add("--new-tokens", type=positive, default=17, help="tokens after the cached ones")
    add("--fresh-requests", type=positive, default=512, help="requests that never hit")
    add("--long-tokens", type=positive, default=262144, help="a prompt beside decoding streams")
    add("--message", default=drafts.REWRITE, help="what a model is asked to rewrite, and how")
    add("--repeats", type=positive, default=5, help="first tokens to take the median of")
    add("--temperature", type=float, default=0.0)
    add("--top-p", type=float, default=1.0)
    add("--schema", action="store_true", help="put a JSON schema on every request")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--plot", type=Path, metavar="FILE", help="draw the decodes' latency against throughput")
    args, server_flags = parser.parse_known_args()
    if args.url and server_flags:
        parser.error(f"with --url no server is started, so {server_flags[0]} has no meaning")
    if args.url and "disk" in args.only:
        parser.error("--only disk restarts the server, which it cannot do with --url")
    if args.baseline:
        programs.require_packages("--baseline", {"torch": "torch", "fla": "flash-linear-attention"})
    if args.plot:
        programs.require_packages("--plot", {"matplotlib": "matplotlib"})
    return args, server_flags


def measure(work: Workloads, args: argparse.Namespace) -> Iterator[Result]:
    if "decode" in args.only:
        for sequences in args.sequences:
            yield work.decode(sequences, args.context, args.steps or max(40, 256 // sequences))
    if "cold" in args.only:
        yield work.first_token(0, args.cold_tokens, args.repeats)
    if "cached" in args.only:
        yield work.first_token(args.cached_tokens, args.new_tokens, args.repeats)
    if "fresh" in args.only:
        yield traffic.fresh_traffic(work, args.fresh_requests, args.context)
    if "long" in args.only:
        yield traffic.long_prompt(work, args.long_tokens, args.context)
    if "host" in args.only:
        yield tiers.from_host(work, args.cached_tokens, args.new_tokens, args.repeats)
    if "agents" in args.only:
        yield tiers.agents(work, args.cached_tokens)
    if "drafted" in args.only:
        for sequences in args.sequences:
            yield drafts.drafted_step(work, sequences, args.context, args.steps or 160)
    if "rewrite" in args.only:
        yield drafts.rewrite(work, args.message, args.repeats)


def time_server(server: Client, args: argparse.Namespace, baseline: list[Json]) -> Json:
    info = server.get("/model_info")
    preset = Path(info["model_path"]).name
    sampling = {"temperature": args.temperature, "top_p": args.top_p}
    setting = {key: info[key] for key in ("model_path", "device_name", "pool_bytes")} | sampling
    setting["schema"] = args.schema
    if args.schema:
        sampling["json_schema"] = json.dumps(ENDLESS_SCHEMA)
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    print("Floors and targets are those of one H200.")
    print(report.HEADING, flush=True)

    results = []
    for result in measure(Workloads(server, info["vocab_size"], sampling), args):
        floor = report.floor_ms(result, info)
        target = report.TARGETS.get(preset, {}).get(result.work)
        if target and result.experts_per_layer < target.fewest_experts:
            result.faults.append(f"routing reached fewer than {target.fewest_experts} experts")
        peer = next((row for row in baseline if row.get("work") == result.work), None)
        print(
            report.row(result, floor, target, peer if preset == BASELINE_PRESET else None),
            flush=True,
        )
        results.append(asdict(result) | {"floor_ms": floor})
    return setting | {"results": results}


def decode_times(rows: list[Json], sizes: list[int]) -> dict[int, float]:
    return {n: row["ms"] for n in sizes for row in rows if row.get("work") == decode_name(n)}


def main() -> int:
    args, flags = parse_arguments()
    if not any(flag.startswith(("--model", "--config")) for flag in flags):
        flags += [
            "--model-path",
            str(ROOT / "config/models" / args.preset),
            "--load-format",
            "dummy",
        ]
    if "rewrite" not in args.only and not any("speculat" in flag for flag in flags):
        flags.append("--disable-speculation")  # Random weights may repeat themselves.
    # These take turns, since each needs most of the GPU's memory.
    baseline = programs.time_baseline("kernels", "steps") if args.baseline else []
    figures: Json = {"results": [], "baseline": baseline}
    if set(args.only) != {"disk"}:
        with ExitStack() as stack:
            server = Client(args.url) if args.url else stack.enter_context(start_server(*flags))
            figures |= time_server(server, args, baseline)
    if "disk" in args.only:
        sampling = {"temperature": args.temperature, "top_p": args.top_p}
        sizes = (args.cached_tokens, args.new_tokens, args.repeats)
        for result in tiers.from_disk(flags, sampling, *sizes):
            target = report.TARGETS.get(args.preset, {}).get(result.work)
            print(report.row(result, None, target, None), flush=True)
            figures["results"].append(asdict(result))
    if args.kernels or args.baseline:
        figures["kernels"] = programs.time_product_kernels()
        print(kernel_report.table(figures["kernels"], [row for row in baseline if "kernel" in row]))

    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if args.plot:
        series = {
            "Troupe, through HTTP": decode_times(figures["results"], args.sequences),
            "Stock libraries, in a CUDA graph": decode_times(baseline, args.sequences),
        }
        plot_decodes(series, figures.get("device_name", ""), args.plot)
    return 1 if any(result["faults"] for result in figures["results"]) else 0
