"""Drafts change nothing but the speed. The links report other servers' bugs."""

import json
import subprocess
from statistics import fmean

import pytest

from support.load import Growth, at_once, complete, tokens
from support.servers import DEVICE, assert_clean
from support.workers import tp_flags
from troupe_tools.models import harsh
from troupe_tools.models.harsh_dense import DRAFTING_SHAPES
from troupe_tools.server import StartError, server_binary

PLAIN = ("--disable-speculation", "--disable-radix-cache")
SUFFIXES = ("--speculative-algorithm", "ngram", "--speculative-num-steps", 7)
HEAD = ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", 3)
# The reply is a toss between two tokens, so each draft is right half of the time.
COIN = {"temperature": 50, "logit_bias": {"65": 100, "300": 100}, "top_k": 2}
TEXT = "one two three four five six seven eight nine ten eleven twelve"


def record_of(shape):
    return json.loads(harsh.record_path(shape).read_text())


def scores(server, ids, start):
    meta = server.generate(ids, return_logprob=True, logprob_start_len=start - 1)["meta_info"]
    return [entry[0] for entry in meta["input_token_logprobs"][1:]], meta["cached_tokens"]


def mean_error(found, wanted):
    return fmean(abs(one - other) for one, other in zip(found, wanted, strict=True))


def check_reply_and_state(server, plain, reply, yardstick):
    """The reply's last scores, and those of what follows its checkpoint, against a cold run."""
    turn = reply.prompt + reply.output
    following = turn + tokens(96, "following")
    wanted, _ = scores(plain, following, len(reply.prompt))
    assert mean_error(reply.logprobs[-200:], wanted[:-96][-200:]) <= 1.5 * yardstick
    found, cached = scores(server, following, len(turn))
    assert cached == len(turn) - 1
    assert mean_error(found, wanted[-96:]) <= 1.5 * yardstick


@pytest.mark.parametrize(
    "shape",
    ["harsh", "harsh-qwen-mtp", "harsh-falcon", "harsh-nemotron", "harsh-gpt-oss", "harsh-llama"],
)
def test_thousands_of_tokens_with_random_acceptance_do_not_drift(serve, harsh_model, shape):
    """https://github.com/sgl-project/sglang/issues/28695, and 33630"""
    model = harsh_model(shape)
    server = serve(*(HEAD if shape in DRAFTING_SHAPES else SUFFIXES), model=model)
    growth = Growth(server)
    coin = COIN | {"temperature": 1} if shape in DRAFTING_SHAPES else COIN
    reply = complete(server, tokens(70, shape), 5000, sampling_seed=1, **coin)
    assert 500 < growth["accepted_draft_tokens"] < growth["drafted_tokens"] - 500
    yardstick = record_of(shape.removesuffix("-mtp"))["bf16_error"]["mean"]
    check_reply_and_state(server, serve(*PLAIN, model=model), reply, yardstick)


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [("harsh", 1), ("harsh-falcon", 1), ("harsh-gpt-oss", 1), ("harsh-qwen-mtp", 2)],
)
def test_chains_share_steps_with_decodes_and_prompts(serve, harsh_model, shape, ranks):
    model = harsh_model(shape)
    flags = (*(HEAD if shape in DRAFTING_SHAPES else SUFFIXES), "--chunked-prefill-size", 48)
    server = serve(*flags, *(tp_flags(ranks) if ranks > 1 else ()), model=model)
    growth = Growth(server)

    def ask(index):
        sampling = COIN if index % 3 else {"temperature": 5}
        length = 120 if ranks > 1 else 200
        return complete(server, tokens(30 + 90 * index, index), length, **sampling)

    replies = at_once(ask, range(6))
    assert growth["accepted_draft_tokens"] > 50
    yardstick = record_of(shape.removesuffix("-mtp"))["bf16_error"]["mean"]
    for reply in replies:  # One reply is too short to even out a tipped choice of experts.
        check_reply_and_state(server, serve(*PLAIN, model=model), reply, 2 * yardstick)
    assert_clean(server)


