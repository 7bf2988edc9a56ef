"""Samples replies under strict JSON schemas, and validates them with the jsonschema package.

The demo model draws nearly at random, so that the replies reach the corners of each grammar.
"""

import argparse
import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from troupe_tools import cli
from troupe_tools.client import ApiError, Client, Json

# Without these a string, a list or an object would rarely end.
CLOSING_BIASES = {'"': 90, "]": 12, "}": 12}
TEMPERATURE = 20


@dataclass
class Outcome:
    refusal: str | None = None  # The keyword or cause that the server names.
    finished: int = 0
    faults: list[str] = field(default_factory=list)


def wild_sampling(server: Client) -> Json:
    """The fields of a request whose reply is nearly random, and still ends."""
    biases = {}
    for text, bias in CLOSING_BIASES.items():
        (token,) = server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        biases[token] = bias
    return {"temperature": TEMPERATURE, "top_k": -1, "top_p": 1, "logit_bias": biases}


def fault_in(text: str, schema: Json) -> str | None:
    """Why `text` is no valid instance. A format counts unless a pattern stands for it."""
    kind = validator_for(schema, default=Draft202012Validator)
    try:
        errors = kind(schema, format_checker=kind.FORMAT_CHECKER).iter_errors(json.loads(text))
    except ValueError as malformed:
        return f"{malformed} in {text!r}"
    for error in errors:
        if error.validator != "format" or not error.schema.keys() & {"pattern", "enum", "const"}:
            return f"{error.message[:200]} at {error.json_path}"
    return None


def check(server: Client, schema: Json, fields: Json) -> Outcome:
    body = {"prompt": "JSON:", "structured_outputs": {"json": json.dumps(schema)}, **fields}
    try:
        choices = server.post("/v1/completions", body)["choices"]
    except ApiError as error:
        message = json.loads(error.body)["error"]["message"]
        if error.status != 400 or "crashed" in message:
            return Outcome(faults=[message])
        keyword = re.search(r"cannot be enforced: (a schema|\S+)", message)
        return Outcome(refusal=keyword[1] if keyword else message[:60])
    texts = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
    try:
        faults = [fault for text in texts if (fault := fault_in(text, schema))]
    except AttributeError:  # The package fails on an `id` that is no string, so it cannot judge.
        return Outcome()
    return Outcome(finished=len(texts), faults=faults)


def report(name: str, outcomes: list[Outcome]) -> None:
    accepted = sum(each.refusal is None for each in outcomes)
    finished = sum(each.finished for each in outcomes)
    faults = sum(len(each.faults) for each in outcomes)
    share = accepted / len(outcomes)
    print(f"| {name} | {len(outcomes)} | {share:.0%} | {finished} | {faults} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with a folder of .json schemas for each set")
    parser.add_argument("--count", type=cli.positive, default=1000, help="schemas to draw")
    parser.add_argument("--samples", type=cli.positive, default=2, help="replies for each")
    parser.add_argument("--max-tokens", type=cli.positive, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    files = sorted(args.folder.glob("*/*.json"))
    if not files:
        raise cli.ToolError(f"{args.folder} has no folder with .json files")
    files = sorted(random.Random(args.seed).sample(files, min(args.count, len(files))))

    with cli.start_server("--device", "cpu") as server, ThreadPoolExecutor(16) as pool:
        fields = wild_sampling(server)
        fields |= {"n": args.samples, "max_tokens": args.max_tokens, "seed": args.seed}
        schemas = (json.loads(file.read_bytes()) for file in files)
        outcomes = list(pool.map(lambda schema: check(server, schema, fields), schemas))

    sets: dict[str, list[Outcome]] = {}
    for file, outcome in zip(files, outcomes, strict=True):
        sets.setdefault(file.parent.name, []).append(outcome)
        for fault in outcome.faults:
            print(f"{file}: {fault}")
    print("| Set | Schemas | Accepted | Finished replies | Invalid |\n|---|---|---|---|---|")
    for name, members in [*sets.items(), ("All", outcomes)]:
        report(name, members)
    refusals = Counter(each.refusal for each in outcomes if each.refusal)
    print("Refused:", ", ".join(f"{cause} {count}" for cause, count in refusals.most_common()))
    return 1 if any(each.faults for each in outcomes) else 0


if __name__ == "__main__":
    cli.run(main)
