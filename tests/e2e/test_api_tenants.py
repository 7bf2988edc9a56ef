"""Several API keys on one server: none sees, disturbs or locks out another."""

import json
from contextlib import ExitStack, closing

import pytest

from support.api import (
    CHAT,
    RESPONSES,
    assert_refused,
    assert_serves,
    chat_body,
    exchange,
    post_bytes,
    stalling,
    websocket,
)
from support.load import ENDLESS, tokens
from support.servers import wait_until
from troupe_tools.client import Client, generate_body

KEYS = ("--api-key", "first", "--api-key", "second")


@pytest.fixture
def tenants(launch):
    """`tenants(*flags)` gives clients with the first key, the second, and the admin's."""

    def start(*flags):
        server = launch(*KEYS, "--admin-api-key", "admin", *flags)
        return [Client(server.url, key) for key in ("first", "second", "admin")]

    return start


def ask(client, route, body=None, method=None):
    return exchange(client, route, body, client.headers, method)


def running(admin):
    return admin.stats()["running"]


def test_each_key_has_its_own_cache(tenants):
    one, other, _ = tenants()
    for salt in ({}, {"cache_salt": "team"}):
        secret = tokens(200, str(salt))
        one.generate(secret, 1, **salt)
        assert other.generate(secret, 1, **salt)["meta_info"]["cached_tokens"] == 0
        assert one.generate(secret, 1, **salt)["meta_info"]["cached_tokens"] == 199
    turn = {"instructions": "A secret of the first key.", "input": "Repeat: ok"}
    one.post(RESPONSES, turn | {"max_output_tokens": 1})
    for client, hits in ((other, False), (one, True)):
        with websocket(client, additional_headers=client.headers) as socket:
            usage = socket.turn(**turn)["usage"]
        assert (usage["input_tokens_details"]["cached_tokens"] > 0) == hits


def test_each_key_has_its_own_responses(tenants):
    one, other, admin = tenants("--response-store-size", "1MiB")
    turn = {"input": "Repeat: ok", "max_output_tokens": 8}
    kept = one.post(RESPONSES, turn)["id"]
    route, follow = f"{RESPONSES}/{kept}", turn | {"previous_response_id": kept}
    assert ask(other, route).status == ask(other, route, method="DELETE").status == 404
    assert ask(other, RESPONSES, follow).error["code"] == "previous_response_not_found"
    with websocket(other, additional_headers=other.headers) as socket:
        socket.create(**follow)
        assert socket.receive()["error"]["code"] == "previous_response_not_found"
    assert ask(admin, route).status == 401
    for _ in range(6):
        other.post(RESPONSES, turn | {"metadata": {"note": "x" * 400_000}})
    assert ask(one, route).status == ask(one, RESPONSES, follow).status == 200


def test_a_key_aborts_only_its_own_requests(tenants):
    one, other, admin = tenants()
    body = generate_body([5], ENDLESS, rid="same")
    with closing(one.send("/generate", body)) as kept, closing(other.send("/generate", body)):
        wait_until(lambda: running(admin) == 2, "both run under one id")
        for route, order in (("/abort_request", {"abort_all": True}), ("/flush_cache", {})):
            assert ask(other, route, order).status == 401
        other.text("/abort_request", {"rid": "same"})
        wait_until(lambda: running(admin) < 2, "one is aborted")
        assert_refused(ask(one, "/generate", body), "rid", "open request")
        admin.text("/abort_request", {"rid": "same"})
        assert json.load(kept.getresponse())["meta_info"]["finish_reason"]["type"] == "abort"
    admin.flush()


def test_without_an_admin_key_nobody_flushes(launch):
    server = launch(env={"TROUPE_API_KEYS": "first,second"})
    for client in (Client(server.url, "first"), Client(server.url, "second")):
        assert_serves(client)
        for route, order in (("/abort_request", {"abort_all": True}), ("/flush_cache", {})):
            assert_refused(ask(client, route, order), None, "--admin-api-key", status=403)
    assert "no --admin-api-key" in server.log()


def test_only_the_admin_sees_counts_that_depend_on_a_prompt(tenants):
    """Two servers differ in one tenant's prompts alone, and the other's reports do not."""

    def reports(client):
        state = client.stats()
        loads = client.get("/v1/loads")["loads"][0]
        lines = client.text("/metrics").splitlines()
        figures = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        figures |= state | loads | client.get("/get_load")[0]
        return {name: value for name, value in figures.items() if "throughput" not in name}

    seen = []
    for prompts in ([tokens(70, "a")] * 2, [tokens(9, "b"), tokens(130, "c")]):
        one, other, admin = tenants()
        for prompt in prompts:
            one.generate(prompt, 1)
        wait_until(lambda: admin.stats()["cache"]["active_bytes"] == 0, "all is released")  # noqa: B023
        assert "cached_tokens" not in Client(one.url).text("/metrics")
        seen.append((reports(other), reports(admin)))
    for by_other, _ in seen:
        steps = [name for name in by_other if "steps" in name]
        assert len([by_other.pop(name) for name in steps]) == 2
    assert seen[0][0] == seen[1][0]
    assert seen[0][1]["cache"]["hit_tokens"] > seen[1][1]["cache"]["hit_tokens"]


def test_a_key_cannot_take_every_place_in_the_queue(tenants):
    one, other, admin = tenants("--max-running-requests", 2, "--max-queued-requests", 4)
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(one.send("/generate", generate_body([5], ENDLESS))))
        wait_until(lambda: running(admin) + admin.stats()["queued"] == 4, "they are taken")
        assert_refused(ask(one, CHAT, chat_body("a")), None, "--max-queued-requests", status=429)
        waiting = other.send(CHAT, chat_body("Repeat: ok"))
        one.text("/abort_request", {"rid": "none"})  # The server has read `waiting` by then.
    with closing(waiting):
        assert waiting.getresponse().status == 200


def test_a_key_cannot_take_every_connection(tenants):
    one, other, _ = tenants("--max-connections", 6)
    with ExitStack() as stack:
        idle = stack.enter_context(websocket(other, additional_headers=other.headers))
        statuses = []
        for _ in range(8):
            link = one.send("/generate", generate_body([5], ENDLESS, stream=True))
            statuses.append(stack.enter_context(closing(link)).getresponse().status)
        assert statuses == [200] * 4 + [503] * 4
        idle.turn(input="Repeat: ok")
        assert exchange(one, "/health").status == 200


def test_a_key_cannot_take_all_of_the_buffers(tenants):
    one, other, _ = tenants("--max-body-size", "2MiB", "--max-buffered-size", "2MiB")
    padded = {"prompt": "a", "padding": " " * 300_000}
    upload = post_bytes("/tokenize", {"prompt": "a", "padding": " " * 1_300_000})
    upload = upload.replace(b"\r\n", b"\r\nAuthorization: Bearer first\r\n", 1)
    with stalling(one, upload, lambda: ask(one, "/tokenize", padded).status == 429):
        assert ask(other, "/tokenize", padded).status == 200
    assert exchange(one, "/health", padded, method="GET").status == 413
