"""What drafts cost, on random weights, and what they gain, on a model that speaks."""

import time
import uuid
from statistics import median

from troupe_tools.benchmark.streams import Streams
from troupe_tools.benchmark.workloads import MOST_RAMP_STEPS, Result, Workloads
from troupe_tools.client import Json

# A prompt of so few tokens holds nearly every run of three, so a suffix always matches.
OWN_TOKENS = 6
SETTLING_STEPS = 24  # The prompts are indexed, and the graphs recorded.
LEAST_DRAFTING_SHARE = 0.95
REWRITE = """Rewrite the following text word for word, and correct its spelling.

The harbour of the old town lies behind a wall of grey stone, which was built after the great \
storm. Every morning the fishing boats come back with the tide, and the market opens as soon as \
the first crates are on the quay. Buyers from the restaurants walk along the rows, look at the \
eyes of the fish, and write their prices in small notebooks. By nine o'clock the square has been \
washed, and the cafes put out their chairs. In the afternoon the children learn to sail in the \
sheltered water, while their grandparents mend nets that nobody has used for years. When the \
light begins to fade, the keeper climbs the stairs of the lighthouse, although the lamp has long \
been switched on by a machine. He says that somebody should be there to watch the last ferry \
cross the bay, and the town has never found a reason to disagree with him."""


def drafted_step(work: Workloads, sequences: int, context: int, steps: int) -> Result:
    """A step in which every sequence has drafts. Give the server --speculative-num-steps."""

    def body() -> Json:
        own = work.rng.sample(work.vocabulary, OWN_TOKENS)
        request = work.body(work.rng.choices(own, k=context), 2 * MOST_RAMP_STEPS)
        request["sampling_params"] |= {"temperature": 2, "logit_bias": dict.fromkeys(own, 100)}
        return request

    work.idle_stats()
    with Streams(work.server, [body() for _ in range(sequences)]) as load:
        load.read_events(SETTLING_STEPS)
        before, start = work.server.stats(), time.perf_counter()
        load.read_events(steps)
        after, seconds = work.server.stats(), time.perf_counter() - start
    counters = ("steps", "device_busy_us", "draft_chains", "drafted_tokens")
    ran, busy_us, chains, drafts = (after[key] - before[key] for key in counters)
    return Result(
        f"Drafted step, {sequences} sequence{'s' * (sequences > 1)}",
        ms=1e3 * seconds / ran,
        experts_per_layer=after["experts_per_layer"],
        device_busy=busy_us / 1e6 / seconds,
        details={"drafts a step": drafts / ran},
        faults=[] if chains >= LEAST_DRAFTING_SHARE * ran * sequences else ["few had drafts"],
    )


def rewrite(work: Workloads, message: str, repeats: int) -> Result:
    """A whole chat. Each try has its own salt, so none hits or drafts from an earlier one."""
    body = {"messages": [{"role": "user", "content": message}], **work.sampling}

    def chat(tokens: int) -> tuple[float, Json]:
        start, own = time.perf_counter(), {"max_tokens": tokens, "cache_salt": uuid.uuid4().hex}
        reply = work.server.post("/v1/chat/completions", body | own)
        return time.perf_counter() - start, reply

    first_tokens, times = [], []
    for _ in range(repeats + 1):
        first_tokens.append(chat(1)[0])
        before = work.idle_stats()
        seconds, reply = chat(256)
        times.append(seconds)
    after = work.idle_stats()
    return Result(
        "Rewriting a text",
        ms=1e3 * median(times[1:]),
        experts_per_layer=after["experts_per_layer"],
        device_busy=(after["device_busy_us"] - before["device_busy_us"]) / 1e6 / times[-1],
        details={
            "tokens": reply["usage"]["completion_tokens"],
            "ms for the first": 1e3 * median(first_tokens[1:]),
            "steps": after["steps"] - before["steps"],
        },
    )
