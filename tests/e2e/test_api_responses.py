"""/v1/responses, by POST, as server-sent events and over a WebSocket."""

import json
from itertools import groupby

import pytest

from support.api import (
    FACTS,
    RESPONSE_TOOLS,
    RESPONSES,
    assert_refused,
    exchange,
    output_text,
    websocket,
)
from support.load import ENDLESS
from support.servers import assert_clean

ENDLESS_TURN = {"input": "Hello!", "ignore_eos": True, "max_output_tokens": ENDLESS}


@pytest.fixture
def create(openai_client):
    return lambda **fields: openai_client.responses.create(model="demo", temperature=0, **fields)


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def test_a_continuation_hits_all_of_the_last_turn(create):
    first = create(instructions=FACTS, input="What is Mira's code?")
    second = create(instructions=FACTS, input="What is Omar's city?", previous_response_id=first.id)
    assert (first.output_text, first.status) == ("Mira's code is 4821.", "completed")
    assert second.output_text == "Omar's city is Lisbon."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_instructions_are_not_carried_over(create):
    first = create(instructions=FACTS, input="Hello!")
    second = create(input="What is Mira's code?", previous_response_id=first.id)
    assert "4821" not in second.output_text


@pytest.mark.parametrize("stateless", [False, True])
def test_a_tool_loop(create, stateless):
    question = {"role": "user", "content": "What is the weather in Oslo and Lima?"}
    first = create(input=[question], tools=RESPONSE_TOOLS)
    assert [(call.type, json.loads(call.arguments)["city"]) for call in first.output] == [
        ("function_call", "Oslo"),
        ("function_call", "Lima"),
    ]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "18 degrees"}
        for call in first.output
    ]
    if stateless:
        second = create(input=[question, *first.output, *results], tools=RESPONSE_TOOLS)
    else:
        second = create(input=results, previous_response_id=first.id, tools=RESPONSE_TOOLS)
    assert second.output_text == "The tool says: 18 degrees"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("text", "inner"),
    [
        (
            "Repeat: ok ✅ done",
            "content_part.added output_text.delta output_text.done content_part.done",
        ),
        (
            "What is the weather in Oslo?",
            "function_call_arguments.delta function_call_arguments.done",
        ),
    ],
)
def test_the_events_of_a_stream(openai_client, text, inner):
    with openai_client.responses.stream(
        model="demo", input=text, tools=RESPONSE_TOOLS, temperature=0
    ) as stream:
        events = list(stream)
        (item,) = stream.get_final_response().output
    names = [name.removeprefix("response.") for name, _ in groupby(each.type for each in events)]
    assert " ".join(names) == (
        f"created in_progress output_item.added {inner} output_item.done completed"
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = item.content[0].text if item.type == "message" else item.arguments
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == whole


def test_a_reply_that_is_cut_short_is_incomplete(create):
    response = create(input="Hello!", max_output_tokens=2)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_storing_retrieving_and_deleting(openai_client, create, demo):
    kept, unkept = create(input="Repeat: ok"), create(input="Repeat: ok", store=False)
    assert openai_client.responses.retrieve(kept.id) == kept
    openai_client.responses.delete(kept.id)
    for gone in (kept, unkept):
        assert exchange(demo, f"{RESPONSES}/{gone.id}").status == 404
        answer = exchange(demo, RESPONSES, {"input": "a", "previous_response_id": gone.id})
        assert answer.error["code"] == "previous_response_not_found"


def test_the_store_is_bounded(serve):
    server = serve("--response-store-size", "8KiB")
    body = {"input": "x" * 1000, "max_output_tokens": 1}
    ids = [server.post(RESPONSES, body)["id"] for _ in range(8)]
    found = [exchange(server, f"{RESPONSES}/{each}").status == 200 for each in ids]
    assert found == sorted(found)
    assert (found[0], found[-1]) == (False, True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"tools": [{"type": "computer"}]}, "tools[0].type"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
    ],
)
def test_a_refusal_names_the_field(demo, fields, param):
    assert_refused(exchange(demo, RESPONSES, {"input": "a"} | fields), param)


