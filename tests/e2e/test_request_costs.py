"""What a request costs the server, in processor time and peak memory, as it grows tenfold."""

import base64
import json
import os
import re
import resource
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.api import CHAT, COMPLETIONS, RESPONSES, exchange, user
from support.servers import DEVICE
from troupe_tools import DEMO_MODEL
from troupe_tools.text_samples import TEXT_MODELS

MB = 1 << 20
MESSAGES = "/v1/messages"
LONG_TOKEN = 767  # The `long_token` server spells it with 256 bytes.

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="CUDA reserves more than the cap on memory")


@dataclass(frozen=True)
class Shape:
    """`body(1)` is a large request of its kind; `body(10)` has ten times as much of each part."""

    route: str
    body: Callable[[int], object]
    status: int  # Of `body(10)`.
    server: str = "demo"


def keys(count, value=0):
    return {f"k{number}": value for number in range(count)}


def nested(depth, value):
    return value if depth == 0 else [nested(depth - 1, value)]


def chat(*messages, **fields):
    return {"messages": [*messages, user("Hello!")], "max_tokens": 1, **fields}


def calls(count, name="f", arguments="{}"):
    call = {"function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call] * count}


def bare_calls(count):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * count}


def tool(parameters, name="f"):
    return [{"function": {"name": name, "parameters": parameters}}]


def shared_schema(count):
    properties = keys(count, {"$ref": "#/choice"})
    return {"properties": properties, "choice": {"enum": list(range(count))}}


def batch(k, **fields):
    return {"prompt": ["a"] * 100 * k, "max_tokens": 0, **fields}


def native_batch(k, **sampling):
    return {"text": ["a"] * 100 * k, "sampling_params": {"max_new_tokens": 0, **sampling}}


def stops(k):
    return [f"{number:04}" + "x" * 1020 for number in range(6 * k)]


def response(k, item):
    return {"input": [item] * 6000 * k, "max_output_tokens": 1}


SHAPES = {
    "stop strings x prompts": Shape(COMPLETIONS, lambda k: batch(k, stop=stops(k)), 200),
    "stop strings x texts": Shape("/generate", lambda k: native_batch(k, stop=stops(k)), 200),
    "stop strings x samples": Shape(CHAT, lambda k: chat(n=12 * k, stop=stops(k)), 200),
    "biases and stop ids x prompts": Shape(
        COMPLETIONS,
        lambda k: batch(
            k, logit_bias=dict.fromkeys(range(100 * k), 1), stop_token_ids=list(range(25 * k))
        ),
        200,
    ),
    "names x prompts": Shape(
        COMPLETIONS,
        lambda k: batch(k, **dict.fromkeys(("model", "cache_salt", "extra_key"), "x" * 100 * k)),
        200,
    ),
    "keys x prompts": Shape(COMPLETIONS, lambda k: batch(k, **keys(20_000 * k)), 200),
    "sampling keys x texts": Shape("/generate", lambda k: native_batch(k, **keys(20_000 * k)), 200),
    "keys x calls": Shape("/tokenize", lambda k: chat(calls(300 * k) | keys(20_000 * k)), 200),
    "echo": Shape(
        COMPLETIONS, lambda k: batch(1, echo=True, logprobs=2) | {"prompt": [5] * 20 * k}, 200
    ),
    "prompt ids": Shape(COMPLETIONS, lambda k: {"prompt": [5] * 200_000 * k, "echo": True}, 400),
    "a long message": Shape(CHAT, lambda k: chat(user("word " * 100_000 * k)), 400),
    "one long word": Shape("/tokenize", lambda k: {"prompt": "Z" * 200_000 * k}, 200),
    "white space": Shape("/tokenize", lambda k: {"prompt": " \t" * 50_000 * k + "a"}, 200),
    "messages": Shape("/tokenize", lambda k: chat(*[{"role": "tool"}] * 6500 * k), 200),
    "parts of a message": Shape(CHAT, lambda k: chat(user(["word "] * 6500 * k)), 400),
    "calls": Shape(CHAT, lambda k: chat(bare_calls(6500 * k)), 400),
    "calls to tokenize": Shape("/tokenize", lambda k: chat(bare_calls(3000 * k)), 200),
    "calls x messages": Shape(CHAT, lambda k: chat(*[bare_calls(1000 * k)] * k), 400),
    "a call's name x results": Shape(
        "/tokenize", lambda k: chat(calls(1, "f" * 10_000 * k), *[{"role": "tool"}] * 1000 * k), 200
    ),
    "calls in responses": Shape(
        RESPONSES, lambda k: response(k, {"type": "function_call", "name": "f"}), 400
    ),
    "messages in responses": Shape(RESPONSES, lambda k: response(k, user("")), 400),
    "tools": Shape(CHAT, lambda k: chat(tools=tool({}) * 3000 * k), 400),
    "empty objects in a tool": Shape(CHAT, lambda k: chat(tools=tool([{}] * 100_000 * k)), 400),
    "nested lists in a tool": Shape(
        CHAT, lambda k: chat(tools=tool([nested(100, 0)] * 500 * k)), 400
    ),
    "a tool's name x parameters": Shape(
        CHAT,
        lambda k: chat(tools=tool({"properties": keys(7000 * k, {"const": ""})}, "f" * 51 * k)),
        400,
        "qwen_like",
    ),
    "a schema x references": Shape(
        "/tokenize", lambda k: chat(tools=tool(shared_schema(200 * k))), 400, "qwen_like"
    ),
    "depth x indented values": Shape(
        CHAT, lambda k: chat(tools=tool(nested(12 * k, [0] * 50_000 * k))), 400, "llama_like"
    ),
    "arguments x calls": Shape(
        CHAT,
        lambda k: chat(calls(100 * k, arguments={"a": [[]] * 100 * k})),
        400,
        "qwen_like",
    ),
    "a schema x prompts": Shape(
        COMPLETIONS, lambda k: batch(k, json_schema={"description": "x" * 100_000 * k}), 200
    ),
    "choices": Shape(
        CHAT, lambda k: chat(structured_outputs={"choice": ["x" * 50] * 10_000 * k}), 400
    ),
    "blocks of a message": Shape(
        MESSAGES, lambda k: chat(user([{"type": "text", "text": "word "}] * 6500 * k)), 400
    ),
    "a deferred tool x references": Shape(
        MESSAGES,
        lambda k: chat(
            user([{"type": "tool_reference", "tool_name": "f"}] * 1000 * k),
            tools=[{"name": "f", "description": "x" * 10_000 * k, "defer_loading": True}],
        ),
        400,
    ),
    "a namespace x its tools": Shape(
        RESPONSES,
        lambda k: {
            "input": "a",
            "tools": [
                {
                    "type": "namespace",
                    "name": "n",
                    "description": "x" * 10_000 * k,
                    "tools": [{"name": name} for name in keys(1000 * k)],
                }
            ],
        },
        400,
    ),
    "template variables": Shape(CHAT, lambda k: chat(chat_template_kwargs=keys(20_000 * k)), 200),
    "long tokens": Shape(
        "/detokenize", lambda k: {"tokens": [LONG_TOKEN] * 50_000 * k}, 400, "long_token"
    ),
    "long tokens x lists": Shape(
        "/detokenize", lambda k: {"tokens": [[LONG_TOKEN] * 50 * k] * 100 * k}, 400, "long_token"
    ),
    "short tokens": Shape("/detokenize", lambda k: {"tokens": [300] * 100_000 * k}, 200),
}


