"""Models that public tools wrote, from the folder that TROUPE_TOOL_MODELS names.

`python -m troupe_tools.models.tool_models FOLDER` fills it, and needs PyTorch and the tools.
"""

import json
import math
import os
from pathlib import Path
from statistics import fmean

import pytest

from support.formats import BF16_STEPS, DECODE_STEPS, FormatChecker, assert_hold
from support.servers import skipping_without_the_hub
from support.workers import tp_flags
from troupe_tools import numerics
from troupe_tools.models import harsh

RELEASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = os.environ.get("TROUPE_TOOL_MODELS")
MODELS = sorted(path.parent for path in Path(FOLDER).glob("*/record.json")) if FOLDER else []
SMOLLM = [model for model in MODELS if model.name.startswith("smollm2")]
RANDOM = [model for model in MODELS if model not in SMOLLM]

pytestmark = pytest.mark.skipif(not FOLDER, reason="TROUPE_TOOL_MODELS is not set")


def each(models):
    return pytest.mark.parametrize("model", models, ids=[model.name for model in models])


@each(MODELS)
def test_cold_after_hits_and_in_decode(serve, model):
    checker = FormatChecker(serve(model=model), model / "record.json")
    assert_hold(*checker.cold_after_hits_and_in_decode())


@each(RANDOM)
def test_decode_steps_alone(launch, model):
    server = launch(*DECODE_STEPS, model=model)
    assert_hold(FormatChecker(server, model / "record.json", bf16_steps=True).one_prompt())


@each(RANDOM)
def test_two_ranks(launch, model):
    server = launch(*tp_flags(2), model=model)
    assert_hold(FormatChecker(server, model / "record.json").one_prompt())


@each(SMOLLM)
def test_a_conversation(serve, model):
    """The questions are ones that these weights also answer in transformers."""
    server, messages = serve(model=model), []
    for question, word in [
        ("What is the capital of France?", "Paris"),
        ("And what is the capital of Italy?", "Rome"),
    ]:
        messages.append({"role": "user", "content": question})
        request = {"messages": messages, "temperature": 0, "max_tokens": 100}
        choice = server.post("/v1/chat/completions", request)["choices"][0]
        print(choice["message"]["content"])
        assert word in choice["message"]["content"]
        assert choice["finish_reason"] == "stop"
        messages.append({"role": "assistant", "content": choice["message"]["content"]})


def scores_of_texts(server, record):
    """Two texts' log-probabilities: the server's, the record's, and the unquantised record's."""
    wide = json.loads(harsh.record_path(Path(RELEASE).name).read_text())["sequences"]
    served, recorded, unquantised = [], [], []
    for name in ("long", "other"):
        case = json.loads(record.read_text())["sequences"][name]
        served += numerics.score(server, case["ids"], 0)[0]
        recorded += case["logprobs"][1:]
        unquantised += wide[name]["logprobs"][1 : len(case["ids"])]
    perplexities = [math.exp(-fmean(scores)) for scores in (served, recorded, unquantised)]
    print("perplexity {:.2f}, recorded {:.2f}, unquantised {:.2f}".format(*perplexities))
    return served, recorded, unquantised


@each(SMOLLM)
def test_perplexity_is_that_of_transformers(serve, model):
    checker = FormatChecker(serve(model=model), model / "record.json")
    served, recorded, _ = scores_of_texts(checker.server, model / "record.json")
    assert_hold(checker.within(numerics.distances(served, recorded), 1.5))


@each([model for model in SMOLLM if model.name.endswith("fp8")])
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_rounding_while_loading_errs_no_more_than_the_tool(launch, model, quantization):
    with skipping_without_the_hub():
        server = launch("--quantization", quantization, *BF16_STEPS, model=RELEASE)
    served, by_the_tool, exact = scores_of_texts(server, model / "record.json")
    ours, theirs = (fmean(numerics.distances(scores, exact)) for scores in (served, by_the_tool))
    print(f"mean error {ours:.4f}, and the tool's {theirs:.4f}")
    assert ours <= 1.5 * theirs
