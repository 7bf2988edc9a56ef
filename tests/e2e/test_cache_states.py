"""Every sequence runs on its own state. The links report such faults in other servers."""

from dataclasses import replace

import pytest

from support.load import (
    Growth,
    at_once,
    complete,
    complete_batch,
    decoding,
    fill_with_states,
    tokens,
    unanswered,
)
from support.servers import assert_clean, wait_until, wait_until_idle
from troupe_tools import numerics
from troupe_tools.models import harsh

ODD_BUDGET = ("--chunked-prefill-size", 37, "--max-running-requests", 16)


def test_the_comparison_notices_another_history(serve_harsh, assert_right):
    """Both prompts end in the same 64 tokens, so only what came before them differs."""
    ending = tokens(64, "ending")
    reply = complete(serve_harsh(), tokens(200, "one") + ending)
    assert_right([reply])
    with pytest.raises(AssertionError):
        assert_right([replace(reply, prompt=tokens(200, "another") + ending)])


def test_a_checkpoint_written_beside_decodes(serve_harsh, assert_right):
    """https://github.com/sgl-project/sglang/issues/39342"""
    server = serve_harsh()
    prompt = tokens(300, 0)
    with decoding(server, 8):
        server.generate(prompt)
    wait_until_idle(server)
    reply = complete(server, prompt + tokens(5, 1))
    assert reply.cached >= 299
    assert_right([reply])


def test_states_that_decoded_side_by_side_are_cached_whole(serve_harsh, assert_right):
    """Their last updates were still in their journals when they ended."""
    server = serve_harsh("--disable-speculation")
    firsts = complete_batch(server, [tokens(20, f"journal {i}") for i in range(8)], 12)
    seconds = [complete(server, first.prompt + first.output + tokens(1, 0)) for first in firsts]
    assert all(second.cached >= 31 for second in seconds)
    assert_right(firsts + seconds)


def test_a_retry_after_a_disconnect_in_prefill(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm/pull/56525"""
    server = serve_harsh(*ODD_BUDGET)
    replies = []
    for done in (0, 1, 200, 440, 500):
        prompt = tokens(500, done)
        growth = Growth(server)
        with unanswered(server, [prompt]):
            wait_until(lambda: growth["prefill_tokens"] >= done, "prefill is there")  # noqa: B023
        replies.append(complete(server, prompt))
    assert replies[-1].cached > 0
    assert_right(replies)
    assert_clean(server)


def test_cold_requests_with_one_prefix_in_one_step(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm/pull/29387"""
    server = serve_harsh()
    replies = complete_batch(server, [tokens(300, "shared") + tokens(9, i) for i in range(8)])
    assert sum(reply.cached >= 300 for reply in replies) >= 6
    assert_right(replies)
    assert_clean(server)


def test_a_first_chunk_of_one_token_starts_from_a_clear_state(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm/issues/51562"""
    server = serve_harsh("--chunked-prefill-size", 3, "--cache-memory", "24MiB")
    fill_with_states(server, 30, "dirty")
    replies = [complete(server, [token]) for token in (5, 6, 7)]
    with decoding(server, 2):  # They leave one token of each step's budget.
        replies.append(complete(server, tokens(6, 0)))
    assert_right(replies)


def test_a_short_suffix_leaves_the_cached_history_alone(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm/pull/56196"""
    server = serve_harsh()
    prefix = tokens(150, "prefix")
    server.generate([*prefix, 0])
    replies = [complete(server, prefix + tokens(length, length)) for length in (1, 2, 3, 100, 4)]
    assert [reply.cached for reply in replies] == [150] * 5
    assert_right(replies)


@pytest.mark.parametrize("ending", ["length", "stop token"])
def test_a_state_is_filed_under_the_tokens_it_consumed(serve_harsh, assert_right, ending):
    """https://github.com/vllm-project/vllm/pull/51113"""
    server = serve_harsh(*ODD_BUDGET)
    stop = 42

    def two_turns(total):
        prompt = tokens(240, total)
        new = total - len(prompt)
        if ending == "length":
            first = complete(server, prompt, new)
        else:  # The stop token is banned until then, and certain from then on.
            forced = {"min_new_tokens": new - 1, "logit_bias": {stop: 100}}
            first = complete(server, prompt, 100, stop_token_ids=[stop], **forced)
        assert len(first.output) == new
        second = complete(server, prompt + first.output + tokens(2, "next"))
        assert second.cached >= total - 1
        return second

    assert_right(at_once(two_turns, (255, 256, 257)))


def test_a_hit_is_as_exact_as_a_miss(serve_harsh):
    """https://github.com/sgl-project/sglang/pull/34820

    Each request resumes from a checkpoint that the last one wrote, so that a loss would add up.
    """
    server = serve_harsh()
    checker = numerics.Checker(server, harsh.record_path("harsh"))
    ids = checker.ids["other"]
    for length in range(11, 502, 10):
        assert server.generate(ids[:length])["meta_info"]["cached_tokens"] >= length - 11
    errors, cached = checker.errors("other", 500, 700)
    assert cached == 500
    assert checker.within(errors, 1.5).held


@pytest.mark.parametrize("count", [3, 5, 7, 16])
def test_neighbours_that_end_at_different_times(serve_harsh, assert_right, count):
    """https://github.com/ggml-org/llama.cpp/pull/19531"""
    server = serve_harsh(*ODD_BUDGET)
    assert_right(at_once(lambda i: complete(server, tokens(2 + i, i), 16 + 3 * i), range(count)))
    assert_clean(server)
