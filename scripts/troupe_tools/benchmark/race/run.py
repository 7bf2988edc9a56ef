"""Times a running Troupe, SGLang or vLLM, which must have no other load and no drafts.

`benchmark compare` makes a table of several servers' files. It exits with 1 if a figure is void.
"""

import argparse
import json
import shlex
from pathlib import Path

from troupe_tools import ROOT
from troupe_tools.benchmark import report
from troupe_tools.benchmark.race import routing
from troupe_tools.benchmark.race.course import DECODE_CONTEXT, KINDS, Course
from troupe_tools.benchmark.race.entrant import ROUTES, Entrant
from troupe_tools.benchmark.race.record import Record
from troupe_tools.benchmark.workloads import decode_name
from troupe_tools.cli import positive
from troupe_tools.client import Client

MODELS = ROOT / "config/models"


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmark race", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    presets = sorted(path.name for path in MODELS.iterdir())
    add("url")
    add("--preset", choices=presets, required=True, help="the model that the server holds")
    add("--weights", choices=("random", "released"), required=True, help="random ones are checked")
    add("--json", type=Path, metavar="FILE", help="write the figures there, each as it comes")
    add("--only", nargs="+", choices=KINDS, default=list(KINDS), help="the kinds of work")
    add("--dialect", choices=ROUTES, help="the API to use, if not the server's own")
    add("--shrink", type=positive, default=1, metavar="N", help="divide all sizes, to rehearse")
    add(
        "--experts-command",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="prints a peer's distinct experts in a layer; it is run while 64 sequences decode",
    )
    return parser.parse_args(words)


def plain_tokens(preset: str) -> int:
    """Leaves out the end of the vocabulary, where the special tokens are, such as an image's."""
    config = json.loads((MODELS / preset / "config.json").read_text())
    return int(config.get("text_config", config)["vocab_size"]) * 9 // 10


def main(words: list[str]) -> int:
    args = parse_arguments(words)
    server = Entrant(Client(args.url), plain_tokens(args.preset), args.dialect)
    course = Course(server, args.shrink)
    record = Record(server.name, server.version, args.preset, args.weights == "random")
    print(f"{record.label}, {args.preset}, {args.weights} weights", flush=True)
    if server.has_drafts():  # Greedy replies to random prompts repeat, which flatters drafts.
        record.faults.append("the server has drafts on")
        print(f"VOID, {record.all_faults()[0]}", flush=True)

    def save() -> None:
        if args.json:
            record.save(args.json)

    save()
    needs_check = record.random_weights
    for kind in (kind for kind in KINDS if kind in args.only):
        if needs_check and kind != "warm-up":
            target = report.TARGETS.get(args.preset, {}).get(decode_name(routing.SEQUENCES))
            fewest = target.fewest_experts if target else 0
            record.experts_per_layer, faults = routing.check_routing(
                server, course.size(DECODE_CONTEXT), fewest, args.experts_command
            )
            record.faults += faults
            needs_check = False
            print(f"Experts a layer: {record.experts_per_layer}", flush=True)
        for figure in KINDS[kind](course):
            print(f"{figure.work:<56}{figure!s:>16}", flush=True)
            record.figures.append(figure)
            save()

    for fault in record.all_faults():
        print(f"VOID, {fault}")
    return 1 if record.all_faults() else 0