def status_bytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10


def processor_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = shutil.copytree(DEMO_MODEL, tmp_path_factory.mktemp("long_token") / "model")
    ranks = (folder / "tiktoken.model").read_text().splitlines()
    ranks[LONG_TOKEN] = f"{base64.b64encode(b'-' * 256).decode()} {LONG_TOKEN}"
    (folder / "tiktoken.model").write_text("\n".join(ranks))
    families = {name: TEXT_MODELS / name for name in ("qwen_like", "llama_like")}
    return {"demo": DEMO_MODEL, "long_token": folder, **families}


@pytest.mark.parametrize("name", SHAPES)
def test_a_request_costs_its_size(launch, tokenizers, name):
    shape = SHAPES[name]
    # A fresh server has no freed memory to hide a cost in. With a short context, long prompts are
    # read but not computed.
    server = launch(
        "--tokenizer-path", tokenizers[shape.server], "--context-length", 512, "--cpu-threads", 1
    )
    if re.search("lib[at]san", Path(f"/proc/{server.process.pid}/maps").read_text()):
        pytest.skip("a sanitizer multiplies time and memory")
    server.post(COMPLETIONS, batch(1))
    cap = status_bytes(server, "VmData") + 2048 * MB
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
    resident = status_bytes(server, "VmRSS")
    costs = []
    for k in (1, 10):
        body = json.dumps(shape.body(k), separators=(",", ":")).encode()
        before = processor_seconds(server)
        answer = exchange(server, shape.route, body)
        costs.append((processor_seconds(server) - before, status_bytes(server, "VmHWM") - resident))
    (usual_seconds, usual_memory), (seconds, memory) = costs
    assert answer.status == shape.status, answer.body[:300]
    # The constants cover the clock's ticks and the allocator's steps.
    assert seconds < min(20 * usual_seconds + 0.4, 5)
    assert memory < min(12 * usual_memory + 48 * MB, 30 * len(body) + 64 * MB)
