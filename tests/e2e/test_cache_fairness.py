"""Requests share the server's seats and memory, and a tight pool computes little twice."""

from contextlib import closing

from support.load import ENDLESS, Growth, at_once, complete, context_length, tokens
from support.servers import assert_clean, wait_until
from troupe_tools.client import generate_body


def test_a_request_gets_a_seat_that_another_holds_with_its_samples(serve):
    server = serve("--max-running-requests", 2, "--max-queued-requests", 50)
    growth = Growth(server)
    with closing(server.send("/generate", generate_body([5], ENDLESS, {"n": 8}))):
        wait_until(lambda: server.stats()["running"] == 2, "the samples hold every seat")
        assert len(complete(server, [7, 8, 9], 2).output) == 2
        assert growth["preemptions"] >= 1
        assert growth["steps"] < ENDLESS
    assert_clean(server)


def test_short_prompts_pass_one_that_does_not_fit(serve):
    server = serve("--cache-memory", "8MiB")
    room = context_length(server)
    with closing(server.send("/generate", generate_body(tokens(300, 0), room - 800))):
        wait_until(lambda: server.stats()["running"] == 1, "the first request runs")
        with closing(server.send("/generate", generate_body(tokens(room - 100, 1), 1))):
            wait_until(lambda: server.stats()["queued"] == 1, "the long prompt waits")
            complete(server, tokens(8, 2), 1)
            assert server.stats()["queued"] == 1
    assert_clean(server)


def test_a_pool_of_a_third_computes_nothing_twice(serve):
    server = serve("--cache-memory", "2.5MiB")
    growth = Growth(server)
    at_once(lambda seed: complete(server, tokens(20, seed), 300), range(6))
    assert growth["prefill_tokens"] == 6 * 20
    assert growth["steps"] < 6 * 300, "they ran one at a time"
    assert_clean(server)
