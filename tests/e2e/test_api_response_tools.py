"""The kinds of tools and items that Codex CLI uses in /v1/responses."""

import pytest

from support.api import RESPONSES, assert_refused, exchange, user, websocket
from support.scripted import HELLO, QWEN, THOUGHT, qwen_call, record

FUNCTION = {"type": "function", "name": "find", "parameters": record(code={"type": "string"})}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [FUNCTION]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "parameters": record(query={"type": "string"}),
}


def respond(server, items, **fields):
    return server.post(
        RESPONSES, {"input": items, "temperature": 0, "max_output_tokens": 300, **fields}
    )


def size(server, items, **fields):
    return respond(server, items, max_output_tokens=1, **fields)["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("written", "item", "output"),
    [
        (
            qwen_call("sky__find", code="7"),
            {
                "type": "function_call",
                "name": "find",
                "namespace": "sky",
                "arguments": '{"code": "7"}',
            },
            {"type": "function_call_output", "output": "Done."},
        ),
        (
            qwen_call("patch", input='+ "a"\n- b'),
            {"type": "custom_tool_call", "name": "patch", "input": '+ "a"\n- b'},
            {"type": "custom_tool_call_output", "output": "Done."},
        ),
        (
            qwen_call("tool_search", query="sky"),
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "sky"}},
            {"type": "tool_search_output", "tools": [FUNCTION]},
        ),
    ],
    ids=["namespace", "custom", "search"],
)
def test_a_call_keeps_its_kind_and_its_result_hits(saying, written, item, output):
    server = saying(THOUGHT + written)
    body = {"tools": [NAMESPACE, PATCH, SEARCH, {"type": "web_search"}], "temperature": 0}
    events = list(server.events(RESPONSES, body | {"input": HELLO}))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    first = events[-1]["response"]
    assert done == first["output"]
    assert item.items() <= done[-1].items()
    second = respond(server, [*HELLO, *done, output | {"call_id": done[-1]["call_id"]}], **body)
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"]
        >= first["usage"]["total_tokens"] - 1
    )


def test_a_namespace_that_the_model_leaves_out_is_restored(saying):
    call = respond(saying(THOUGHT + qwen_call("find")), HELLO, tools=[NAMESPACE])["output"][-1]
    assert (call["name"], call["namespace"]) == ("find", "sky")


def test_a_long_namespace_cannot_blow_up_its_tools(demo):
    crowd = {"type": "namespace", "name": "n" * 1000, "tools": [{"name": "a"}] * 1000}
    items = [{"type": "additional_tools", "tools": [crowd]}] * 30
    assert_refused(exchange(demo, RESPONSES, {"input": items}), "input[15].tools", "16 MiB")


def test_hosted_tools_are_passed_over_unless_demanded(demo):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    assert size(demo, [*HELLO, searched], tools=[{"type": "web_search"}]) == size(demo, HELLO)
    for fields, param in [
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice.type",
        ),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
    ]:
        assert_refused(exchange(demo, RESPONSES, {"input": "a", **fields}), param)


def test_additional_tools_last_for_the_conversation(saying):
    server = saying(THOUGHT + qwen_call("patch", input="a"))
    declared = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    with websocket(server) as socket:
        first = socket.turn(input=[declared, *HELLO], store=False)
        second = socket.turn(input="Again.", previous_response_id=first["id"], store=False)
    assert [each["output"][-1]["type"] for each in (first, second)] == ["custom_tool_call"] * 2


def test_an_item_reference_stands_for_its_item_and_for_its_key_alone(saying):
    server = saying(
        THOUGHT + "So.\n\n" + qwen_call("find", code="7"),
        QWEN,
        "--api-key",
        "first",
        "--api-key",
        "second",
    )
    server.headers["Authorization"] = "Bearer first"
    items = respond(server, HELLO, tools=[FUNCTION])["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    assert len(items) == 3
    for later in ([], [user("And?")]):
        assert size(server, [*HELLO, *references, *later]) == size(server, [*HELLO, *items, *later])
    foreign = exchange(server, RESPONSES, {"input": references}, {"Authorization": "Bearer second"})
    assert_refused(foreign, "input", "was not found")


def test_routes_that_are_not_served_say_so(demo):
    stored = respond(demo, "Repeat: ok")["id"]
    for route, body in [
        ("compact", {}),
        ("input_tokens", {}),
        (f"{stored}/cancel", {}),
        (f"other/{stored}", None),
    ]:
        assert_refused(exchange(demo, f"{RESPONSES}/{route}", body), None, "no route", status=404)
    assert exchange(demo, "/version").status == 404  # Routers would take the server for vLLM.
