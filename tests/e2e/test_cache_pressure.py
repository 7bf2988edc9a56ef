"""A full pool slows requests and changes no answer. The links report faults in other servers."""

from itertools import pairwise

import pytest

from support.load import (
    Growth,
    Reply,
    at_once,
    churn_until_moved,
    complete,
    complete_batch,
    context_length,
    fill_with_pages,
    fill_with_states,
    tokens,
)
from support.servers import assert_clean, needs_gpu
from troupe_tools.client import generate_body

FOUR_STATES = ("--cache-memory", "5MiB", "--chunked-prefill-size", 64)
SMALL_POOL = ("--cache-memory", "12MiB")
NEVER_DRAWN = 5  # By the prompts that stop on it, as their lengths show.


def test_no_room_for_a_checkpoint_fails_no_request(serve_harsh, assert_right):
    """https://github.com/sgl-project/sglang/pull/37619"""
    server = serve_harsh(*FOUR_STATES)
    replies = at_once(lambda seed: complete(server, tokens(150, seed)), range(16))
    assert_right(replies)
    assert_clean(server)


def test_pages_and_states_each_yield_the_pool_to_the_other(serve_harsh):
    """https://github.com/sgl-project/sglang/pull/36713"""
    server = serve_harsh(*SMALL_POOL)
    fill_with_pages(server, 4, 1100, "fill")
    for phase, (count, length) in enumerate([(11, 10), (3, 1100), (11, 10)]):
        growth = Growth(server)
        replies = complete_batch(server, [tokens(length, (phase, i)) for i in range(count)], 50)
        assert [len(reply.output) for reply in replies] == [50] * count
        assert growth["steps"] < 100, f"the {count} sequences did not all run together"
        assert growth["preemptions"] == 0
    assert_clean(server)


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--disable-cuda-graph",), marks=needs_gpu)], ids=["", "no-graph"]
)
def test_hits_on_entries_that_have_moved(serve_harsh, assert_right, flags):
    """https://github.com/sgl-project/sglang/pull/31471"""
    server = serve_harsh("--cache-memory", "16MiB", "--mla-prefix-chunk-size", 512, *flags)
    short, long = tokens(120, "short"), tokens(1200, "long")

    def keep_cached():
        for prefix in (short, long):
            server.generate([*prefix, 0])

    churn_until_moved(server, between_rounds=keep_cached)
    # Absorbed, one-shot and chunked-prefix by their sizes, and no prefix at all.
    suffixes = [(long, 3), (short, 300), (long, 400), ([], 100)]
    prompts = [prefix + tokens(length, length) for prefix, length in suffixes]
    replies = complete_batch(server, prompts)
    assert [reply.cached for reply in replies] == [len(prefix) for prefix, _ in suffixes]
    assert_right(replies)
    assert_clean(server)


def test_bytes_of_old_states_never_reach_attention(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm/pull/35219"""
    server = serve_harsh(*FOUR_STATES)
    replies = []
    for cycle in range(3):
        fill_with_states(server, 10, cycle)
        replies += complete_batch(server, [tokens(n, (cycle, n)) for n in (1, 33, 65, 127)])
        fill_with_pages(server, 1, 1200, cycle)
    assert_right(replies)


def test_a_preempted_stream_resumes_without_a_seam(serve_harsh, assert_right):
    """https://github.com/vllm-project/vllm-metal/issues/488"""
    server = serve_harsh(*FOUR_STATES)
    # After short replies the server expects more of them, and admits more than will fit.
    for seed in range(20):
        server.generate(tokens(3, seed), 300, {"stop_token_ids": [5], "logit_bias": {5: 100}})
    growth = Growth(server)

    def stream(seed):
        prompt = tokens(20, seed)
        body = generate_body(prompt, 300, {"stop_token_ids": [NEVER_DRAWN]}, return_logprob=True)
        events = list(server.events("/generate", body))
        for earlier, later in pairwise(event["output_ids"] for event in events):
            assert later[: len(earlier)] == earlier
        return Reply.parse(prompt, events[-1])

    replies = at_once(stream, range(6))
    assert growth["preemptions"] > 0
    assert [len(reply.output) for reply in replies] == [300] * 6
    assert_right(replies)
    assert_clean(server)


def test_the_longest_request_that_fits_finishes_alone(serve_harsh):
    server = serve_harsh(*FOUR_STATES)
    longest = context_length(server)
    fill_with_states(server, 10, "fill")
    assert len(complete(server, tokens(longest - 70, 0), 70).output) == 70
    assert_clean(server)
