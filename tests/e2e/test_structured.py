"""Grammars in each dialect. The demo model knows none of the formats: only masks make it fit."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.api import (
    CHAT,
    COMPLETIONS,
    FACTS,
    RESPONSES,
    assert_refused,
    assert_serves,
    chat_body,
    exchange,
    output_text,
    user,
)
from support.scripted import THOUGHT, answer, record
from support.servers import assert_clean, wait_until
from support.workers import is_alive, tp_flags, workers_of

schemas = pytest.importorskip("troupe_tools.schemas")


def integer(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


ALARM = record(hour=integer(0, 23), loud={"type": "boolean"})
PARCEL = {
    "$defs": {"stop": record(city={"enum": ["Zürich", "東京"]}, day=integer(-3, 40))},
    **record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        label={"type": "string", "minLength": 2, "maxLength": 8},
        weight={
            "anyOf": [{"type": "number", "exclusiveMinimum": 0, "maximum": 2.5}, {"type": "null"}]
        },
        route={"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
    ),
}
LONG_PATTERN = "([a-c][0-9]-){60}"


def strictly(schema, strict=True):
    described = {"name": "reply", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def sampled(**fields):
    return chat_body("Hello!", **{"temperature": 1, "seed": 1, "max_tokens": 1500, **fields})


def texts(server, **fields):
    choices = server.post(CHAT, sampled(**fields))["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def assert_fit(replies, schema):
    assert [schemas.fault_in(text, schema) for text in replies] == [None] * len(replies)


def grammar_processes(server):
    """The one that starts the others comes first. They are no children of the server."""
    command = Path(f"/proc/{server.process.pid}/cmdline").read_bytes()

    def is_ours(folder):
        try:
            named = (folder / "comm").read_text() == "troupe-grammar\n"
            return named and (folder / "cmdline").read_bytes() == command
        except OSError:
            return False

    pids = [int(folder.name) for folder in Path("/proc").glob("[0-9]*") if is_ours(folder)]
    return sorted(pids, key=lambda pid: os.getsid(pid) != pid)


@pytest.fixture
def own_server(launch, request):
    """Its command line is like no other's."""
    return launch("--served-model-name", f"{request.node.name}-{os.getpid()}")


def test_each_sample_fits_and_they_differ(demo):
    replies = texts(demo, n=8, **strictly(PARCEL))
    assert_fit(replies, PARCEL)
    assert len(set(replies)) > 4
    assert_clean(demo)


@pytest.mark.parametrize(
    "schema",
    [
        PARCEL,
        {
            "type": "array",
            "items": {"type": "string", "minLength": 1, "maxLength": 3},
            "maxItems": 3,
        },
        {
            "properties": {
                "a": {"format": "date", "type": "string"},
                "b": {"pattern": r"é\W|^\S$"},
            },
            "minProperties": 1,
        },
        {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "null"}},
        {
            "items": {"type": "number", "minimum": -0.25, "exclusiveMaximum": 1e-3},
            "minItems": 4,
            "maxItems": 4,
        },
        {"type": "object"},
    ],
)
def test_nearly_random_replies_are_valid_under_another_implementation(demo, schema):
    fields = schemas.wild_sampling(demo) | {"n": 24, "max_tokens": 400, "seed": 0}
    outcome = schemas.check(demo, schema, fields)
    assert (outcome.refusal, outcome.faults) == (None, [])
    assert outcome.finished >= 8


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "(red|青) [0-9]{2}"}, "(red|青) [0-9]{2}"),
        ({"ebnf": 'root ::= [0-9] " = " ("yes" | "no")'}, "[0-9] = (yes|no)"),
        ({"json_schema": '{"const": [1]}'}, r"\[1\]"),
        ({"structured_outputs": {"choice": ["a.c", 'say "hi"']}}, r'a\.c|say "hi"'),
        ({"structured_outputs": {"json": {"enum": [True]}}}, "true"),
        ({"structured_outputs": {"grammar": 'root ::= "ok"'}}, "ok"),
        ({"guided_regex": "x{3}"}, "xxx"),
        (
            {
                "response_format": {
                    "type": "structural_tag",
                    "format": {"type": "const_string", "value": "ok"},
                }
            },
            "ok",
        ),
    ],
)
def test_the_spellings_of_sglang_and_vllm(demo, fields, pattern):
    completion = demo.post(COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 50, **fields})
    native = demo.post("/generate", {"text": "a", "sampling_params": fields})
    for text in [
        *texts(demo, n=2, **fields),
        native["text"],
        *(c["text"] for c in completion["choices"]),
    ]:
        assert re.fullmatch(pattern, text)


def test_json_object_and_the_earlier_form_of_a_structural_tag(demo):
    opened = demo.post(CHAT, sampled(max_tokens=1, response_format={"type": "json_object"}))
    assert opened["choices"][0]["message"]["content"].startswith("{")
    structure = {"begin": "one", "schema": {"const": 7}, "end": "!"}
    tag = {"type": "structural_tag", "triggers": ["one"], "structures": [structure]}
    reply = demo.post(CHAT, chat_body("Repeat: one two", response_format=tag))
    assert reply["choices"][0]["message"]["content"].startswith("one7!")


def test_responses_take_a_format_and_repeat_it(demo):
    text = {"format": {"type": "json_schema", "name": "alarm", "schema": ALARM, "strict": True}}
    response = demo.post(RESPONSES, {"input": "Hello!", "text": text, "seed": 0})
    assert response["text"] == text
    assert_fit([output_text(response)], ALARM)


def test_the_model_chooses_within_the_grammar(demo):
    messages = [{"role": "system", "content": FACTS}, user("What is Mira's code?")]
    choices = [f"Mira's code is {code}." for code in (1111, 4821, 7305)]
    assert texts(
        demo, messages=messages, temperature=0, structured_outputs={"choice": choices}
    ) == [choices[1]]


