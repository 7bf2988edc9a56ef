"""Draws each server's figures as multiples of Troupe's, in one panel for each model."""

from pathlib import Path
from typing import TYPE_CHECKING

from troupe_tools.benchmark.race.standings import Heat

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_heat(axes: "Axes", heat: Heat, works: list[str], colours: dict[str, str]) -> None:
    thickness = 0.84 / len(heat.records)
    for place, record in enumerate(heat.records):
        offset = (place - len(heat.peers) / 2) * thickness
        rows = [row + offset for row in range(len(works))]
        ratios = [heat.relative(record, work) or 0 for work in works]
        bars = axes.barh(rows, ratios, thickness, label=record.label, color=colours[record.label])
        axes.bar_label(bars, [record.cell(work) for work in works], padding=3, size=7)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_title(heat.title, parse_math=False)
    axes.set_xlabel("as a multiple of Troupe's; shorter is better")
    axes.margins(x=0.16, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", fontsize=8)


def plot_heats(heats: list[Heat], path: Path) -> None:
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(work for heat in heats for work in heat.works()))
    labels = dict.fromkeys(record.label for heat in heats for record in heat.records)
    colours = {label: f"C{index}" for index, label in enumerate(labels)}
    figure = Figure(figsize=(3.5 + 4.5 * len(heats), 1.2 + 0.45 * len(works)), layout="constrained")
    panels = figure.subplots(1, len(heats), sharey=True, squeeze=False)[0]
    for axes, heat in zip(panels, heats, strict=True):
        draw_heat(axes, heat, works, colours)
    panels[0].set_yticks(range(len(works)), works, size=8)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
