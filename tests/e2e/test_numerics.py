"""The harsh models' log-probabilities agree with transformers', whatever path computes them."""

import json
import math
import os
import shutil

import pytest

from support.checkpoints import overwrite_tensor
from support.load import Growth
from support.servers import DEVICE, assert_clean, needs_gpu
from support.workers import tp_flags
from troupe_tools import numerics
from troupe_tools.models import harsh
from troupe_tools.models.harsh_dense import DENSE_SHAPES, EXPERT_SHAPES

SMALL_POOL = ("--cache-memory", "24MiB")
# Each is small enough to evict.
DENSE_POOLS = {
    "harsh-llama": "16MiB",
    "harsh-smollm": "4MiB",
    "harsh-qwen": "24MiB",
    "harsh-qwen3": "16MiB",
    "harsh-qwen3-tied": "6MiB",
}
MAMBA_AND_WINDOW_SHAPES = ("harsh-falcon", "harsh-nemotron", "harsh-gpt-oss")
# The long prefix of 1,472 tokens takes five of these chunks, the last of them partly filled.
CHUNKED_PREFIX = ("--mla-path", "chunked-prefix", "--mla-prefix-chunk-size", 320)


def assert_passes(server, shape="harsh"):
    checker = numerics.Checker(server, harsh.record_path(shape))
    verdicts = [(check, *verdict) for check in numerics.CHECKS for verdict in checker.run(check)]
    for check, held, figure in verdicts:
        print("ok  " if held else "FAIL", check, figure)
    assert [f"{check}: {figure}" for check, held, figure in verdicts if not held] == []
    assert_clean(server)


def test_the_default_pool(launch, harsh_model):
    # The default takes a whole GPU. Beside other tests, a third still has offsets beyond 32 bits.
    crowded = DEVICE == "cuda" and "PYTEST_XDIST_WORKER" in os.environ
    flags = ("--mem-fraction-static", 0.33) if crowded else ()
    assert_passes(launch(*flags, model=harsh_model(), pool=None))


def test_a_pool_that_must_evict(launch, harsh_model):
    server = launch(*SMALL_POOL, model=harsh_model())
    growth = Growth(server)
    assert_passes(server)
    assert growth["evicted_checkpoints"] > 0


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(("--mla-path", "absorbed"), id="absorbed"),
        pytest.param(("--mla-path", "one-shot"), id="one-shot"),
        pytest.param(CHUNKED_PREFIX, id="chunked-prefix"),
        pytest.param(("--portable-kernels",), id="portable", marks=needs_gpu),
        pytest.param(
            ("--portable-kernels", *CHUNKED_PREFIX), id="portable-chunked", marks=needs_gpu
        ),
        pytest.param(("--disable-cuda-graph",), id="no-graph", marks=needs_gpu),
    ],
)
def test_a_forced_path(launch, harsh_model, flags):
    assert_passes(launch(*flags, "--chunked-prefill-size", 8192, model=harsh_model()))


@pytest.mark.parametrize("shape", ["harsh-odd", "harsh-lopsided"])
def test_another_shape(launch, harsh_model, shape):
    assert_passes(launch("--chunked-prefill-size", 500, model=harsh_model(shape)), shape)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallelism(launch, harsh_model, size):
    if DEVICE == "cuda" and size > 2:
        pytest.skip("ranks that share a GPU take milliseconds for each all-reduce")
    assert_passes(launch(*tp_flags(size), model=harsh_model()))


@pytest.mark.parametrize("shape", DENSE_SHAPES)
def test_another_family(launch, harsh_model, shape):
    server = launch("--cache-memory", DENSE_POOLS[shape], model=harsh_model(shape))
    growth = Growth(server)
    assert_passes(server, shape)
    assert growth["evicted_pages"] > 0


@needs_gpu
@pytest.mark.parametrize("shape", DENSE_SHAPES)
def test_another_family_on_portable_kernels_without_graphs(launch, harsh_model, shape):
    flags = ("--portable-kernels", "--disable-cuda-graph", "--cache-memory", DENSE_POOLS[shape])
    assert_passes(launch(*flags, model=harsh_model(shape)), shape)


# The Llama's ranks have a key head each, and the Qwens' share the only one.
@pytest.mark.parametrize("shape", ["harsh-llama", "harsh-qwen", "harsh-qwen3-tied"])
def test_another_family_on_two_ranks(launch, harsh_model, shape):
    assert_passes(launch(*tp_flags(2), model=harsh_model(shape)), shape)


@pytest.mark.parametrize("shape", [*DENSE_SHAPES, *MAMBA_AND_WINDOW_SHAPES])
def test_decode_steps_alone_agree_with_transformers(launch, harsh_model, shape):
    server = launch("--chunked-prefill-size", 1, model=harsh_model(shape))
    checker = numerics.Checker(server, harsh.record_path(shape))
    held, figure = checker.within(checker.errors("other", 0, 700)[0], 1.5)
    assert held, figure


@pytest.mark.parametrize("shape", EXPERT_SHAPES)
def test_qwens_mixtures(launch, harsh_model, shape):
    assert_passes(launch(model=harsh_model(shape)), shape)


