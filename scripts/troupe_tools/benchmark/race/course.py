"""The work that every server in the race does."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from troupe_tools.benchmark.race.entrant import Entrant, Reply, span_seconds
from troupe_tools.benchmark.race.record import Figure
from troupe_tools.benchmark.workloads import decode_name, first_token_name

DECODE_CONTEXT = 800  # The timed steps then have about 1,000 tokens behind them.
SHORT_REPLY, TIMED_STEPS = 64, 300
NEW_TOKENS = 17
TURNS = 8
CHANCE_HIT_TOKENS = 4  # Random prompts may begin alike.
MOST_STRAGGLING = 0.05  # Of the timed steps.


def unwanted_hits(replies: list[Reply]) -> list[str]:
    most = max(reply.cached_tokens for reply in replies)
    return [f"{most} tokens of a new prompt were cached"] if most > CHANCE_HIT_TOKENS else []


def spread_seconds(replies: list[Reply]) -> float:
    return max(reply.end for reply in replies) - min(reply.end for reply in replies)


def decode_figure(short: list[Reply], long: list[Reply], steps: int) -> Figure:
    """Two crowds differ only in `steps` more tokens a reply, so their prefills cancel."""
    seconds = span_seconds(long) - span_seconds(short)
    faults = unwanted_hits(short + long)
    if seconds <= 0:
        faults.append("the longer replies took no longer")
    # A request that waits for another's end falls further behind the longer the replies are.
    elif spread_seconds(long) - spread_seconds(short) > MOST_STRAGGLING * seconds:
        faults.append("the sequences did not all decode together")
    return Figure(decode_name(len(long)), 1e3 * seconds / steps, "ms", faults)


class Course:
    def __init__(self, server: Entrant, shrink: int) -> None:
        self.server = server
        self.shrink = shrink

    def size(self, full: int) -> int:
        return -(-full // self.shrink)

    def sizes(self, *full: int) -> list[int]:
        return sorted({self.size(each) for each in full})

    def warm_up(self) -> Iterator[Figure]:
        """The peers compile a kernel when they first meet its shape."""
        for length in self.sizes(*(base << power for base in (16, 25) for power in range(10))):
            self.server.ask(self.server.prompt(length), 2)
        for width, length in ((64, DECODE_CONTEXT), (32, 2000)):
            self.server.crowd(self.size(width), self.size(width), self.size(length), 8)
        list(self.cached())
        list(self.agents(turns=3))
        yield from ()

    def decode(self) -> Iterator[Figure]:
        first, steps = self.size(SHORT_REPLY), self.size(TIMED_STEPS)
        for width in self.sizes(1, 4, 16, 64, 256):
            _warming, short, long = (
                self.server.crowd(width, width, self.size(DECODE_CONTEXT), new_tokens)
                for new_tokens in (self.size(8), first, first + steps)
            )
            yield decode_figure(short, long, steps)

    def cold(self) -> Iterator[Figure]:
        for length in self.sizes(128, 1024, 8192, 32768):
            _warming, *replies = (self.server.ask(self.server.prompt(length), 1) for _ in range(6))
            ms = 1e3 * median(reply.seconds for reply in replies)
            yield Figure(first_token_name(0, length), ms, "ms", unwanted_hits(replies))

    def cached(self) -> Iterator[Figure]:
        """A server may need three requests to learn where the prefix ends."""
        prefix = self.server.prompt(self.size(32768))
        prompts = [prefix + self.server.prompt(NEW_TOKENS) for _ in range(10)]
        replies = [self.server.ask(ids, 1) for ids in prompts][3:]
        ms = 1e3 * median(reply.seconds for reply in replies)
        # A cache with large blocks is timed with what it makes of the prefix.
        hit = min(reply.cached_tokens for reply in replies)
        faults = [f"only {hit} tokens were reported as cached"] if hit < len(prefix) / 2 else []
        yield Figure(first_token_name(len(prefix), NEW_TOKENS), ms, "ms", faults)

    def converse(self, system: list[int], turns: int) -> tuple[list[Reply], int]:
        """Each turn adds the last reply and a tool's result. Also gives the tokens computed."""
        ids, replies, computed = system + self.server.prompt(self.size(200)), [], 0
        for _ in range(turns):
            reply = self.server.ask(ids, max(self.size(60), 2))
            replies.append(reply)
            computed += len(ids) - reply.cached_tokens
            ids = ids + reply.ids + self.server.prompt(self.size(300))
        return replies, computed

    def agents(self, turns: int = TURNS) -> Iterator[Figure]:
        """They share a system prompt, which is new to the server."""
        for width in self.sizes(1, 32):
            systems = [self.server.prompt(self.size(6000))] * width
            with ThreadPoolExecutor(width) as threads:
                talks = list(threads.map(self.converse, systems, [turns] * width))
            replies = [reply for own, _ in talks for reply in own]
            hits = any(reply.cached_tokens > CHANCE_HIT_TOKENS for reply in replies)
            faults = [] if hits else ["no tokens were reported as cached"]
            name = "One agent" if width == 1 else f"{width} agents"
            yield Figure(f"{name}, {turns} turns", span_seconds(replies), "s", faults)
            if width > 1:
                computed = sum(tokens for _, tokens in talks)
                yield Figure(f"{name}, prompt tokens computed", computed, "tokens", faults)

    def throughput(self) -> Iterator[Figure]:
        requests, at_once, length, new_tokens = map(self.size, (384, 128, 2000, 200))
        replies = self.server.crowd(requests, at_once, length, new_tokens)
        name = f"{requests} requests of {length:,} in and {new_tokens} out, {at_once} at once"
        yield Figure(name, span_seconds(replies), "s", unwanted_hits(replies))


KINDS = {
    "warm-up": Course.warm_up,
    "decode": Course.decode,
    "cold": Course.cold,
    "cached": Course.cached,
    "agents": Course.agents,
    "throughput": Course.throughput,
}
