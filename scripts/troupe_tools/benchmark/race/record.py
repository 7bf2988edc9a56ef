"""What a race saves of one server."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from troupe_tools.cli import ToolError

TROUPE = "Troupe"


@dataclass
class Figure:
    work: str
    value: float
    unit: str  # Less is better in each.
    faults: list[str] = field(default_factory=list)  # Any of these voids the figure.

    def __str__(self) -> str:
        decimals = 0 if self.unit == "tokens" or self.value >= 100 else 1 if self.value >= 10 else 2
        return f"{self.value:,.{decimals}f} {self.unit}"


@dataclass
class Record:
    server: str
    version: str
    preset: str
    random_weights: bool
    experts_per_layer: float | None = None  # Distinct ones, while 64 sequences decode.
    faults: list[str] = field(default_factory=list)  # Any of these voids all the figures.
    figures: list[Figure] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.server} {self.version}"

    def find(self, work: str) -> Figure | None:
        return next((figure for figure in self.figures if figure.work == work), None)

    def valid(self, work: str) -> Figure | None:
        figure = self.find(work)
        return figure if figure and not figure.faults and not self.faults else None

    def cell(self, work: str) -> str:
        """Is empty if the work was not timed."""
        return str(self.valid(work) or ("void" if self.find(work) else ""))

    def all_faults(self) -> list[str]:
        own = [f"{figure.work}: {fault}" for figure in self.figures for fault in figure.faults]
        return [f"every figure: {fault}" for fault in self.faults] + own

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_text())
            figures = [Figure(**row | {"value": float(row["value"])}) for row in fields["figures"]]
            return cls(**fields | {"figures": figures})
        except (KeyError, TypeError, ValueError) as error:
            raise ToolError(f"{path} was not written by `benchmark race --json`") from error