@pytest.mark.parametrize("shape", MAMBA_AND_WINDOW_SHAPES)
@pytest.mark.parametrize(
    "flags",
    [(), pytest.param(("--portable-kernels", "--disable-cuda-graph"), marks=needs_gpu)],
    ids=["usual", "portable"],
)
def test_mamba_and_windows(launch, harsh_model, shape, flags):
    server = launch("--cache-memory", "20MiB", *flags, model=harsh_model(shape))
    growth = Growth(server)
    assert_passes(server, shape)
    assert growth["evicted_checkpoints"] > 0


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("shape", harsh.VARIANTS)
def test_their_variants_cold_and_after_a_hit(launch, harsh_model, shape, ranks):
    server = launch(*tp_flags(ranks), model=harsh_model(shape))
    checker = numerics.Checker(server, harsh.record_path(shape))
    cold, _ = checker.errors("fork390", 0, 401)
    warm, cached = checker.errors("fork390", 400, 640)
    verdicts = [checker.within(errors, 1.5) for errors in (cold, warm)] + checker.unscored()
    print(verdicts)
    assert cached >= 384
    assert all(verdict.held for verdict in verdicts)


def test_four_ranks_share_two_groups_of_mamba(launch, harsh_model):
    shape = "harsh-falcon-groups"
    server = launch(*tp_flags(4), model=harsh_model(shape))
    checker = numerics.Checker(server, harsh.record_path(shape))
    assert checker.within(checker.errors("long", 0, 500)[0], 1.5).held


@pytest.mark.parametrize("shape", MAMBA_AND_WINDOW_SHAPES)
def test_config_json_as_transformers_saves_it(launch, harsh_model, tmp_path, shape):
    folder = shutil.copytree(harsh_model(shape), tmp_path / "model")
    saved = json.loads(harsh.record_path(shape).read_text())["saved_config"]
    (folder / "config.json").write_text(json.dumps(saved))
    assert is_right_cold(launch(model=folder), shape)


def is_right_cold(server, shape):
    checker = numerics.Checker(server, harsh.record_path(shape))
    held, figure = checker.within(checker.errors("other", 0, 700)[0], 1.5)
    print(figure)
    return held


@pytest.mark.parametrize("shape", EXPERT_SHAPES)
def test_qwens_mixtures_on_two_ranks(launch, harsh_model, shape):
    assert is_right_cold(launch(*tp_flags(2), model=harsh_model(shape)), shape)


@pytest.mark.parametrize(
    ("shape", "right", "wrong"),
    [
        ("harsh-qwen3-moe", '"factor": 4.0', '"factor": 4.0, "attention_factor": 1'),
        ("harsh-qwen3-moe", '"factor": 4.0', '"factor": 4.0, "beta_fast": 16'),
        ("harsh-qwen-moe", '"num_experts_per_tok": 2', '"num_experts_per_tok": 3'),
        ("harsh-qwen-next", '"norm_topk_prob": false', '"norm_topk_prob": true'),
        ("harsh-gpt-oss", '"sliding_window": 128', '"sliding_window": 127'),
        ("harsh-falcon", '"mamba_norm_before_gate": false', '"mamba_norm_before_gate": true'),
        ("harsh-gpt-oss", '"swiglu_limit": 7.0', '"swiglu_limit": 8.0'),
        ("harsh-gpt-oss", '"swiglu_limit": 7.0', '"swiglu_alpha": 0.3'),
        ("harsh-falcon", "0.176776695", "0.2"),
        ("harsh-nemotron", '"routed_scaling_factor": 2.5', '"routed_scaling_factor": 1'),
    ],
)
def test_the_check_fails_on_another_config(launch, harsh_model, tmp_path, shape, right, wrong):
    config = shutil.copytree(harsh_model(shape), tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace(right, wrong))
    assert not is_right_cold(launch(model=config.parent), shape)


def test_qwens_tied_head_is_its_embedding(launch, harsh_model, tmp_path):
    folder = shutil.copytree(harsh_model("harsh-qwen"), tmp_path / "model")
    overwrite_tensor(folder, "lm_head.weight", like="model.language_model.embed_tokens.weight")

    def logprobs(tied):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        reply = launch(model=folder).generate(list(range(100)), 8, return_logprob=True)
        return reply["meta_info"]["output_token_logprobs"]

    assert logprobs(tied=True) == logprobs(tied=False)


def test_a_model_without_states_hits_at_any_token(launch, harsh_model):
    server = launch(model=harsh_model("harsh-llama"))
    checker = numerics.Checker(server, harsh.record_path("harsh-llama"))
    errors = []
    for length in (1, 37, 64, 65, 300, 511):
        server.flush()
        server.generate(checker.ids["other"][:600])
        found, cached = checker.errors("other", length, length + 40)
        assert cached == length
        errors += found
    assert checker.within(errors, 1.5).held
    assert server.stats()["cache"]["checkpoint_bytes"] == 0
    samples = [line for line in server.text("/metrics").splitlines() if not line.startswith("#")]
    assert all(math.isfinite(float(line.split()[-1])) for line in samples)


def test_the_check_fails_on_other_weights(demo):
    checker = numerics.Checker(demo, harsh.record_path("harsh"))
    assert not checker.run("shared_prefix")[-1].held
