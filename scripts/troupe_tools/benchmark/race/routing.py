"""Checks that random weights make a server work as hard as released ones.

If all tokens take the same few experts, a step reads a fraction of the bytes.
"""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from troupe_tools.benchmark.race.entrant import Entrant, span_seconds
from troupe_tools.benchmark.race.record import TROUPE

SEQUENCES = 64
REPLY_TOKENS = 300
COMMAND_SECONDS = 20


def count_experts(server: Entrant, command: list[str]) -> float | None:
    if command:
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            return float(subprocess.check_output(command, timeout=COMMAND_SECONDS))
        return None
    return float(server.client.stats()["experts_per_layer"]) if server.name == TROUPE else None


def check_routing(
    server: Entrant, context: int, fewest_experts: int, command: list[str]
) -> tuple[float | None, list[str]]:
    """Gives the distinct experts in a layer while all the sequences decode, and the faults."""
    # The first crowd may have the server load its kernels.
    ramp_seconds = min(
        span_seconds(server.crowd(SEQUENCES, SEQUENCES, context, 8)) for _ in range(2)
    )
    with ThreadPoolExecutor(1) as thread:
        crowd = thread.submit(server.crowd, SEQUENCES, SEQUENCES, context, REPLY_TOKENS)
        time.sleep(1.5 * ramp_seconds)
        experts = count_experts(server, command)
        replies = crowd.result()

    faults = []
    if (distinct := len({reply.ids[-1] for reply in replies})) < SEQUENCES / 2:
        faults.append(f"{SEQUENCES} replies ended in only {distinct} distinct tokens")
    if fewest_experts and experts is None:
        faults.append("the experts could not be counted; see --experts-command")
    elif experts is not None and not experts >= fewest_experts:
        faults.append(f"routing reached {experts:.0f} experts a layer, not {fewest_experts}")
    return experts, faults
