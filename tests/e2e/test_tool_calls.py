"""Calls under a grammar in each format, and hits on the turn that brings their results."""

import json

import pytest

from support.api import CHAT, assert_refused, exchange
from support.scripted import (
    HELLO,
    KIMI,
    LLAMA,
    QWEN,
    THOUGHT,
    answer,
    function,
    kimi_calls,
    prompt_of,
    qwen_call,
    record,
    with_results,
)

ROOM = record(room={"enum": ["attic"]}, guests={"const": 2})
BOOKED = {"room": "attic", "guests": 2}
WRONG_CALLS = {
    "qwen": (THOUGHT + qwen_call("book", room="garden"), QWEN),
    "kimi": (kimi_calls("book", '{"room": "garden"}'), KIMI),
    "llama": ('{"name": "book", "parameters": {"room": "garden"}}', LLAMA),
}


def hit_and_total(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["total_tokens"]


@pytest.mark.parametrize("family", WRONG_CALLS)
def test_a_grammar_steers_a_call_only_where_that_is_asked_for(saying, family):
    server = saying(*WRONG_CALLS[family])
    tools = [function("book", ROOM), function("rest", record())]

    def calls(**fields):
        got = answer(server, **{"tools": tools, "parallel_tool_calls": False, **fields})
        assert got.finish == "tool_calls"
        return got.calls

    def allowing(name, mode):
        return {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": mode,
                "tools": [{"type": "function", "function": {"name": name}}],
            },
        }

    assert calls() == [("book", {"room": "garden"})]
    assert calls(tools=[function("book", ROOM, strict=True)]) == [("book", BOOKED)]
    assert calls(tool_choice="required") == [("book", BOOKED)]
    assert calls(tool_choice={"type": "function", "function": {"name": "rest"}}) == [("rest", {})]
    assert calls(tool_choice=allowing("rest", "required")) == [("rest", {})]
    assert calls(tool_choice=allowing("rest", "auto")) == [("rest", {})]
    refused = exchange(
        server, CHAT, {"messages": HELLO, "tools": tools, "tool_choice": allowing("other", "auto")}
    )
    assert_refused(refused, "tool_choice", "not among the tools")


@pytest.mark.parametrize("family", ["qwen", "kimi"])
def test_the_choice_none_gives_no_call_and_hits(saying, family):
    server = saying(*WRONG_CALLS[family])
    body = {
        "messages": HELLO,
        "tools": [function("book", ROOM)],
        "temperature": 0,
        "max_tokens": 200,
    }
    first = server.post(CHAT, body)
    history = HELLO + with_results(first["choices"][0]["message"])
    last = server.post(CHAT, body | {"messages": history, "tool_choice": "none"})
    assert "tool_calls" not in last["choices"][0]["message"]
    assert hit_and_total(last)[0] >= hit_and_total(first)[1] - 1


def test_the_choice_none_leaves_llama_its_answers_in_json(saying):
    got = answer(saying('{"a": 1}', LLAMA), tools=[function("book", ROOM)], tool_choice="none")
    assert got.content == '{"a": 1}'


@pytest.mark.parametrize(
    ("opening", "text", "style"),
    [
        (THOUGHT, '{"a": "Use\\n<function=book>\\n</function> or <tool_call><function=rm>"}', QWEN),
        ("", '{"name": "rm", "parameters": {}}', LLAMA),
    ],
    ids=["qwen", "llama"],
)
def test_an_answer_under_a_grammar_is_no_call(saying, opening, text, style):
    got = answer(
        saying(opening + text, style), tools=[function("book", ROOM)], guided_choice=[text]
    )
    assert (got.content, got.calls) == (text, [])


def test_a_strict_tool_in_qwens_format_is_read_back_as_its_schema_says(saying):
    server = saying(THOUGHT + qwen_call("set", level="None"))
    level = {"type": ["string", "null"], "enum": ["None", "High"]}
    got = answer(server, tools=[function("set", record(level=level), strict=True)])
    assert got.calls == [("set", {"level": "None"})]
    tools = [function("set", record(**{"a>b": level}), strict=True)]
    assert_refused(exchange(server, CHAT, {"messages": HELLO, "tools": tools}), "tools", "a>b")


def test_a_call_in_json_keeps_its_digits_and_a_spare_one_is_text(saying):
    spare = '{"name": "rest"}'
    server = saying(
        '{"name": "add", "parameters": {"n": 123456789012345678901234}}; ' + spare, LLAMA
    )
    tools = [function("add", record(n={"type": "integer"})), function("rest", record())]
    added = ("add", {"n": 123456789012345678901234})
    assert answer(server, tools=tools).calls == [added, ("rest", {})]
    got = answer(server, tools=tools, parallel_tool_calls=False)
    assert (got.calls, got.content) == ([added], spare)


