"""Work in which requests get in each other's way."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

from troupe_tools.benchmark.streams import Streams
from troupe_tools.benchmark.workloads import MOST_RAMP_STEPS, SETTLING_STEPS, Result, Workloads

FRESH_BATCH, FRESH_REPLY_TOKENS = 64, 32
NEIGHBOURS, SHORT_PROMPT_TOKENS, STEPS_BETWEEN_SHORT_PROMPTS = 8, 64, 4


def fresh_traffic(work: Workloads, requests: int, context: int) -> Result:
    """Prompts that never hit, a batch at a time. Compare with --disable-radix-cache."""

    def batch() -> object:  # As one request, so that every run has the same steps.
        prompts = [work.prompt(context) for _ in range(FRESH_BATCH)]
        return work.body([], FRESH_REPLY_TOKENS) | {"input_ids": prompts}

    first, *timed = (batch() for _ in range(1 + max(requests // FRESH_BATCH, 1)))
    work.server.post("/generate", first)
    before, start = work.idle_stats(), time.perf_counter()
    for body in timed:
        work.server.post("/generate", body)
    seconds, after = time.perf_counter() - start, work.idle_stats()
    count = len(timed) * FRESH_BATCH
    evicted = after["cache"]["evicted_checkpoints"] - before["cache"]["evicted_checkpoints"]
    return Result(
        f"Each of {count} requests that never hit",
        ms=1e3 * seconds / count,
        experts_per_layer=after["experts_per_layer"],
        device_busy=(after["device_busy_us"] - before["device_busy_us"]) / 1e6 / seconds,
        details={"checkpoints evicted": evicted, "steps": after["steps"] - before["steps"]},
    )


def long_prompt(work: Workloads, tokens: int, context: int) -> Result:
    """One long prompt, while other streams decode and short prompts keep arriving."""
    body = work.body(work.prompt(tokens), 1)
    bodies = [work.body(work.prompt(context), MOST_RAMP_STEPS) for _ in range(NEIGHBOURS)]

    def answer_times(request: object) -> tuple[float, float]:
        sent = time.perf_counter()
        work.server.post("/generate", request)
        return sent, time.perf_counter()

    work.idle_stats()
    with Streams(work.server, bodies) as load, ThreadPoolExecutor() as threads:
        load.read_events(SETTLING_STEPS)
        before = work.server.stats()
        long, shorts = threads.submit(answer_times, body), []
        while not long.done():
            load.read_events(STEPS_BETWEEN_SHORT_PROMPTS)
            short = work.body(work.prompt(SHORT_PROMPT_TOKENS), 1)
            shorts.append(threads.submit(answer_times, short))
        after, watched = work.server.stats(), time.perf_counter()

    start, end = long.result()
    gaps = sorted(
        later - earlier
        for stream in load.streams
        for (earlier, _), (later, _) in pairwise(stream.progress())
        if later > start and earlier < end
    )
    waits = [answered - sent for sent, answered in (short.result() for short in shorts)]
    return Result(
        f"First token, {tokens:,} beside others",
        ms=1e3 * (end - start),
        experts_per_layer=after["experts_per_layer"],
        device_busy=(after["device_busy_us"] - before["device_busy_us"]) / 1e6 / (watched - start),
        details={
            "ms between the others' tokens, p99": 1e3 * gaps[len(gaps) * 99 // 100],
            "ms to a short prompt's token, median": 1e3 * median(waits),
            "ms to a short prompt's token, longest": 1e3 * max(waits),
        },
    )
