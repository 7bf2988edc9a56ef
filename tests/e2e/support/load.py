"""Requests on token ids, and ways to keep a server busy or stir its pool."""

import http.client
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from support.servers import wait_until
from troupe_tools.client import Client, Json, generate_body
from troupe_tools.models.model_files import RANKS

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
ENDLESS = 30000  # More new tokens than any test waits for.


def tokens(count: int, seed: object) -> list[int]:
    """Random ordinary tokens. Equal seeds give a common prefix."""
    return random.Random(str(seed)).choices(range(RANKS), k=count)


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    cached: int

    @classmethod
    def parse(cls, prompt: list[int], body: Json) -> Self:
        meta = body["meta_info"]
        assert meta["finish_reason"]["type"] != "abort", meta["finish_reason"]
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs", [])]
        return cls(prompt, body["output_ids"], logprobs, meta["cached_tokens"])


def complete(server: Client, prompt: list[int], new_tokens: int = 16, **sampling: Json) -> Reply:
    return Reply.parse(prompt, server.generate(prompt, new_tokens, sampling, return_logprob=True))


def complete_batch(server: Client, prompts: list[list[int]], new_tokens: int = 16) -> list[Reply]:
    """In one request, so that the prompts reach the scheduler together."""
    bodies = server.generate(prompts, new_tokens, return_logprob=True)
    return [Reply.parse(prompt, body) for prompt, body in zip(prompts, bodies, strict=True)]


def at_once(function: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def context_length(server: Client) -> int:
    return server.get("/v1/models")["data"][0]["max_model_len"]


@contextmanager
def unanswered(
    server: Client, prompts: Sequence[list[int]]
) -> Iterator[list[http.client.HTTPConnection]]:
    """Starts a long generation for each prompt, and disconnects at the end of the block."""
    context = context_length(server)
    bodies = [generate_body(ids, min(ENDLESS, context - len(ids))) for ids in prompts]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(server.send("/generate", body))) for body in bodies]


@contextmanager
def decoding(server: Client, count: int) -> Iterator[None]:
    """Keeps that many sequences running on an idle server."""
    with unanswered(server, [tokens(1, f"decoding {i}") for i in range(count)]):
        wait_until(lambda: server.stats()["running"] == count, f"{count} sequences run")
        yield


class Growth:
    """How much a server's counters have grown since this was made: `growth["steps"]`."""

    def __init__(self, server: Client) -> None:
        self.server = server
        self.start = self.counters()

    def counters(self) -> dict[str, int]:
        stats = self.server.stats()
        return stats | stats["cache"]

    def __getitem__(self, counter: str) -> int:
        return self.counters()[counter] - self.start[counter]


def fill_with_states(server: Client, count: int, seed: object) -> list[Reply]:
    return complete_batch(server, [tokens(3, (seed, "states", i)) for i in range(count)], 2)


def fill_with_pages(server: Client, count: int, length: int, seed: object) -> list[Reply]:
    return complete_batch(server, [tokens(length, (seed, "pages", i)) for i in range(count)], 2)


def churn_until_moved(server: Client, between_rounds: Callable[[], object] = lambda: None) -> None:
    """Swings a pool of about 12 MiB between states and pages until it has moved both kinds."""
    growth = Growth(server)
    for seed in range(8):
        fill_with_pages(server, 3, 700, ("churn", seed))
        between_rounds()
        fill_with_states(server, 24, ("churn", seed))
        between_rounds()
        if growth["moved_pages"] and growth["moved_states"]:
            return
    raise AssertionError(f"the pool did not move both kinds of entry: {server.stats()['cache']}")
