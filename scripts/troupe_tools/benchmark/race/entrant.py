"""A server in the race: who it is, and how to ask it for greedy replies of a fixed length.

Nothing is streamed, so that no server is charged for its detokenizer.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from troupe_tools.benchmark.race.record import TROUPE
from troupe_tools.cli import ToolError
from troupe_tools.client import ApiError, Client, generate_body

NAMES = {"troupe": TROUPE, "sglang": "SGLang", "vllm": "vLLM"}  # By `owned_by` in /v1/models.
ROUTES = {"sglang": "/generate", "vllm": "/v1/completions"}  # By dialect.


class Request(NamedTuple):
    body: bytes
    new_tokens: int


class Reply(NamedTuple):
    ids: list[int]  # May be empty for a reply of one token.
    cached_tokens: int
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Entrant:
    def __init__(self, client: Client, vocabulary: int, dialect: str | None) -> None:
        self.client = client
        self.vocabulary = range(vocabulary)
        try:
            card = client.get("/v1/models")["data"][0]
            self.name, self.model = NAMES[card["owned_by"]], card["id"]
            is_vllm = card["owned_by"] == "vllm"
            self.version: str = client.get("/version" if is_vllm else "/server_info")["version"]
        except (LookupError, TypeError, ValueError) as error:
            raise ToolError(f"{client.url} is none of {', '.join(NAMES.values())}") from error
        self.dialect = dialect or ("vllm" if is_vllm else "sglang")

    def has_drafts(self) -> bool:
        if self.name == TROUPE:
            return not self.client.get("/server_info")["disable_speculation"]
        if self.name == NAMES["sglang"]:
            return bool(self.client.get("/server_info").get("speculative_algorithm"))
        with suppress(ApiError):
            return "vllm:spec_decode_num_drafts" in self.client.text("/metrics")
        return False

    def prompt(self, length: int) -> list[int]:
        """Has no seed, so that a second race finds nothing in the cache."""
        return random.choices(self.vocabulary, k=length)

    def request(self, ids: list[int], new_tokens: int) -> Request:
        if self.dialect == "sglang":
            fields = generate_body(ids, new_tokens)
        else:
            fields = {"model": self.model, "prompt": ids, "max_tokens": new_tokens}
            # The prompt's ids come back too, which would add to the time of a first token.
            fields |= {"temperature": 0, "ignore_eos": True, "return_token_ids": new_tokens > 1}
        return Request(json.dumps(fields, separators=(",", ":")).encode(), new_tokens)

    def send(self, request: Request) -> Reply:
        start = time.perf_counter()
        text = self.client.text(ROUTES[self.dialect], request.body)
        end = time.perf_counter()
        answer = json.loads(text)
        if self.dialect == "sglang":
            usage, ids = answer["meta_info"], answer["output_ids"]
            cached = usage["cached_tokens"]
        else:
            usage, ids = answer["usage"], answer["choices"][0].get("token_ids") or []
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        count = usage["completion_tokens"]
        if count != request.new_tokens:
            raise ToolError(f"{self.name} sent {count} tokens, and not {request.new_tokens}")
        return Reply(ids[-count:], cached, start, end)

    def ask(self, ids: list[int], new_tokens: int) -> Reply:
        return self.send(self.request(ids, new_tokens))

    def crowd(self, requests: int, at_once: int, length: int, new_tokens: int) -> list[Reply]:
        """Each request has its own prompt."""
        prepared = [self.request(self.prompt(length), new_tokens) for _ in range(requests)]
        with ThreadPoolExecutor(at_once) as threads:
            return list(threads.map(self.send, prepared))


def span_seconds(replies: list[Reply]) -> float:
    return max(reply.end for reply in replies) - min(reply.start for reply in replies)
