"""Checks of a quantised model against its record, for records with two short sequences."""

import json
from pathlib import Path

from support.servers import DEVICE
from troupe_tools.client import Client
from troupe_tools.numerics import Checker, Verdict

# A step of no more tokens keeps its activations in bf16, on every device.
BF16_STEPS = ("--chunked-prefill-size", 64)
DECODE_STEPS = ("--chunked-prefill-size", 1)


class FormatChecker(Checker):
    """On a GPU an FP8 model is held to the error of a reference that rounds its activations too."""

    def __init__(self, server: Client, record_path: Path, bf16_steps: bool = False) -> None:
        super().__init__(server, record_path)
        record = json.loads(record_path.read_text())
        if DEVICE == "cuda" and "fp8_error" in record and not bf16_steps:
            self.yardstick = record["fp8_error"]["mean"]
        self.ids.setdefault("other", self.ids["long"][-30:])  # The follow-up in `decode`.

    def one_prompt(self, tokens: int = 640) -> Verdict:
        self.server.flush()
        return self.within(self.errors("fork390", 0, tokens)[0], 1.5)

    def cold_after_hits_and_in_decode(self) -> list[Verdict]:
        return [self.one_prompt(), *self.shared_prefix(), *self.decode()]


def assert_hold(*verdicts: Verdict) -> None:
    print(*(figure for _, figure in verdicts), sep="\n")
    assert [figure for held, figure in verdicts if not held] == []


def assert_fail(*verdicts: Verdict) -> None:
    print(*(figure for _, figure in verdicts), sep="\n")
    assert [figure for held, figure in verdicts if held] == []
