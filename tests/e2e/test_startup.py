"""A start that cannot succeed ends with one line that names the cause; a dummy load serves."""

import json
import math
import re
import shutil
import socket
from statistics import fmean

import pytest

from support.load import complete, tokens
from support.reference import LIMIT_OVER_ALL
from support.servers import needs_gpu
from troupe_tools import DEMO_MODEL, ROOT, numerics
from troupe_tools.client import ApiError

SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def model(tmp_path):
    """A copy of the demo model, to damage."""
    return shutil.copytree(DEMO_MODEL, tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refuses(server, cause):
    status = server.process.wait(60)
    lines = server.log().splitlines()
    assert status > 0, "it must exit by itself, and not by a signal"
    assert re.search(cause, lines[-1]), lines
    assert sum("error" in line.lower() for line in lines) <= 1, lines
    assert "ready on" not in server.log()


def test_a_missing_folder(launch, tmp_path):
    assert_refuses(launch(model=tmp_path / "nowhere", ready=False), "nowhere")


@pytest.mark.parametrize("name", ["config.json", SHARD])
def test_a_missing_file(launch, model, name):
    (model / name).unlink()
    assert_refuses(launch(model=model, ready=False), name)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("config.json", 100),
        (SHARD, 0),
        (SHARD, 5),
        (SHARD, 100),
        (SHARD, -1),
        ("tiktoken.model", 3),
    ],
)
def test_a_truncated_file(launch, model, name, size):
    (model / name).write_bytes((model / name).read_bytes()[:size])
    assert_refuses(launch(model=model, ready=False), name)


def test_a_shard_that_is_too_long(launch, model):
    (model / SHARD).write_bytes((model / SHARD).read_bytes() + b"\0")
    assert_refuses(launch(model=model, ready=False), f"{SHARD} .* after its last tensor")


def test_a_git_lfs_pointer_in_place_of_a_shard(launch, model):
    (model / SHARD).write_text("version https://git-lfs.github.com/spec/v1\nsize 4238744\n")
    assert_refuses(launch(model=model, ready=False), SHARD)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"moe_intermediate_size": 256}, r"experts.*128"),
        ({"num_experts": 9}, r"model\.layers\.1\."),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_experts_per_token": 9}, "num_experts_per_token"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_is_unsupported_or_does_not_fit_the_tensors(launch, model, changes, cause):
    edit_config(model, **changes)
    assert_refuses(launch(model=model, ready=False), cause)


def test_a_model_too_large_for_the_device(launch, tmp_path):
    shutil.copy(ROOT / "config/models/kimi-linear-48b/config.json", tmp_path)
    edit_config(tmp_path, moe_intermediate_size=32768)  # 3 TB of experts.
    assert_refuses(launch("--load-format", "dummy", model=tmp_path, ready=False), r"\d [GT]i?B")


@pytest.mark.parametrize("size", ["100KiB", "900TiB", "lots"])
def test_a_pool_size_that_cannot_be(launch, size):
    assert_refuses(launch("--cache-memory", size, ready=False), "cache.memory")


def test_a_context_longer_than_the_pool_holds(launch):
    server = launch("--cache-memory", "2MiB", "--context-length", 30000, ready=False)
    assert_refuses(server, "context.length")


def test_a_taken_port(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refuses(launch("--port", port, ready=False), str(port))


def test_cuda_without_a_gpu(launch):
    server = launch("--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}, ready=False)
    assert_refuses(server, "CUDA|GPU")


@needs_gpu
def test_a_rank_without_a_gpu(launch):
    assert_refuses(launch("--tp-size", 2, "--gpu-ids", "0,99", ready=False), "there is no GPU 99")


def test_the_automatic_device_falls_back_to_the_cpu(launch):
    server = launch("--device", "auto", env={"CUDA_VISIBLE_DEVICES": ""})
    assert len(complete(server, tokens(5, 0), 3).output) == 3


@pytest.fixture
def config_alone(tmp_path):
    shutil.copy(DEMO_MODEL / "config.json", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("running", "step_tokens"), [(8, 512), (256, 512), (1000, 2000)])
def test_a_default_step_has_room_for_prompts_beside_every_decode(launch, running, step_tokens):
    server = launch("--device", "cpu", "--max-running-requests", running)
    assert server.get("/server_info")["chunked_prefill_size"] == step_tokens


def test_dummy_weights_serve_token_ids_from_a_config_alone(launch, config_alone):
    flags = ("--load-format", "dummy", "--disable-speculation")
    first, second = (launch(*flags, model=config_alone) for _ in range(2))
    reply = complete(first, tokens(100, 0))
    assert all(-math.log(1024) < score < 0 for score in reply.logprobs)
    assert complete(second, reply.prompt) == reply, "every load must draw the same weights"

    first.generate(tokens(100, 1), return_logprob=True, logprob_start_len=0)  # Through all layers.
    assert first.stats()["experts_per_layer"] >= 7, "routing must spread over the 8 experts"

    with pytest.raises(ApiError, match="tokenizer") as refusal:
        first.post("/generate", {"text": "Hello!"})
    assert refusal.value.status == 400


@needs_gpu
def test_dummy_weights_are_the_same_on_both_devices(launch, config_alone):
    cpu, gpu = (
        launch("--load-format", "dummy", "--device", device, model=config_alone)
        for device in ("cpu", "cuda")
    )
    scores = [numerics.score(server, tokens(300, 0), 0)[0] for server in (cpu, gpu)]
    assert fmean(numerics.distances(*scores)) <= LIMIT_OVER_ALL
