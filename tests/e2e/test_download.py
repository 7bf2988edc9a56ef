"""--model-path with a model's name, against a stand-in for the hub."""

import fcntl
import json
import re
import threading
import time
from email.utils import formatdate

import pytest

from support.api import CHAT_TOOLS, assert_serves
from support.hub import MODEL, blob_name, running_hub
from support.scripted import HELLO, prompt_of
from support.servers import wait_until
from support.stubs import build_library, preloading
from troupe_tools import DEMO_MODEL

SHARD = "model-00002-of-00002.safetensors"
UNSET = "HF_TOKEN HF_TOKEN_PATH HF_HUB_CACHE HF_HUB_OFFLINE"


@pytest.fixture
def hub():
    with running_hub({file.name: file.read_bytes() for file in DEMO_MODEL.iterdir()}) as hub:
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub/models--org--demo"


@pytest.fixture
def start(launch, hub, tmp_path):
    def run(*flags, model=MODEL, ready=True, **variables):
        env = dict.fromkeys(UNSET.split(), "") | {"no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url + "/"}
        return launch(*flags, model=model, env=env | variables, ready=ready)

    return run


@pytest.fixture
def refusal(start):
    def last_line(*flags, **options):
        server = start(*flags, ready=False, **options)
        assert server.process.wait(60) == 1
        return server.log().splitlines()[-1]

    return last_line


@pytest.fixture
def blob(hub, cache):
    """Where the second shard ends up."""
    (cache / "blobs").mkdir(parents=True)
    return cache / "blobs" / blob_name(SHARD, hub.files[SHARD])


def offsets(hub):
    return [each.offset for each in hub.storage_requests() if each.path.endswith(SHARD)]


def test_the_template_for_tools_arrives_from_its_folder(start, hub, cache):
    name = "additional_chat_templates/tool_use.jinja"
    hub.folders = {"additional_chat_templates"}
    hub.files[name] = b"Tools:" + hub.files["chat_template.jinja"]
    assert prompt_of(start(), HELLO, tools=CHAT_TOOLS).startswith("Tools:")
    link = cache / "snapshots" / hub.commit / name
    assert str(link.readlink()) == f"../../../blobs/{blob_name(name, hub.files[name])}"


def test_a_model_arrives_in_the_standard_layout_and_is_reused(start, hub, cache):
    server = start()
    assert_serves(server)
    assert server.get("/v1/models")["data"][0]["id"] == MODEL
    assert (cache / "refs/main").read_text() == hub.commit
    links = {link.name: str(link.readlink()) for link in cache.glob(f"snapshots/{hub.commit}/*")}
    needed = {name: data for name, data in hub.files.items() if name != "README.md"}
    assert links == {name: f"../../blobs/{blob_name(name, data)}" for name, data in needed.items()}
    assert len(list(cache.glob("blobs/*"))) == len(needed)

    hub.requests.clear()
    assert "downloading" not in start().log()
    hub.commit = "b" * 40
    hub.files["config.json"] += b"\n"
    assert_serves(start())
    fetched = [each.path for each in hub.requests if "/api/" not in each.path]
    assert fetched == [f"/{MODEL}/resolve/{hub.commit}/config.json"]
    assert (cache / "refs/main").read_text() == hub.commit


def test_the_cache_serves_without_the_hub(start, refusal, hub):
    assert "HF_HUB_OFFLINE" in refusal(HF_HUB_OFFLINE="1")
    hub.status = 503
    assert "503" in refusal()
    assert len(hub.requests) == 4
    hub.status = 200
    start()
    hub.status = 503
    assert re.search(f"warning: .*cached copy .*{hub.commit}.*status 503", start().log())
    hub.requests.clear()
    assert_serves(start(HF_HUB_OFFLINE="true"))
    assert hub.requests == []


def test_a_start_without_weights_leaves_the_whole_commit_in_use(start, hub):
    start()
    hub.commit = "b" * 40
    start("--load-format", "dummy")
    start("--tokenizer-path", MODEL, model=DEMO_MODEL)
    assert_serves(start(HF_HUB_OFFLINE="1"))


def test_a_revision_and_a_folder_of_ones_own(start, refusal, hub, tmp_path):
    hub.revision = "refs/pr/1"
    assert "no such revision" in refusal()
    assert "--revision" in refusal("--revision", "../main")
    start("--revision", hub.revision, "--download-dir", tmp_path / "own")
    assert (tmp_path / "own/models--org--demo/refs/refs/pr/1").read_text() == hub.commit
    start("--revision", hub.commit, "--download-dir", tmp_path / "own", HF_HUB_OFFLINE="1")


def test_a_gated_model_needs_a_token_which_only_the_hub_sees(start, refusal, hub, tmp_path):
    hub.token = "hf_secret"
    assert "gated: accept its terms on the hub, and set HF_TOKEN" in refusal()
    assert "check that HF_TOKEN has access" in refusal(HF_TOKEN="hf_other")
    assert hub.token not in start(HF_TOKEN=hub.token).log()
    assert {each.authorization for each in hub.storage_requests()} == {None}
    (tmp_path / "token").write_text(hub.token + "\n")
    start("--download-dir", tmp_path / "again")


def config_with(**changes):
    return json.dumps(json.loads((DEMO_MODEL / "config.json").read_text()) | changes).encode()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config.json": config_with(model_type="gpt2")}, "gpt2"),
        ({"config.json": config_with(quantization_config={"quant_method": "hqq"})}, "is hqq"),
        ({"generation_config.json": b'{"top_p": 0}'}, "must be above 0"),
        ({"config.json": None}, "no config.json"),
        ({"tiktoken.model": None}, "neither tokenizer.json"),
        ({"chat_template.jinja": b"\n{{ 1 | wordwrap }}"}, "line 2: the filter wordwrap"),
        ({SHARD: None}, f"no {SHARD}"),
        ({"model.safetensors.index.json": None}, "no model.safetensors"),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}', "../x": b""}, "name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_before_its_weights(refusal, hub, cache, changes, cause):
    hub.files = {name: data for name, data in (hub.files | changes).items() if data is not None}
    assert cause in refusal()
    assert hub.storage_requests() == []
    assert not (cache / "refs").exists()