def test_thinking_is_free_and_the_answer_fits(saying):
    server = saying(THOUGHT + "Any time.")
    thought = answer(server, **strictly(ALARM))
    direct = answer(server, reasoning_effort="none", **strictly(ALARM))
    assert (thought.reasoning, direct.reasoning) == ("Hm.", "")
    assert_fit([thought.content, direct.content], ALARM)


@pytest.mark.parametrize("text", [" yes", "\n  indented\n"])
def test_an_answer_keeps_its_white_space_after_thinking(saying, text):
    assert answer(saying(THOUGHT + "No room."), guided_choice=[text]).content == text


def test_only_max_tokens_ends_an_answer_early(demo):
    brace, end = demo.post("/tokenize", {"prompt": "}<|im_end|>"})["tokens"]
    for setting in [
        {"min_tokens": 500},
        {"ignore_eos": True},
        {"stop": [":", "}"]},
        {"stop_token_ids": [brace]},
        {"logit_bias": {end: 100}},
        {"top_k": 1, "min_p": 0.9},
    ]:
        assert_fit(texts(demo, **setting, **strictly(ALARM)), ALARM)
    cut = demo.post(CHAT, sampled(max_tokens=3, **strictly(ALARM)))
    assert cut["choices"][0]["finish_reason"] == "length"


def test_bounds_beyond_64_bits_are_served(demo):
    schema = record(size=integer(0, 18446744073709552000))
    assert_fit(texts(demo, **strictly(schema)), schema)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"regex": "(open"}, "regex", "not closed"),
        ({"ebnf": "root ::= missing"}, "ebnf", "missing"),
        (
            {"structured_outputs": {"choice": ["a"], "regex": "b"}},
            "structured_outputs.choice",
            "together",
        ),
        ({"structured_outputs": {"lark": "a"}}, "structured_outputs", "needs one of"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema", "required"),
        (strictly(integer(5, 4)), "response_format", "no answer fits"),
        (strictly({"uniqueItems": True}), "response_format", "uniqueItems"),
    ],
)
def test_a_bad_grammar_names_its_field(demo, stream, fields, param, cause):
    assert_refused(exchange(demo, CHAT, sampled(stream=stream, **fields)), param, cause)


def test_a_schema_that_is_not_strict_may_use_any_keyword(demo):
    schema = {"items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    assert json.loads(texts(demo, **strictly(schema, strict=False))[0]) == [1, 1]


def test_a_dead_end_fails_its_request(demo):
    body = sampled(ebnf='root ::= "a" endless\nendless ::= endless "b"')
    assert_refused(exchange(demo, CHAT, body), "ebnf", "fits")
    assert_clean(demo)


def test_a_sequence_keeps_its_place_through_preemption(serve):
    server = serve("--max-running-requests", 4)
    before = server.stats()["preemptions"]
    with ThreadPoolExecutor() as pool:
        crowd = pool.submit(texts, server, n=4, regex=LONG_PATTERN * 6)
        wait_until(lambda: server.stats()["running"] == 4, "the crowd has every seat")
        assert_serves(server)
        assert all(re.fullmatch(LONG_PATTERN * 6, text) for text in crowd.result())
    assert server.stats()["preemptions"] > before


@pytest.mark.parametrize("flags", [("--separate-worker",), tp_flags(2)])
def test_a_sequence_keeps_its_place_through_a_restart(launch, flags):
    server = launch(*flags)
    events = server.events(CHAT, sampled(regex=LONG_PATTERN * 5))
    chunks = [next(events) for _ in range(10)]
    os.kill(workers_of(server)[0], signal.SIGKILL)
    chunks += events
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert re.fullmatch(LONG_PATTERN * 5, text)
    assert server.stats()["preemptions"] == 1


def test_a_stalled_grammar_delays_only_its_own_request(own_server):
    events = own_server.events(CHAT, sampled(regex=LONG_PATTERN * 8))
    chunks = [next(events) for _ in range(10)]
    _, stalled = grammar_processes(own_server)
    os.kill(stalled, signal.SIGSTOP)
    try:
        assert_serves(own_server)
        assert texts(own_server, regex="other") == ["other"]
    finally:
        os.kill(stalled, signal.SIGCONT)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in [*chunks, *events])
    assert re.fullmatch(LONG_PATTERN * 8, text)
    assert_clean(own_server)


def test_a_grammar_that_is_busy_ends_with_its_last_request(own_server):
    events = own_server.events(CHAT, sampled(regex=LONG_PATTERN * 8))
    next(events)
    _, stalled = grammar_processes(own_server)
    os.kill(stalled, signal.SIGSTOP)
    try:
        assert_serves(own_server)
        events.close()
        assert_clean(own_server)
    finally:
        os.kill(stalled, signal.SIGCONT)
    wait_until(lambda: not is_alive(stalled), "it is not kept")


def test_a_grammar_is_compiled_once_for_each_salt_and_again_if_its_process_dies(own_server):
    for salt in ("a", "a", "b"):
        assert texts(own_server, regex="ok", cache_salt=salt) == ["ok"]
    processes = grammar_processes(own_server)
    assert len(processes) == 1 + 2
    for pid in processes:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)), "they have ended")
    assert texts(own_server, regex="ok", cache_salt="a") == ["ok"]

    processes = grammar_processes(own_server)
    own_server.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "none outlives the server")
    own_server.process.wait()


def test_more_grammars_than_places_take_turns(serve):
    server = serve("--max-running-requests", 4)
    words = [f"word {number}" for number in range(24)]
    with ThreadPoolExecutor(len(words)) as pool:
        assert list(pool.map(lambda word: texts(server, regex=word)[0], words)) == words
