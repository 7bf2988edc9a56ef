"""HTTP's corners, and each limit: what is refused, and that other clients go on."""

import json
import select
import signal
import time
from contextlib import ExitStack

import pytest

from support.api import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    assert_refused,
    assert_serves,
    chat_body,
    connect,
    events_in,
    exchange,
    output_text,
    post_bytes,
    read_answer,
    stalling,
    user,
    websocket,
)
from support.load import ENDLESS, decoding, unanswered
from support.servers import assert_clean, wait_until
from troupe_tools.client import generate_body

UPGRADE = (
    f"GET {RESPONSES} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
    f"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n"
).encode()
TIGHT = {
    "--max-body-size": "1MiB",
    "--max-buffered-size": "1MiB",
    "--max-header-size": "4KiB",
    "--max-json-depth": 8,
    "--max-batch-size": 3,
    "--max-list-items": 4,
    "--max-samples": 2,
    "--max-stop-strings": 2,
    "--max-stop-string-bytes": 8,
    "--max-reply-entries": 1000,
    "--max-running-requests": 2,
    "--max-queued-requests": 3,
}
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
# Each event repeats all before it, so this soon fills a socket.
FLOOD = generate_body([5], ENDLESS, stream=True, return_logprob=True, top_logprobs_num=128)


@pytest.fixture
def tight(serve):
    server = serve(*(word for flag in TIGHT.items() for word in flag))
    yield server
    assert_serves(server)


def read_to_end(link):
    return b"".join(iter(lambda: link.recv(1 << 16), b""))


def test_unknown_routes_methods_and_bodies(demo):
    assert_refused(exchange(demo, "/nothing"), None, "/nothing", status=404)
    assert_refused(exchange(demo, CHAT), None, "takes POST", status=405)
    for body in (b"{", b"[]", b'{"a": "\xff"}', b"null"):
        assert_refused(exchange(demo, CHAT, body), None, "JSON")
    flat = json.loads(exchange(demo, CHAT, b"{").body)
    assert (flat["object"], flat["code"], flat["message"]) == (
        "error",
        400,
        flat["error"]["message"],
    )
    with connect(demo) as link:
        link.sendall(b"\x16\x03\x01 not http\r\n\r\n")
        assert read_answer(link).status == 400


def test_pipelined_requests_are_answered_in_order(demo):
    requests = [post_bytes(CHAT, chat_body(f"Repeat: {word}")) for word in ("one", "two")]
    with connect(demo) as link:
        link.sendall(b"".join(requests) + b"HEAD / HTTP/1.1\r\nConnection: close\r\n\r\n")
        _, one, two, head = read_to_end(link).split(b"HTTP/1.1 200 OK")
    assert b'"content":"one"' in one
    assert b'"content":"two"' in two
    assert head.endswith(b"\r\n\r\n")


def test_a_chunked_body_after_100_continue(demo):
    body = json.dumps(chat_body("Repeat: ok")).encode()
    with connect(demo) as link:
        link.sendall(
            f"POST {CHAT} HTTP/1.1\r\nExpect: 100-continue\r\n".encode()
            + b"Transfer-Encoding: chunked\r\n\r\n"
        )
        assert link.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for piece in (body[:9], body[9:], b""):
            link.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        assert b'"content":"ok"' in read_answer(link).body


def test_a_stream_to_an_http_1_0_proxy_is_not_chunked(demo):
    with connect(demo) as link:
        link.sendall(post_bytes(CHAT, chat_body("Repeat: ok", stream=True), version="1.0"))
        body = read_to_end(link).partition(b"\r\n\r\n")[2]
    assert body.startswith(b"data: {")
    assert body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [user("a")] * 5}, "messages"),
        ({"n": 3}, "n"),
        ({"stop": ["a", "b", "c"]}, "stop"),
        ({"stop": "123456789"}, "stop"),
        ({"cache_salt": "s" * 1025}, "cache_salt"),
        ({"made_up": json.loads("[" * 9 + "]" * 9)}, None),
    ],
)
def test_limits_within_a_request(tight, fields, param):
    assert_refused(exchange(tight, CHAT, chat_body("a", **fields)), param)


def test_the_batch_size(tight):
    assert len(tight.post(COMPLETIONS, {"prompt": ["a"] * 3, "max_tokens": 1})["choices"]) == 3
    assert_refused(exchange(tight, COMPLETIONS, {"prompt": ["a"] * 4}), "prompt", "3")


@pytest.mark.parametrize(
    "fields", [{"prompt": [5] * 20, "echo": True, "max_tokens": 0}, {"prompt": [5], "n": 2}]
)
def test_the_size_of_a_reply(tight, fields):
    body = {"logprobs": 100, "ignore_eos": True, "max_tokens": ENDLESS} | fields
    assert_refused(exchange(tight, COMPLETIONS, body), None, "--max-reply-entries")
    assert_clean(tight)


