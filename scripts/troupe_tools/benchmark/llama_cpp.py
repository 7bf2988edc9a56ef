"""Times Troupe and llama.cpp's server on the CPU, in turns, with the same prompts and threads.

Each GGUF file holds the model's weights in BF16 or F16, and gets a server of its own. Nothing is
reused from a cache, and nobody drafts. The figures are medians, in tokens a second.
"""

import argparse
import os
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

from troupe_tools import ROOT
from troupe_tools.cli import ToolError, positive, start_server
from troupe_tools.client import ApiError, Client

DECODE_TOKENS = 128
START_SECONDS = 600
SETTLING_SECONDS = 0.2  # A server's threads spin for a while after its turn.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a model's folder, or its name on the hub")
    add("gguf", nargs="+", type=Path)
    add("--llama-server", default="llama-server", metavar="PROGRAM")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--prompt-tokens", nargs="+", type=positive, default=[128, 512, 2048])
    add("--repeats", type=positive, default=5)
    return parser.parse_args()


@contextmanager
def start_llama_server(program: str, gguf: Path, threads: int, context: int) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {"model": gguf, "port": port, "threads": threads, "ctx-size": context, "parallel": 1}
    command = [program, *(word for name in flags for word in (f"--{name}", str(flags[name])))]
    client, deadline = Client(f"http://127.0.0.1:{port}"), time.monotonic() + START_SECONDS
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ToolError(f"`{' '.join(command)}` did not start; run it to see why")
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def is_ready(server: Client) -> bool:
    with suppress(ApiError, ConnectionError):
        server.text("/health")
        return True
    return False


def seconds_for(server: Client, prompt: list[int], new_tokens: int) -> float:
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    no_reuse = {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}  # Each reads its own.
    start = time.perf_counter()
    usage = server.post("/v1/completions", body | no_reuse)["usage"]
    seconds = time.perf_counter() - start
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), new_tokens):
        raise ToolError(f"{server.url} did other work than was asked: {usage}")
    return seconds


def rates(server: Client, prompt: list[int]) -> tuple[float, float]:
    """Of prefill and of decode."""
    time.sleep(SETTLING_SECONDS)
    prefill = seconds_for(server, prompt, 1)
    decode = seconds_for(server, prompt, 1 + DECODE_TOKENS) - prefill
    return len(prompt) / prefill, DECODE_TOKENS / decode


def main() -> int:
    args = parse_arguments()
    context = max(args.prompt_tokens) + 2 * DECODE_TOKENS
    flags = ("--model-path", args.model, "--device", "cpu", "--cpu-threads", args.threads)
    with ExitStack() as stack:
        troupe = stack.enter_context(start_server(*flags, "--disable-speculation"))
        servers: dict[str, Client] = {"Troupe": troupe}
        for gguf in args.gguf:
            peer = start_llama_server(args.llama_server, gguf, args.threads, context)
            servers[f"llama.cpp, {gguf.name}"] = stack.enter_context(peer)

        prose = (ROOT / "docs/architecture.md").read_text()
        ids = troupe.post("/tokenize", {"prompt": prose})["tokens"]
        ids *= context // len(ids) + 1
        for server in servers.values():  # Brings the weights into memory.
            seconds_for(server, ids[:16], 4)

        print(f"{'Prompt':>6}  {'Server':<44}{'prefill':>10}{'decode':>10}")
        for length in args.prompt_tokens:
            rounds = [
                [rates(server, ids[:length]) for server in servers.values()]
                for _ in range(args.repeats)
            ]
            for name, own in zip(servers, zip(*rounds, strict=True), strict=True):
                prefill, decode = map(median, zip(*own, strict=True))
                print(f"{length:>6}  {name:<44}{prefill:>10.0f}{decode:>10.1f}", flush=True)
    return 0