@pytest.mark.parametrize("shape", DRAFTING_SHAPES)
def test_the_heads_logits_are_those_of_transformers(harsh_model, shape):
    record = record_of(shape)
    probe = server_binary().with_name("troupe_draft_probe")
    arguments = (probe, harsh_model(shape), DEVICE, record["prompt_tokens"], record["guess"])
    ids = " ".join(map(str, record["ids"]))
    printed = subprocess.check_output(list(map(str, arguments)), input=ids, text=True)
    errors, rough_errors = [[], []], []
    for line in printed.splitlines():
        position, guess, *logits = line.split()
        wanted = record["logits"][int(position) - record["prompt_tokens"]][int(guess)]
        errors[int(guess)].append(mean_error(map(float, logits[: len(wanted)]), wanted))
        rough_errors.append(mean_error(map(float, logits[len(wanted) :]), wanted))
    # Logits have a deviation of 2, and four bits miss a weight by a tenth of theirs.
    assert fmean(rough_errors) <= 0.2
    for of_round in errors:
        assert len(of_round) >= 15
        assert fmean(of_round) <= 1.5 * record["bf16_error"]["mean"]


def test_a_head_costs_no_hit(serve, harsh_model):
    """https://github.com/vllm-project/vllm/issues/38182, and 44858"""

    def hits(server):
        first = complete(server, tokens(200, 1), 40, **COIN)
        prompts = (first.prompt, first.prompt + first.output + tokens(9, 2), tokens(300, 1))
        return [complete(server, prompt, 2).cached for prompt in prompts]

    model = harsh_model("harsh-qwen-mtp")
    assert hits(serve(*HEAD, model=model)) == hits(serve("--disable-speculation", model=model))


def test_a_checkpoint_without_its_head_runs_unless_the_head_is_asked_for(launch, harsh_model):
    model = harsh_model("harsh-qwen-next")
    server = launch(model=model)
    assert len(complete(server, tokens(9, 1)).output) == 16
    assert "drafting without the model's MTP head" in server.log()
    with pytest.raises(StartError, match=r"mtp\..* is missing"):
        launch(*HEAD, model=model)
    with pytest.raises(StartError, match="MTP head"):
        launch(*HEAD)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 19},
        {"stop": ["nine"]},
        {"temperature": 0.7, "seed": 5, "presence_penalty": 0.3},
        {"min_tokens": 90, "max_tokens": 100},
        {"regex": "(one|two) two three [a-z ]{20,45}"},
    ],
    ids=lambda fields: "-".join(fields) or "plain",
)
def test_the_demo_model_repeats_the_same_in_fewer_steps(serve, fields):
    def chat(server):
        growth = Growth(server)
        body = {"messages": [{"role": "user", "content": f"Repeat: {TEXT}"}], "temperature": 0}
        reply = server.post("/v1/chat/completions", body | fields)
        return reply["choices"], reply["usage"], growth["steps"]

    *drafted, steps = chat(serve(*SUFFIXES))
    *plain, plain_steps = chat(serve("--disable-speculation"))
    assert drafted == plain
    assert steps < plain_steps


def test_a_stop_among_drafts_leaves_the_next_turn_its_hit(serve):
    def second_turn(server):
        asked = [{"role": "user", "content": f"Repeat: {TEXT}"}]
        body = {"messages": asked, "temperature": 0}
        said = server.post("/v1/chat/completions", body)["choices"][0]["message"]
        body["messages"] = [*asked, {"role": "assistant", "content": said["content"]}, *asked]
        reply = server.post("/v1/chat/completions", body)
        return reply["choices"], reply["usage"]

    assert second_turn(serve(*SUFFIXES)) == second_turn(serve("--disable-speculation"))


def test_text_that_a_grammar_forces_is_drafted(serve):
    server = serve("--disable-radix-cache", *SUFFIXES)
    growth = Growth(server)
    forced = "".join(chr(0x4E00 + 37 * index) for index in range(40))  # Nothing in it repeats.
    body = {"messages": [{"role": "user", "content": "Hello!"}], "regex": forced}
    reply = server.post("/v1/chat/completions", body | {"max_tokens": 200})
    assert reply["choices"][0]["message"]["content"] == forced
    assert growth["accepted_draft_tokens"] > 40
    metrics = server.text("/metrics")
    assert "sglang:spec_accept_length" in metrics
    assert "troupe:accepted_draft_tokens_total" in metrics
