"""A streamed reply, put together, equals the plain one, whatever the request mixes."""

import random

import pytest

from support.api import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    RESPONSE_TOOLS,
    RESPONSES,
    chat_body,
    output_text,
    repeat_prompt,
)
from troupe_tools.models import demo_tasks

# Without a cache, both replies come from the same arithmetic, and compare exactly. On the CPU,
# three drafts a step still round as none do; more, which measured times may choose, do not.
FLAGS = ("--disable-radix-cache", "--speculative-num-steps", 3)
ROUNDS = 25


def accumulate(whole, part):
    """Adds a chunk's part to what came before, as clients do."""
    if whole is None or part is None:
        return part if whole is None else whole
    if isinstance(part, dict):
        return {key: accumulate(whole.get(key), part.get(key)) for key in whole | part}
    return part if isinstance(part, int) else whole + part


def assemble(chunks):
    choice, calls = None, {}
    for chunk in chunks:
        (part,) = chunk["choices"]
        if "delta" in part:
            part["message"] = part.pop("delta")
            for call in part["message"].pop("tool_calls", []):
                calls[call["index"]] = accumulate(calls.get(call["index"]), call)
        choice = accumulate(choice, part)
    if calls:
        choice["message"]["tool_calls"] = list(calls.values())
        choice["message"]["content"] = choice["message"]["content"] or None
    return choice


def stop_fields(rng, text):
    """Stop strings that match, or that nearly do, and a limit that may cut a character."""
    starts = [rng.randrange(len(text)) for _ in range(rng.randint(0, 3))]
    return {
        "stop": [text[at : at + rng.randint(1, 6)] + rng.choice(["", "~"]) for at in starts],
        "max_tokens": rng.choice([100, rng.randint(0, 20)]),
        "no_stop_trim": rng.random() < 0.3,
        "return_token_ids": rng.random() < 0.3,
    }


def split_text(rng):
    return f"{demo_tasks.any_text(rng, 4)} {''.join(rng.choices(demo_tasks.NON_ASCII, k=3))}"


def random_chat(rng):
    if rng.random() < 0.4:
        cities = " and ".join(rng.sample(demo_tasks.CITIES, rng.randint(1, 2)))
        text, fields = f"What is the weather in {cities}?", {"tools": CHAT_TOOLS}
        fields["tool_choice"] = rng.choice(["auto", "required", "none"])
    else:
        text, fields = f"Repeat: {split_text(rng)}", {}
    if rng.random() < 0.5:
        fields |= {"logprobs": True, "top_logprobs": rng.randint(0, 3)}
    return chat_body(text, **fields, **stop_fields(rng, text))


def random_completion(rng):
    text = split_text(rng)
    fields = {"echo": rng.random() < 0.4, "logprobs": rng.choice([None, 0, 2]), "seed": 1}
    fields["temperature"] = rng.choice([0, 0, 20])  # A hot draw gives stray bytes.
    return {"prompt": repeat_prompt(text), **fields, **stop_fields(rng, text)}


@pytest.mark.parametrize(("route", "draw"), [(CHAT, random_chat), (COMPLETIONS, random_completion)])
def test_streamed_equals_plain(serve, route, draw):
    server = serve(*FLAGS)
    for seed in range(ROUNDS):
        body = draw(random.Random(seed))
        plain = server.post(route, body)
        *chunks, last = server.events(route, body | {"stream_options": {"include_usage": True}})
        assert [assemble(chunks)] == plain["choices"], body
        assert last["usage"] == plain["usage"], body


def test_streamed_equals_plain_in_generate(serve):
    server = serve(*FLAGS)
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        text = split_text(rng)
        fields = stop_fields(rng, text)
        sampling = {
            "temperature": 0,
            "max_new_tokens": fields["max_tokens"],
            "stop": fields["stop"],
        }
        body = {"text": repeat_prompt(text), "sampling_params": sampling, "return_logprob": True}
        *_, last = server.events("/generate", body)
        plain = server.post("/generate", body)
        for reply in (last, plain):
            meta = reply.pop("meta_info")
            reply |= {key: meta[key] for key in ("finish_reason", "output_token_logprobs")}
        assert last == plain, body


def test_streamed_equals_plain_in_responses(serve):
    server = serve(*FLAGS)
    for seed in range(ROUNDS):
        chat = random_chat(random.Random(seed))
        body = {"input": chat["messages"], "temperature": 0, "stop": chat["stop"]}
        body["max_output_tokens"] = chat["max_tokens"]
        if "tools" in chat:
            body |= {"tools": RESPONSE_TOOLS, "tool_choice": chat["tool_choice"]}
        plain, events = server.post(RESPONSES, body), list(server.events(RESPONSES, body))
        text, arguments = (
            "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")
            for kind in ("output_text", "function_call_arguments")
        )
        assert text == output_text(plain), body
        assert arguments == "".join(item.get("arguments", "") for item in plain["output"]), body
        assert events[-1]["response"]["usage"] == plain["usage"], body