def test_a_missing_model_and_a_full_disk_are_refused_before_any_weights(refusal, hub):
    assert "no such model" in refusal(model="org/other")
    assert "tp-size of 3" in refusal("--tp-size", 3)
    hub.listed_sizes[SHARD] = 2**44
    assert "needs 16 TiB more" in refusal().replace("16.0", "16")
    assert hub.storage_requests() == []


def test_the_copy_of_a_begun_file_needs_room_too(refusal, hub, blob):
    hub.listed_sizes[SHARD] = 2**43
    with blob.with_suffix(".incomplete").open("wb") as begun:
        begun.truncate(2**43 - 1000)  # Sparse.
    assert re.search(r"needs 8(\.0)? TiB more", refusal())


def test_dummy_weights_and_a_tokenizer_need_no_shards(start, hub):
    assert_serves(start("--tokenizer-path", MODEL, model=DEMO_MODEL))
    start("--load-format", "dummy")
    assert hub.storage_requests() == []


def test_a_broken_transfer_resumes(start, hub):
    hub.send = lambda data: data[:2_000_000]
    assert_serves(start())
    assert offsets(hub) == [0, 2_000_000, 4_000_000]


@pytest.mark.parametrize(
    ("is_intact", "takes_ranges", "expected"),
    [(True, True, [1000]), (True, False, [1000]), (False, True, [1000, 0])],
)
def test_what_a_start_left_is_resumed(start, hub, blob, is_intact, takes_ranges, expected):
    blob.with_suffix(".incomplete").write_bytes(
        hub.files[SHARD][:1000] if is_intact else bytes(1000)
    )
    hub.takes_ranges = takes_ranges
    start()
    assert offsets(hub) == expected
    assert blob.read_bytes() == hub.files[SHARD]


def test_wrong_bytes_never_get_their_name(refusal, hub, cache, blob):
    hub.send = lambda data: data[::-1]
    assert "does not have the hash" in refusal()
    assert not blob.exists()
    assert not (cache / "snapshots" / hub.commit / SHARD).is_symlink()


def test_a_transfer_that_gets_nowhere_gives_up(refusal, hub):
    hub.send = lambda data: b""
    assert "the next start resumes the download" in refusal()


def test_another_download_of_a_file_is_awaited(start, hub, cache, blob):
    lock = cache.parent / ".locks" / cache.name / f"{blob.name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        server = start(ready=False)
        wait_until(lambda: "waiting for another download" in server.log(), "the server waits")
        blob.write_bytes(hub.files[SHARD])
    assert_serves(server.await_ready())
    assert offsets(hub) == []


MISHAPS = {
    "500": (500, {}, b""),
    "429": (429, {}, b""),
    "reset": (0, {}, b""),
    "short body": (200, {}, b"[]"),
    "long body": (200, {}, b"<html>" * 1000),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_one_error_at_each_request_does_not_bring_the_old_commit(start, hub, cache, mishap):
    start()
    hub.commit = "b" * 40
    hub.files["config.json"] += b"\n"
    hub.requests.clear()

    def at_first_try(request):
        is_first = sum(each.path == request.path for each in hub.requests) == 1
        return MISHAPS[mishap] if is_first else None

    hub.mishap = at_first_try
    assert "cached copy" not in start().log()
    assert (cache / "refs/main").read_text() == hub.commit


@pytest.mark.parametrize(("route", "as_date"), [("/revision/", True), ("/storage/", False)])
def test_retry_after_is_honoured(start, hub, route, as_date):
    times = []

    def limit_rate(request):
        if route in request.path and not request.path.endswith(SHARD):
            times.append(time.monotonic())
            if len(times) == 1:
                return (
                    429,
                    {"Retry-After": formatdate(time.time() + 3, usegmt=True) if as_date else "2"},
                    b"",
                )
        return None

    hub.mishap = limit_rate
    start()
    assert times[1] - times[0] >= 2


def test_a_wait_of_hours_is_refused_at_once(refusal, hub):
    hub.mishap = lambda request: (429, {"Retry-After": "7200"}, b"")
    assert "7200 s" in refusal()


def test_downloads_that_no_lock_keeps_apart_do_not_mix(start, hub, cache, blob, tmp_path):
    stub = build_library(tmp_path / "stub.so", "int flock(int file, int how) { return 0; }")
    both_have_asked = threading.Barrier(2, timeout=60)

    def hold_until_both_write(request):
        if request.path == f"/storage/{SHARD}" and len(offsets(hub)) <= 2:
            both_have_asked.wait()

    hub.mishap = hold_until_both_write
    servers = [start(ready=False, **preloading(stub)) for _ in range(2)]
    for server in servers:
        assert_serves(server.await_ready())
    assert blob.read_bytes() == hub.files[SHARD]
    assert list(cache.glob("blobs/*.incomplete")) == []
