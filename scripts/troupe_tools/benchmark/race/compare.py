"""Prints a Markdown table for each model in the files of `benchmark race`, and draws them.

Troupe's lead is the better peer's figure divided by its own. It exits with 1 if a figure is void.
"""

import argparse
from pathlib import Path

from troupe_tools.benchmark import programs
from troupe_tools.benchmark.race.plot import plot_heats
from troupe_tools.benchmark.race.record import Record
from troupe_tools.benchmark.race.standings import Heat, into_heats

NO_FIGURE = "-"


def table(heat: Heat) -> str:
    rows = [["Work", *(record.label for record in heat.records), "Lead over the better peer"]]
    for work in heat.works():
        lead = heat.lead(work)
        cells = [record.cell(work) or NO_FIGURE for record in heat.records]
        rows.append([work, *cells, NO_FIGURE if lead is None else f"{lead:.2f}×"])
    counts = [record.experts_per_layer for record in heat.records]
    if any(counts):
        cells = [NO_FIGURE if count is None else f"{count:.0f}" for count in counts]
        rows.append(["Distinct experts a layer, at 64 sequences", *cells, ""])

    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    notes = [
        f"- Void for {record.label}, {fault}."
        for record in heat.records
        for fault in record.all_faults()
    ]
    return "\n\n".join(filter(None, [f"{heat.title}:", "\n".join(lines), "\n".join(notes)]))


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser("benchmark compare", description=__doc__, allow_abbrev=False)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw each time against Troupe's")
    args = parser.parse_args(words)
    if args.plot:
        programs.require_packages("--plot", {"matplotlib": "matplotlib"})
    records = [Record.load(path) for path in args.files]
    heats = into_heats(records)
    print("\n\n".join(map(table, heats)))
    if args.plot:
        plot_heats(heats, args.plot)
    return 1 if any(record.all_faults() for record in records) else 0
