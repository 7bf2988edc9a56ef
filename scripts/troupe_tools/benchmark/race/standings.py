"""Sets the records of one model side by side."""

from collections import defaultdict
from dataclasses import dataclass

from troupe_tools.benchmark.race.record import TROUPE, Record
from troupe_tools.cli import ToolError


@dataclass
class Heat:
    title: str
    troupe: Record
    peers: list[Record]

    @property
    def records(self) -> list[Record]:
        return [self.troupe, *self.peers]

    def works(self) -> list[str]:
        return list(dict.fromkeys(row.work for record in self.records for row in record.figures))

    def relative(self, record: Record, work: str) -> float | None:
        """As a multiple of Troupe's figure."""
        figure, own = record.valid(work), self.troupe.valid(work)
        return figure.value / own.value if figure and own else None

    def lead(self, work: str) -> float | None:
        """There is none if a peer lacks a valid figure, since that might be the better one."""
        ratios = [ratio for peer in self.peers if (ratio := self.relative(peer, work))]
        return min(ratios) if len(ratios) == len(self.peers) else None


def into_heats(records: list[Record]) -> list[Heat]:
    by_model = defaultdict(list)
    for record in records:
        weights = "random" if record.random_weights else "released"
        by_model[f"{record.preset}, {weights} weights"].append(record)
    heats = []
    for title, entries in by_model.items():
        own = [record for record in entries if record.server == TROUPE]
        peers = [record for record in entries if record.server != TROUPE]
        if len(own) != 1 or not peers:
            raise ToolError(f"{title}: one file of Troupe and at least one of a peer are needed")
        heats.append(Heat(title, own[0], sorted(peers, key=lambda peer: peer.label)))
    return heats
