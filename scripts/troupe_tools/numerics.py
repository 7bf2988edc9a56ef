"""Checks a server against transformers' log-probabilities: cold, after hits, under load, in decode.

The server holds a model that has a record. The limits are multiples of transformers' own bfloat16
error on the same tokens. Standard library only.
"""

import argparse
import json
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from troupe_tools.client import Client
from troupe_tools.models import harsh
from troupe_tools.models.model_files import RANKS

CHECKS = ("cold", "shared_prefix", "resume", "long_prefix", "unscored", "churn", "decode")
PAGE = 64


class Verdict(NamedTuple):
    held: bool
    figure: str


def distances(left: Sequence[float], right: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(left, right, strict=True)]


def score(server: Client, ids: list[int], start: int) -> tuple[list[float], int]:
    """The log-probabilities of ids[start + 1:], and the hit, which cannot reach past `start`."""
    meta = server.generate(ids, return_logprob=True, logprob_start_len=start)["meta_info"]
    entries = meta["input_token_logprobs"]
    if [entry[1] for entry in entries] != ids[start:]:
        raise AssertionError("input_token_logprobs must cover input_ids[start:]")
    if meta["cached_tokens"] > start:
        raise AssertionError("the hit reaches into the scored tokens")
    return [entry[0] for entry in entries[1:]], meta["cached_tokens"]