def test_the_sizes_of_headers_and_bodies(tight):
    big_header = exchange(tight, "/health", headers={"Cookie": "c" * 5000})
    assert_refused(big_header, None, "--max-header-size", status=431)
    assert_refused(exchange(tight, CHAT, b" " * (2**20 + 1)), None, "--max-body-size", status=413)
    assert exchange(tight, "/tokenize", b'{"prompt": "a"}'.ljust(2**20)).status == 200
    with websocket(tight) as socket, pytest.raises(Exception, match="1009"):
        socket.turn(input=" " * 2**20)


def test_a_websocket_that_is_still_sending_gets_its_close_frame(tight):
    with connect(tight) as link:
        link.sendall(UPGRADE)
        assert link.recv(1 << 16).endswith(b"\r\n\r\n")
        link.sendall(b"\x81\xff" + (2**25).to_bytes(8, "big") + b"mask" + bytes(2**25))
        assert read_to_end(link) == b"\x88\x02" + (1009).to_bytes(2, "big")


def test_stalled_uploads_hold_off_only_other_large_ones(tight):
    padded = {"prompt": "a", "padding": " " * 700_000}
    upload = post_bytes("/tokenize", padded)
    with stalling(tight, upload, lambda: exchange(tight, "/tokenize", padded).status == 429):
        assert_serves(tight)
    wait_until(lambda: exchange(tight, "/tokenize", padded).status == 200, "the room is free")


def test_a_full_queue(serve):
    server = serve("--max-running-requests", 1, "--max-queued-requests", 1)
    with decoding(server, 1), unanswered(server, [[5]]):
        wait_until(lambda: server.stats()["queued"] == 1, "the queue is full")
        answer = exchange(server, CHAT, chat_body("a", stream=True))
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    assert_clean(server)


def test_the_open_responses_of_a_socket(tight):
    with websocket(tight) as socket:
        socket.create(input="Hello!", ignore_eos=True, max_output_tokens=999)
        for _ in range(3):
            socket.create(input="Repeat: ok")
        assert socket.next_end()["status"] == 429
        socket.cancel()
        assert socket.next_end()["type"] == "response.incomplete"
        assert [output_text(socket.next_end()["response"]) for _ in range(2)] == ["ok", "ok"]


@pytest.mark.parametrize("sent", [b"", post_bytes(CHAT, chat_body("a"))[:-1]], ids=["idle", "body"])
def test_silent_connections_give_way_and_busy_ones_do_not(launch, sent):
    server = launch("--max-connections", 3)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(3)]
        for link in silent:
            link.sendall(HEALTH + sent)
            assert read_answer(link).status == 200
        assert_serves(server)
        assert silent[0].recv(1) == b""
        for _ in range(3):
            busy = stack.enter_context(connect(server))
            busy.sendall(post_bytes("/generate", generate_body([5], ENDLESS, stream=True)))
            assert busy.recv(12) == b"HTTP/1.1 200"
        with connect(server) as extra:
            assert_refused(read_answer(extra), None, "--max-connections", status=503)


def test_an_idle_websocket_gives_way_and_a_busy_one_does_not(launch):
    server = launch("--max-connections", 2, "--idle-timeout", 1)
    with websocket(server) as busy, websocket(server) as idle:
        busy.create(input="Hello!", ignore_eos=True, max_output_tokens=ENDLESS)
        time.sleep(1.5)  # It answers pings, which keeps it open until its place is needed.
        idle.turn(input="Repeat: ok")
        assert exchange(server, "/health").status == 200
        with pytest.raises(Exception, match="no close frame"):
            idle.receive()
        busy.cancel()
        assert busy.next_end()["type"] == "response.incomplete"


def test_a_websocket_that_answers_no_ping_is_closed(launch):
    with connect(launch("--idle-timeout", 0.5)) as link:
        link.sendall(UPGRADE)
        assert read_to_end(link).endswith(b"\r\n\r\n\x89\x00")


def test_no_deadline_passes_while_the_process_is_suspended(launch):
    server = launch("--header-timeout", 2, "--body-timeout", 2, "--idle-timeout", 2)
    request = post_bytes(CHAT, chat_body("Repeat: ok"))
    with connect(server) as head, connect(server) as body, websocket(server) as socket:
        head.sendall(request[:9])
        body.sendall(request[:-1])
        assert exchange(server, "/live").status == 200
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.3)  # Deadlines are checked four times a second.
        head.sendall(request[9:])
        body.sendall(request[-1:])
        assert (read_answer(head).status, read_answer(body).status) == (200, 200)
        socket.turn(input="Repeat: ok")


def test_timeouts_for_slow_senders(launch):
    server = launch("--header-timeout", 1, "--body-timeout", 1, "--idle-timeout", 1)
    with connect(server) as head, connect(server) as body, connect(server) as idle:
        head.sendall(HEALTH[:-2])
        body.sendall(post_bytes(CHAT, chat_body("a"))[:-1])
        idle.sendall(HEALTH)
        assert read_answer(idle).status == 200
        assert_refused(read_answer(head), None, "--header-timeout", status=408)
        assert_refused(read_answer(body), None, "--body-timeout", status=408)
        assert idle.recv(1) == b""


