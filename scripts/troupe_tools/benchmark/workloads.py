"""Decode steps and first tokens, each timed alone. Each checks that it measured what it says."""

import math
import random
import time
import uuid
from dataclasses import dataclass, field
from statistics import median

from troupe_tools.benchmark.streams import Streams
from troupe_tools.cli import ToolError
from troupe_tools.client import Client, Json, generate_body

SETTLING_STEPS = 6  # A batch's first steps record its CUDA graph.
MOST_RAMP_STEPS = 2048  # What the first sequence may decode while the others are prefilled.
MOST_CLIENT_CPU = 0.8
# Random weights close a string only when they must, so the strings are short.
RECORD = {
    "name": {"type": "string", "maxLength": 60},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["reader", "author", "editor"]},
    "score": {"type": "number"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 3},
}
ENDLESS_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD)},
    "minItems": 1000,
}


@dataclass
class Result:
    work: str
    ms: float
    experts_per_layer: float
    device_busy: float  # The device's time for this work, as a share of `ms`.
    client_cpu: float | None = None
    faults: list[str] = field(default_factory=list)  # Any of these voids the figure.
    details: dict[str, float] = field(default_factory=dict)
    # Its sequences, and the cached and new tokens of each.
    step: tuple[int, int, int] | None = None


def decode_name(sequences: int) -> str:
    return f"Decode step, {sequences} sequence{'s' * (sequences > 1)}"


def first_token_name(cached: int, new: int) -> str:
    tokens = f"{cached:,} cached + {new:,} new" if cached else f"{new:,} cold tokens"
    return f"First token, {tokens}"


def step_seconds(progress: list[tuple[float, int]], start: float, end: float) -> float:
    """One stream's mean time for a token, over the events that came in that span."""
    inside = [(when, tokens) for when, tokens in progress if start <= when <= end]
    if len(inside) < 2:
        raise ToolError("too few steps were timed; raise --steps")
    return (inside[-1][0] - inside[0][0]) / (inside[-1][1] - inside[0][1])


class Workloads:
    def __init__(self, server: Client, vocabulary: int, sampling: Json) -> None:
        self.server = server
        self.vocabulary = range(vocabulary)
        self.sampling = sampling
        self.rng = random.Random(0)
        self.salt = uuid.uuid4().hex  # Keeps an earlier run's prompts from hitting.

    def prompt(self, length: int) -> list[int]:
        return self.rng.choices(self.vocabulary, k=length)

    def body(self, ids: list[int], new_tokens: int, **fields: Json) -> Json:
        return generate_body(ids, new_tokens, self.sampling, cache_salt=self.salt, **fields)

    def idle_stats(self) -> Json:
        deadline = time.monotonic() + 60
        while (stats := self.server.stats())["running"] + stats["queued"]:
            if time.monotonic() > deadline:
                raise ToolError("the server is busy with other requests")
            time.sleep(0.005)
        return stats

    def logprob_faults(self, ids: list[int]) -> list[str]:
        """Asks apart from the timed requests, since log-probabilities cost time."""
        reply = self.server.post("/generate", self.body(ids, 4, return_logprob=True))
        scores = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        # JSON has no infinity, so the server writes -9999 for it.
        finite = all(x is not None and math.isfinite(x) and x > -9999 for x in scores)
        if len(scores) == 4 and finite and len(set(scores)) > 1:
            return []
        return [f"the log-probabilities are {scores}"]

    def decode(self, sequences: int, context: int, steps: int) -> Result:
        """Times steps from when the last prompt has been prefilled, and before any ends."""
        prompts = [self.prompt(context) for _ in range(sequences)]
        self.idle_stats()
        bodies = [self.body(ids, MOST_RAMP_STEPS + steps) for ids in prompts]
        with Streams(self.server, bodies) as load:
            load.read_events(SETTLING_STEPS)
            before = self.server.stats()
            load.read_events(2)  # Catches up with what came during that call.
            start, cpu = time.perf_counter(), time.thread_time()
            load.read_events(steps)
            end, cpu = time.perf_counter(), time.thread_time() - cpu
            after = self.server.stats()

        seconds = median(step_seconds(stream.progress(), start, end) for stream in load.streams)
        busy_us = after["device_busy_us"] - before["device_busy_us"]
        result = Result(
            decode_name(sequences),
            ms=1e3 * seconds,
            experts_per_layer=after["experts_per_layer"],
            device_busy=busy_us / 1e6 / (after["steps"] - before["steps"]) / seconds,
            client_cpu=cpu / (end - start),
            step=(sequences, context, 1),
        )
        disturbed = any(after[key] != before[key] for key in ("prefill_tokens", "preemptions"))
        if disturbed or not before["running"] == after["running"] == sequences:
            result.faults.append(f"the steps were not decodes of {sequences} sequences alone")
        if after["accepted_draft_tokens"] != before["accepted_draft_tokens"]:
            result.faults.append("drafts were accepted; give the server --disable-speculation")
        if cpu > MOST_CLIENT_CPU * (end - start):
            result.faults.append("the client could not keep up")
        self.idle_stats()
        result.faults += self.logprob_faults(prompts[-1])
        return result

    def first_token(self, cached: int, new: int, repeats: int) -> Result:
        """From before the request is sent to its first event. The first try only warms up."""
        prefix = self.prompt(cached)
        if cached:  # A prompt leaves a checkpoint one token before its end.
            self.server.post("/generate", self.body([*prefix, 0], 0))
        times, busy, hits = [], [], set()
        for attempt in range(repeats + 1):
            ids = [*prefix, attempt + 1, *self.prompt(new - 1)]
            before = self.idle_stats()
            with Streams(self.server, [self.body(ids, 1)]) as load:
                load.read_events(1)
            stream, after = load.streams[0], self.idle_stats()
            if not stream.progress():
                raise stream.failure()
            times.append(stream.progress()[0][0] - stream.sent_at)
            busy.append((after["device_busy_us"] - before["device_busy_us"]) / 1e6 / times[-1])
            hits.add(stream.cached_tokens())
        faults = [] if hits == {cached} else [f"{sorted(hits)} tokens were cached"]
        return Result(
            first_token_name(cached, new),
            ms=1e3 * median(times[1:]),
            experts_per_layer=after["experts_per_layer"],
            device_busy=median(busy[1:]),
            faults=faults + self.logprob_faults(ids),
            step=(1, cached, new),
        )