class Checker:
    """Has one method for each name in CHECKS."""

    def __init__(self, server: Client, record_path: Path) -> None:
        record = json.loads(record_path.read_text())
        self.server = server
        self.ids = {name: case["ids"] for name, case in record["sequences"].items()}
        self.expected = {name: case["logprobs"] for name, case in record["sequences"].items()}
        self.yardstick: float = record["bf16_error"]["mean"]

    def run(self, check: str) -> list[Verdict]:
        verdicts: list[Verdict] = getattr(self, check)()
        return verdicts

    def errors(self, name: str, start: int, end: int) -> tuple[list[float], int]:
        scores, cached = score(self.server, self.ids[name][:end], start)
        return distances(scores, self.expected[name][start + 1 : end]), cached

    def within(self, errors: list[float], multiple: float) -> Verdict:
        mean, limit = fmean(errors), multiple * self.yardstick
        figure = f"mean error {mean:.4f} over {len(errors)} tokens, limit {limit:.4f}"
        return Verdict(mean <= limit, figure)

    def cold(self) -> list[Verdict]:
        verdicts = []
        for name, ids in self.ids.items():
            self.server.flush()
            verdicts.append(self.within(self.errors(name, 0, len(ids))[0], 1.5))
        return verdicts

    def shared_prefix(self) -> list[Verdict]:
        """Two 401-token prompts that share 390 tokens."""
        self.server.flush()
        first, second = (
            self.server.generate(self.ids[name][:401], 1)["meta_info"]["cached_tokens"]
            for name in ("long", "fork390")
        )
        errors, third = self.errors("fork390", 390, 640)
        hit = first == 0 and 384 <= min(second, third) <= second <= 390
        return [Verdict(hit, f"cached {first}, {second}, {third}"), self.within(errors, 1.5)]

    def resume(self) -> list[Verdict]:
        """All tokens after a hit rest on the saved state; three, on the convolution's history."""
        first: list[float] = []
        rest: list[float] = []
        missed = []
        for length in (2, 63, 64, 65, 129, 193, 257, 321, 384, 385, 401, 449, 513, 577, 641):
            self.server.flush()
            self.server.generate(self.ids["other"][:length])
            for extra in (1, 2, 50):  # The short ones must leave the cached state as it was.
                errors, cached = self.errors("other", length - 1, length + extra)
                if cached < (length - 1) // PAGE * PAGE:
                    missed.append(length)
            first += errors[:3]
            rest += errors[3:]
        hits = Verdict(not missed, f"prompt lengths that missed: {missed}")
        return [hits, self.within(first, 2.5), self.within(rest, 1.5)]

    def long_prefix(self) -> list[Verdict]:
        """Short and long suffixes, which take different MLA paths, beside a cold prompt."""
        self.server.flush()
        self.server.generate(self.ids["long"][:1473])
        jobs = [("long", 1472, 1540), ("long", 1472, 3000), ("fork1500", 1472, 1800)]
        jobs += [("other", 0, 700)]
        with ThreadPoolExecutor(len(jobs)) as pool:
            results = list(pool.map(lambda job: self.errors(*job), jobs))
        hits = [cached for _, cached in results]
        verdicts = [self.within(errors, 2) for errors, _ in results]
        return [Verdict(hits == [1472, 1472, 1472, 0], f"cached {hits}"), *verdicts]

    def unscored(self) -> list[Verdict]:
        """Of a prompt that is not scored, only the last token passes through the last layer."""

        def error(name: str, length: int) -> float:
            ids = self.ids[name]
            forced = {"logit_bias": {str(ids[length]): 100}}
            # The later tokens put decodes beside the other prompts.
            reply = self.server.generate(ids[:length], 3, forced, return_logprob=True)
            logprob = reply["meta_info"]["output_token_logprobs"][0][0]
            return distances([logprob], [self.expected[name][length]])[0]

        self.server.flush()
        with ThreadPoolExecutor(6) as pool:
            errors = list(pool.map(error, cycle(self.ids), range(2, 600, 12)))
        return [self.within(errors, 1.5)]

    def churn(self) -> list[Verdict]:
        """Scored requests among unrelated ones. In a small pool, entries are evicted and moved."""

        def job(seed: int) -> list[float]:
            rng = random.Random(seed)
            if seed % 2:
                ids = [rng.randrange(RANKS) for _ in range(rng.choice([1, 2, 30, 200, 600]))]
                self.server.generate(ids, rng.randint(1, 12))
                return []
            name = rng.choice(sorted(self.ids))
            start = rng.randrange(1, 560)
            self.server.generate(self.ids[name][: start + 1])
            return self.errors(name, start, start + 70)[0]

        with ThreadPoolExecutor(8) as pool:
            results = [errors for errors in pool.map(job, range(40)) if errors]
        everything = [error for errors in results for error in errors]
        return [self.within(everything, 1.5), self.within(max(results, key=fmean), 2.5)]

    def decode(self) -> list[Verdict]:
        """Decode steps agree with prefill, and so does a next turn that resumes after them."""
        lengths = (1, 2, 40, 63, 64, 250, 330)
        prompts = [self.ids["long"][100 * i : 100 * i + n] for i, n in enumerate(lengths)]
        self.server.flush()
        with ThreadPoolExecutor(len(prompts)) as pool:
            futures = [
                pool.submit(self.server.generate, ids, 30 + len(ids) % 7, return_logprob=True)
                for ids in prompts
            ]
        replies = [future.result() for future in futures]
        turns = [ids + reply["output_ids"] for ids, reply in zip(prompts, replies, strict=True)]
        follow_up = self.ids["other"][:30]
        warm = [score(self.server, turn + follow_up, len(turn) - 1) for turn in turns]

        stepped, resumed, deep = [], [], True
        for prompt, turn, reply, (scores, hit) in zip(prompts, turns, replies, warm, strict=True):
            self.server.flush()
            cold = score(self.server, turn + follow_up, len(prompt) - 1)[0]
            decoded = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
            stepped += distances(decoded, cold[: -len(follow_up)])
            resumed += distances(scores, cold[-len(follow_up) :])
            deep &= hit >= (len(turn) - 1) // PAGE * PAGE
        hits = Verdict(deep, f"cached {[hit for _, hit in warm]} of {list(map(len, turns))}")
        return [hits, self.within(stepped, 1.5), self.within(resumed, 1.5)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:30000; its cache is flushed")
    recorded = sorted(path.stem for path in harsh.record_path("harsh").parent.glob("*.json"))
    parser.add_argument("--shape", choices=recorded, default="harsh", help="the model served")
    args = parser.parse_args()
    checker = Checker(Client(args.url), harsh.record_path(args.shape))
    failed = 0
    for check in CHECKS:
        verdicts = checker.run(check)
        failed += not all(verdict.held for verdict in verdicts)
        for held, figure in verdicts:
            print(f"{'ok  ' if held else 'FAIL'} {check}: {figure}", flush=True)
    print(f"{len(CHECKS) - failed} passed, {failed} failed")
    return 1 if failed else 0
