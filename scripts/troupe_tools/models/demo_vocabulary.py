"""Writes the demo model's byte-pair vocabulary to the file that its argument names.

It has Kimi's file format and split pattern, and merges learned from the demo's tasks.
"""

import base64
import random
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import regex
import tiktoken

from troupe_tools.models.demo_tasks import conversation
from troupe_tools.models.model_files import RANKS, SPECIAL_TOKENS

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(path: Path) -> tiktoken.Encoding:
    ranks = {
        base64.b64decode(text): int(rank)
        for text, rank in map(str.split, path.read_text().splitlines())
    }
    return tiktoken.Encoding(
        "demo", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=SPECIAL_TOKENS
    )


def merge(word: tuple[bytes, ...], pair: tuple[bytes, bytes]) -> tuple[bytes, ...]:
    merged: list[bytes] = []
    for part in word:
        if merged and (merged[-1], part) == pair:
            merged[-1] += part
        else:
            merged.append(part)
    return tuple(merged)


def learn() -> list[bytes]:
    rng = random.Random(0)
    text = "".join(span for _ in range(300) for span, _ in conversation(rng, 20, 8))
    pieces = [
        p for run in regex.split(r"<\|\w+\|>", text) for p in regex.findall(PATTERN, run, regex.V1)
    ]
    words = Counter(
        tuple(bytes([b]) for b in piece.encode()) for piece in pieces if not piece.isdigit()
    )
    # As in Kimi's file, an id is not its byte's value.
    tokens = [bytes([(b + 33) % 256]) for b in range(256)]
    while len(tokens) < RANKS:
        pairs: Counter[tuple[bytes, bytes]] = Counter()
        for word, count in words.items():
            for pair in pairwise(word):
                pairs[pair] += count
        best = max(pairs, key=pairs.__getitem__)
        words = Counter({merge(word, best): count for word, count in words.items()})
        if best[0] + best[1] not in tokens:
            tokens.append(best[0] + best[1])
    return tokens


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(
        "".join(f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(learn()))
    )
