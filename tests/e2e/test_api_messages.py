"""Anthropic's /v1/messages, through its own package and as Claude Code uses it."""

import json
import re

import pytest

from support.api import FACTS, WEATHER, exchange, user
from support.scripted import HELLO, KIMI, THOUGHT, kimi_calls, qwen_call, record

anthropic = pytest.importorskip("anthropic")

MESSAGES, COUNT = "/v1/messages?beta=true", "/v1/messages/count_tokens?beta=true"
TOOL = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}
QUESTION = [user("What is Mira's code?")]


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    """Gives a message as a dict, as the package puts it together."""

    def send(server, messages, **fields):
        fields = {"model": "m", "max_tokens": 300, "messages": messages, **fields}
        with anthropic.Anthropic(
            base_url=server.url, api_key="none", max_retries=0, timeout=120
        ) as client:
            if request.param == "whole":
                message = client.messages.create(**fields, extra_body={"temperature": 0})
            else:
                with client.messages.stream(**fields, extra_body={"temperature": 0}) as stream:
                    message = stream.get_final_message()
        return message.model_dump(exclude_none=True, warnings=False)

    return send


def said(message):
    return "".join(block["text"] for block in message["content"] if block["type"] == "text")


def uses(message):
    return [
        (each["name"], each["input"]) for each in message["content"] if each["type"] == "tool_use"
    ]


def with_results(message):
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": [text("18 degrees")]}
        for call in calls
    ]
    return [{"role": "assistant", "content": message["content"]}, user(results)]


def hit(message):
    return message["usage"]["cache_read_input_tokens"]


def prompt_size(message):
    return message["usage"]["input_tokens"] + hit(message)


def count(server, messages, **fields):
    return server.post(COUNT, {"messages": messages, **fields})["input_tokens"]


def refusal(answer, status=400, kind="invalid_request_error"):
    body = json.loads(answer.body)
    assert (answer.status, body["type"], body["error"]["type"]) == (status, "error", kind)
    return body["error"]["message"]


def test_an_answer_and_its_usage(demo, ask):
    first = ask(demo, QUESTION, system=FACTS)
    again = ask(demo, [user([text(QUESTION[0]["content"])])], system=[text(FACTS)])
    size = count(demo, QUESTION, system=FACTS)
    assert (said(first), first["stop_reason"], first["model"]) == (
        "Mira's code is 4821.",
        "end_turn",
        "m",
    )
    assert [(prompt_size(each), hit(each)) for each in (first, again)] == [
        (size, 0),
        (size, size - 1),
    ]


def test_the_reasons_to_stop_and_a_continued_message(demo, ask):
    repeat = [user("Repeat: one two three four")]
    stopped = ask(demo, repeat, stop_sequences=["never", " three"])
    assert (said(stopped), stopped["stop_reason"], stopped["stop_sequence"]) == (
        "one two",
        "stop_sequence",
        " three",
    )
    cut = ask(demo, repeat, max_tokens=2)
    assert (cut["stop_reason"], cut["usage"]["output_tokens"]) == ("max_tokens", 2)
    assert said(ask(demo, [*repeat, {"role": "assistant", "content": "one two"}])) == " three four"


def test_calls_and_the_turn_that_hits_them(demo, ask):
    question = [user("What is the weather in Oslo and Lima?")]
    first = ask(demo, question, tools=[TOOL])
    assert uses(first) == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
    assert first["stop_reason"] == "tool_use"
    second = ask(demo, question + with_results(first), tools=[TOOL])
    assert said(second) == "The tool says: 18 degrees"
    assert hit(second) >= prompt_size(first) + first["usage"]["output_tokens"] - 1
    for choice, calls in [
        ({"type": "none"}, 0),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
    ]:
        assert len(uses(ask(demo, question, tools=[TOOL], tool_choice=choice))) == calls


def test_schemas_and_forced_calls(demo, ask):
    schema = record(city={"enum": ["Paris"]})
    typed = ask(demo, HELLO, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(said(typed)) == {"city": "Paris"}
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "go"},
    ):
        message = ask(
            demo, HELLO, tools=[{"name": "go", "input_schema": schema}], tool_choice=choice
        )
        assert uses(message) == [("go", {"city": "Paris"})]


def test_thinking_is_a_block_that_can_be_sent_back(saying, ask):
    server = saying(THOUGHT + qwen_call("get_weather", city="Oslo"))
    first = ask(server, HELLO, tools=[TOOL], thinking={"type": "adaptive"})
    assert [block["type"] for block in first["content"]] == ["thinking", "tool_use"]
    assert first["content"][0]["thinking"] == "Hm."
    assert first["content"][0]["signature"]
    second = ask(server, HELLO + with_results(first), tools=[TOOL])
    assert hit(second) >= prompt_size(first) + first["usage"]["output_tokens"] - 1
    brief = ask(server, HELLO, tools=[TOOL], thinking={"type": "enabled", "budget_tokens": 2})
    assert brief["content"][0]["thinking"] == "Hm"
    plain = ask(server, HELLO, tools=[TOOL], thinking={"type": "disabled"})
    assert [block["type"] for block in plain["content"]] == ["tool_use"]


