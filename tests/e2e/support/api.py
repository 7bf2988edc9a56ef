"""Helpers of the API tests: raw exchanges, the demo model's requests, and the WebSocket."""

import http.client
import json
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

from support.servers import wait_until
from troupe_tools.client import Client, Json

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"

FACTS = "Mira's code is 4821. Omar's city is Lisbon."
WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSE_TOOLS = [{"type": "function", **WEATHER}]


def user(content: Json) -> Json:
    return {"role": "user", "content": content}


def chat_body(text: str, **fields: Json) -> Json:
    return {"messages": [user(text)], "temperature": 0, "max_tokens": 100, **fields}


def repeat_prompt(text: str) -> str:
    """A raw prompt that the demo model answers with `text`."""
    return (
        f"<|im_user|>user<|im_middle|>Repeat: {text}<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|>"
    )


def say(server: Client, text: str, **fields: Json) -> str:
    return server.post(CHAT, chat_body(text, **fields))["choices"][0]["message"]["content"]


def assert_serves(server: Client) -> None:
    assert say(server, "Repeat: ok") == "ok"


@dataclass(frozen=True)
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def error(self) -> Json:
        return json.loads(self.body)["error"]


def exchange(
    server: Client,
    route: str,
    body: Json = None,
    headers: Mapping[str, str] | None = None,
    method: str | None = None,
) -> Answer:
    """One request with exactly these headers, whatever its status."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as link:
        link.request(method or ("GET" if data is None else "POST"), route, data, headers or {})
        response = link.getresponse()
        return Answer(response.status, response.headers, response.read())


def assert_refused(answer: Answer, param: str | None, part: str = "", status: int = 400) -> None:
    assert (answer.status, answer.error["param"]) == (status, param), answer.body
    assert part in answer.error["message"]


def connect(server: Client, receive_buffer: int | None = None) -> socket.socket:
    url = urlsplit(server.url)
    link = socket.socket()
    link.settimeout(120)
    if receive_buffer:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    link.connect((url.hostname, url.port))
    return link


def post_bytes(route: str, body: Json, version: str = "1.1") -> bytes:
    data = json.dumps(body).encode()
    return f"POST {route} HTTP/{version}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


@contextmanager
def stalling(server: Client, request: bytes, has_effect: Callable[[], bool]) -> Iterator[None]:
    """Holds back the last byte of `request`, from when that `has_effect`.

    The server may read a probe before all of the upload, and refuse the upload instead. So each
    probe follows an upload of its own.
    """
    with ExitStack() as uploads:

        def stall_and_probe() -> bool:
            with suppress(ConnectionError):
                uploads.enter_context(connect(server)).sendall(request[:-1])
            return has_effect()

        wait_until(stall_and_probe, "a stalled upload takes effect")
        yield


def read_answer(link: socket.socket) -> Answer:
    with http.client.HTTPResponse(link) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


def events_in(body: bytes) -> list[Json]:
    return [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]


class Socket:
    """A client of the Responses WebSocket."""

    ENDS = ("response.completed", "response.incomplete", "response.failed", "error")

    def __init__(self, link: Json) -> None:
        self.link = link

    def create(self, **fields: Json) -> None:
        defaults = {"type": "response.create", "temperature": 0, "max_output_tokens": 100}
        self.link.send(json.dumps(defaults | fields))

    def cancel(self, **fields: Json) -> None:
        self.link.send(json.dumps({"type": "response.cancel", **fields}))

    def receive(self) -> Json:
        return json.loads(self.link.recv(timeout=120))

    def next_end(self) -> Json:
        while (event := self.receive())["type"] not in self.ENDS:
            pass
        return event

    def turn(self, **fields: Json) -> Json:
        self.create(**fields)
        end = self.next_end()
        assert end["type"] == "response.completed", end
        return end["response"]


@contextmanager
def websocket(server: Client, **options: Json) -> Iterator[Socket]:
    client = pytest.importorskip("websockets.sync.client")
    url = server.url.replace("http", "ws", 1) + RESPONSES
    # An unbounded queue lets the closing handshake pass output that the test has not read.
    with client.connect(url, proxy=None, max_queue=None, **options) as link:
        yield Socket(link)


def output_text(response: Json) -> str:
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])