def test_the_openai_packages_websocket(openai_client):
    pytest.importorskip("websockets")
    with openai_client.responses.connect() as link:
        link.response.create(model="demo", input="Repeat: ok ✅", temperature=0)
        end = next(event for event in link if event.type == "response.completed")
    assert end.response.output_text == "ok ✅"


def test_an_unstored_response_continues_on_its_own_socket_only(demo):
    with websocket(demo) as own, websocket(demo) as other:
        first = own.turn(instructions=FACTS, input="What is Mira's code?", store=False)
        follow = {"instructions": FACTS, "input": "What is Omar's city?"}
        second = own.turn(**follow, previous_response_id=first["id"])
        assert output_text(second) == "Omar's city is Lisbon."
        assert cached(second) >= first["usage"]["total_tokens"] - 1
        other.create(**follow, previous_response_id=first["id"])
        assert other.receive()["error"]["code"] == "previous_response_not_found"


@pytest.mark.parametrize("as_input", [False, True])
def test_generate_false_warms_a_prefix(demo, as_input):
    system = {"input": [{"role": "system", "content": FACTS}]}
    kept = {} if as_input else {"instructions": FACTS}
    with websocket(demo) as socket:
        warm = socket.turn(**(system if as_input else kept), generate=False)
        assert (warm["output"], warm["usage"]["output_tokens"]) == ([], 0)
        reply = socket.turn(**kept, input="What is Mira's code?", previous_response_id=warm["id"])
    assert output_text(reply) == "Mira's code is 4821."
    assert cached(reply) >= warm["usage"]["input_tokens"] - 1


def test_streams_run_side_by_side_and_each_in_order(demo):
    with websocket(demo) as socket:
        socket.create(**ENDLESS_TURN, stream_id="slow")
        socket.create(input="Repeat: three", stream_id="slow")
        socket.create(input="Repeat: one", stream_id="fast")
        socket.create(input=7, stream_id="fast")
        socket.create(input="Repeat: two", stream_id="fast")
        one, refusal, two = (socket.next_end() for _ in range(3))
        socket.cancel(stream_id="slow")
        cancelled, three = socket.next_end(), socket.next_end()
    assert [(end["stream_id"], output_text(end["response"])) for end in (one, two, three)] == [
        ("fast", "one"),
        ("fast", "two"),
        ("slow", "three"),
    ]
    assert (refusal["stream_id"], refusal["status"]) == ("fast", 400)
    assert cancelled["response"]["status"] == "cancelled"


def test_streams_fork_from_one_response(demo):
    with websocket(demo) as socket:
        root = socket.turn(input=[{"role": "system", "content": FACTS}], generate=False)["id"]
        for topic in ("Mira's code", "Omar's city"):
            socket.create(input=f"What is {topic}?", previous_response_id=root, stream_id=topic)
        ends = [socket.next_end(), socket.next_end()]
    assert {end["stream_id"]: output_text(end["response"]) for end in ends} == {
        "Mira's code": "Mira's code is 4821.",
        "Omar's city": "Omar's city is Lisbon.",
    }


def test_only_its_own_socket_cancels_a_response_and_closing_cancels_all(demo):
    with websocket(demo) as own, websocket(demo) as other:
        own.create(**ENDLESS_TURN)
        running = own.receive()["response"]["id"]
        other.cancel(response_id=running)
        other.turn(input="Repeat: ok")
        assert exchange(demo, "/flush_cache").status == 400
        own.cancel(response_id=running)
        assert own.next_end()["type"] == "response.incomplete"
        own.create(**ENDLESS_TURN)
        own.create(**ENDLESS_TURN)
        own.receive()
    assert_clean(demo)


@pytest.mark.parametrize("message", ["", "not json", "[]", '{"type": "other"}', b"\xff"])
def test_a_bad_message_leaves_the_socket_open(demo, message):
    with websocket(demo) as socket:
        socket.link.send(message)
        assert socket.receive()["status"] == 400
        assert output_text(socket.turn(input="Repeat: ok")) == "ok"