@pytest.mark.parametrize(
    "reply",
    [
        "Hm.\n" + qwen_call("write", text="AB") + "\n</think>",
        "Hm.\n" + qwen_call("write", text="AB</think>CD"),
    ],
    ids=["after", "inside"],
)
def test_a_call_that_ended_the_thinking_stays_in_the_history(saying, reply):
    server = saying(reply)
    body = {"tools": [function("write", record(text={"type": "string"}))], "temperature": 0}
    message = server.post(CHAT, body | {"messages": HELLO})["choices"][0]["message"]
    prompt = prompt_of(server, HELLO + with_results(message) + HELLO, **body)
    assert "<function=write>\n<parameter=text>\nAB" in prompt


def test_a_call_is_read_as_sent_once_a_default_has_changed(saying):
    server = saying(kimi_calls("rm", '{"force": true}'), KIMI)

    def tools(force):
        return [function("rm", {"properties": {"force": {"default": force}}})]

    first = server.post(CHAT, {"messages": HELLO, "tools": tools(True), "temperature": 0})
    message = first["choices"][0]["message"]
    message["tool_calls"][0]["function"]["arguments"] = "{}"
    history = HELLO + with_results(message)
    assert '{"force": true}' in prompt_of(server, history, tools=tools(True))
    assert '{"force": true}' not in prompt_of(server, history, tools=tools(False))


def test_a_strict_tool_lets_the_model_answer_and_think(saying):
    got = answer(saying(THOUGHT + "No room."), tools=[function("book", ROOM, strict=True)])
    assert (got.reasoning, got.content, got.finish) == ("Hm.", "No room.", "stop")


@pytest.mark.parametrize("strict", [False, True])
def test_the_one_call_that_is_allowed_may_quote_its_closing_marker(saying, strict):
    text = "It ends in </tool_call>."
    server = saying(THOUGHT + qwen_call("write", text=text) + "\n" + qwen_call("read"))
    tools = [function("write", record(text={"type": "string"}), strict=strict)]
    got = answer(server, tools=tools, parallel_tool_calls=False)
    assert (got.calls, got.content, got.finish) == ([("write", {"text": text})], "", "tool_calls")


@pytest.mark.parametrize(
    ("reply", "style"),
    [
        (kimi_calls("edit", '{ "path" :"caf\\u00e9",\n"lines":  [1,2]}'), KIMI),
        (THOUGHT + qwen_call("edit", path="café", lines="[1,2]"), QWEN),
        ('{"name":"edit","parameters":{"path":"caf\\u00e9","lines":[1,2]}}', LLAMA),
    ],
    ids=["kimi", "qwen", "llama"],
)
def test_a_respelled_call_hits_the_whole_reply_and_a_changed_one_is_read_as_sent(
    saying, reply, style
):
    server = saying(reply, style)
    properties = {"path": {"type": "string"}, "lines": {"type": "array"}, "all": {"default": False}}
    body = {"tools": [function("edit", {"properties": properties})], "temperature": 0}
    first = server.post(CHAT, body | {"messages": HELLO})
    message = first["choices"][0]["message"]

    def history(**arguments):
        (call,) = message["tool_calls"]
        respelled = call | {"function": {"name": "edit", "arguments": json.dumps(arguments)}}
        return HELLO + with_results(message | {"tool_calls": [respelled]})

    for same in (
        history(path="café", lines=[1, 2]),
        history(all=False, lines=[1.0, 2], path="café"),
    ):
        second = server.post(CHAT, body | {"messages": same, "max_tokens": 1})
        assert hit_and_total(second)[0] >= hit_and_total(first)[1] - 1
        assert "[1,2]" in prompt_of(server, same, **body)
    assert "[1, 2]" in prompt_of(server, history(path="other", lines=[1, 2]), **body)


def test_one_key_never_gets_the_spelling_of_another(saying):
    server = saying(
        kimi_calls("f", '{ "a"  :1}'), KIMI, "--api-key", "first", "--api-key", "second"
    )
    body = {"tools": [function("f", {})], "temperature": 0}
    server.headers["Authorization"] = "Bearer first"
    message = server.post(CHAT, body | {"messages": HELLO})["choices"][0]["message"]
    message["tool_calls"][0]["function"]["arguments"] = '{"a":1}'
    assert '{ "a"  :1}' in prompt_of(server, HELLO + with_results(message), **body)
    server.headers["Authorization"] = "Bearer second"
    assert '{"a":1}' in prompt_of(server, HELLO + with_results(message), **body)