def test_a_reader_that_falls_too_far_behind_is_cancelled(launch):
    server = launch("--max-unread-tokens", 50)
    with connect(server, receive_buffer=4096) as link:
        link.sendall(post_bytes("/generate", FLOOD))
        assert_serves(server)
        assert_clean(server)
        assert events_in(read_answer(link).body)[-1]["error"]["code"] == "slow_reader"


def test_a_reader_that_stalls_is_disconnected(launch):
    server = launch("--send-timeout", 0.5)
    with connect(server, receive_buffer=4096) as link:
        link.sendall(post_bytes("/generate", FLOOD))
        assert_serves(server)
        assert_clean(server)


def test_a_batch_that_could_never_be_queued_is_not_told_to_retry(tight, serve):
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 1}
    assert_refused(exchange(tight, COMPLETIONS, body), "n", "--max-batch-size")
    narrow = serve("--max-running-requests", 2, "--max-queued-requests", 1)
    assert_refused(exchange(narrow, COMPLETIONS, body), "n", "--max-queued-requests")


def test_a_late_start_of_scoring_buys_no_reply_entries(tight):
    body = generate_body([5], 300, return_logprob=True, top_logprobs_num=128)
    answer = exchange(tight, "/generate", body | {"logprob_start_len": 2_000_000_000})
    assert_refused(answer, None, "--max-reply-entries")


def test_unread_stored_responses_count_as_buffered(serve):
    server = serve("--max-body-size", "8MiB", "--max-buffered-size", "16MiB")
    body = {"input": "a", "max_output_tokens": 1, "metadata": {"a": "x" * 7_000_000}}
    route = f"{RESPONSES}/{server.post(RESPONSES, body)['id']}"
    with ExitStack() as stack:
        for _ in range(2):
            link = stack.enter_context(connect(server, receive_buffer=4096))
            link.sendall(f"GET {route} HTTP/1.1\r\n\r\n".encode())
            assert link.recv(12) == b"HTTP/1.1 200"
        assert_refused(exchange(server, route), None, "--max-buffered-size", status=429)
    wait_until(lambda: exchange(server, route).status == 200, "the bytes are free again")


@pytest.mark.parametrize("stream", [False, True])
def test_unread_replies_count_as_buffered(launch, stream):
    server = launch("--max-body-size", "8MiB", "--max-buffered-size", "16MiB")
    body = {"prompt": [779] * 2000, "echo": True, "n": 128, "max_tokens": 0}
    with ExitStack() as stack:
        for _ in range(14):  # Each reply has 7 MB, of which the kernel takes up to 4.
            link = stack.enter_context(connect(server, receive_buffer=4096))
            link.sendall(post_bytes(COMPLETIONS, body | {"stream": stream}))
            link.recv(1)
        wait_until(lambda: "with 429" in server.log(), "a reply is refused")
        assert_serves(server)
    wait_until(lambda: exchange(server, COMPLETIONS, body).status == 200, "the bytes are free")


def test_a_continued_conversation_counts_as_buffered(tight):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "x" * 700_000}]}
    first = {"input": [user("a"), thought, user("b")], "max_output_tokens": 1}
    follow = {"input": "c", "previous_response_id": tight.post(RESPONSES, first)["id"]}
    with websocket(tight) as socket:
        socket.create(**follow, ignore_eos=True, max_output_tokens=999)
        socket.receive()
        assert_refused(exchange(tight, RESPONSES, follow), None, "--max-buffered-size", status=429)


def test_what_a_response_repeats_or_continues_is_bounded(demo):
    body = {"input": "a", "max_output_tokens": 1}
    huge = {"metadata": {"a": "x" * (9 << 20)}}
    assert_refused(exchange(demo, RESPONSES, body | huge), "metadata", "8 MiB")
    thought = {
        "type": "reasoning",
        "content": [{"type": "reasoning_text", "text": "x" * (33 << 20)}],
    }
    first = demo.post(RESPONSES, body | {"input": [user("a"), thought, user("b")]})
    answer = exchange(demo, RESPONSES, body | {"previous_response_id": first["id"]})
    assert_refused(answer, "previous_response_id", "32 MiB")


def test_a_long_batch_of_texts_lets_other_texts_in_between(demo):
    with connect(demo) as link:
        link.sendall(post_bytes("/tokenize", {"prompt": ["quick brown fox " * 2000] * 1000}))
        turns = 0
        while not select.select([link], [], [], 0)[0]:
            demo.post("/tokenize", {"prompt": "quick brown fox " * 200})
            turns += 1
        assert len(json.loads(read_answer(link).body)["tokens"]) == 1000
    assert turns > 100


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"session_params": {"id": "a"}}, "session_params"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (CHAT, {"input_ids": [5], "tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"input": "a", "rid": "mine"}, "rid"),
        ("/generate", {"text": "a", "token_ids_logprob": [0]}, "token_ids_logprob"),
    ],
)
def test_a_field_that_would_do_nothing_is_refused(demo, route, fields, param):
    assert_refused(exchange(demo, route, chat_body("a") | fields), param)


def test_a_batch_may_repeat_a_neutral_value(demo):
    neutral = {"lora_path": [None, None], "return_hidden_states": [False, False]}
    assert len(demo.generate([[5], [6]], 1, **neutral)) == 2