def test_a_call_that_was_cut_short_has_an_object_as_its_input(saying):
    server = saying(THOUGHT + qwen_call("get_weather", city="A name that goes on and on"))
    cut = server.post(
        MESSAGES, {"messages": HELLO, "tools": [TOOL], "max_tokens": 60, "temperature": 0}
    )
    assert (cut["stop_reason"], uses(cut)) == ("max_tokens", [("get_weather", {})])


def test_malformed_arguments_are_text_and_no_call(saying):
    server = saying(kimi_calls("get_weather", "{'city': 'Oslo'}"), KIMI)
    message = server.post(MESSAGES, {"messages": HELLO, "tools": [TOOL], "temperature": 0})
    assert (said(message), uses(message)) == ("{'city': 'Oslo'}", [])


def test_an_input_keeps_all_digits_of_an_integer(saying):
    server = saying(THOUGHT + qwen_call("add", n="123456789012345678901234"))
    tools = [{"name": "add", "input_schema": record(n={"type": "integer"})}]
    first = server.post(MESSAGES, {"messages": HELLO, "tools": tools, "temperature": 0})
    assert uses(first) == [("add", {"n": 123456789012345678901234})]
    history = HELLO + with_results(first)
    second = server.post(MESSAGES, {"messages": history, "tools": tools, "max_tokens": 1})
    assert hit(second) >= sum(first["usage"].values()) - 1


def test_a_seed_repeats_a_message(demo):
    body = {"messages": HELLO, "max_tokens": 20, "temperature": 2}
    first, again, other = (said(demo.post(MESSAGES, body | {"seed": seed})) for seed in (1, 1, 2))
    assert first == again != other


def test_the_billing_header_is_no_part_of_the_prompt(demo):
    header = "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"
    sizes = {
        count(demo, QUESTION, system=system)
        for system in (FACTS, [text(header), text(FACTS)], f"{header}\n\n{FACTS}")
    }
    assert len(sizes) == 1


def test_a_deferred_tool_appears_where_it_is_referred_to_and_keeps_its_types(saying, ask):
    server = saying(THOUGHT + qwen_call("ship", postcode="10115"))
    deferred = {
        "name": "ship",
        "input_schema": record(postcode={"type": "string"}),
        "defer_loading": True,
    }
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert count(server, HELLO, tools=[TOOL, deferred, hosted]) == count(
        server, HELLO, tools=[TOOL]
    )

    def found(content):
        search = {"type": "tool_use", "id": "1", "name": "get_weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        return [*HELLO, {"role": "assistant", "content": [search]}, user([result])]

    tools = [TOOL, deferred]
    revealed = found([{"type": "tool_reference", "tool_name": "ship"}])
    assert count(server, revealed, tools=tools) > count(server, found("ship"), tools=tools) + 100
    assert uses(ask(server, revealed, tools=tools)) == [("ship", {"postcode": "10115"})]


def test_either_header_carries_the_key(launch):
    server = launch("--api-key", "sesame")
    body = {"messages": HELLO, "max_tokens": 1}
    for route in (MESSAGES, COUNT):
        for headers in (
            {"x-api-key": "sesame"},
            {"x-api-key": "other", "Authorization": "Bearer sesame"},
        ):
            assert exchange(server, route, body, headers).status == 200
        refusal(exchange(server, route, body, {"x-api-key": "barley"}), 401, "authentication_error")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": ', "JSON"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO, "max_tokens": -1}, "max_tokens"),
        ({"messages": [{"role": "narrator", "content": "a"}], "stream": True}, "role"),
        ({"messages": [user([{"type": "image"}])]}, "image"),
        ({"messages": HELLO, "tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
    ],
)
def test_errors_have_anthropics_shape(demo, body, cause):
    assert cause in refusal(exchange(demo, MESSAGES, body))


def test_a_long_prompt_gets_the_words_on_which_claude_code_compacts(serve):
    server = serve("--context-length", 128)
    long = [user("one two three " * 200)]
    message = refusal(exchange(server, MESSAGES, {"messages": long, "max_tokens": 32000}))
    assert re.search(f"prompt is too long: {count(server, long)} tokens > 128 maximum", message)
    endless = server.post(MESSAGES, {"messages": HELLO, "max_tokens": 32000, "ignore_eos": True})
    assert endless["stop_reason"] == "model_context_window_exceeded"
