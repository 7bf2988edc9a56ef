"""The host and disk tiers answer as the pool does. The links report other servers' bugs."""

import hashlib
import http.client
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from support.load import at_once, complete, tokens
from support.servers import DEVICE, assert_clean, needs_gpu, server_flags, wait_until
from support.tiers import await_transfers, ends_in, files_in, flip_a_bit, flood, tier
from support.workers import tp_flags, workers_of
from troupe_tools import DEMO_MODEL
from troupe_tools.client import ApiError, Client
from troupe_tools.server import Server, StartError

SMALL_POOL = ("--cache-memory", "4MiB", "--host-cache-memory", "128MiB", "--cpu-threads", 1)
FIXTURE = Path(__file__).parent / "cache_dir_v1"
FIXTURE_MODELS = ("demo", "harsh-falcon", "harsh-gpt-oss")  # Every kind of page and state.
FIXTURE_KEY, FIXTURE_SALT = "the fixture's key", "the fixture's salt"
FIXTURE_PROMPT = [(37 * position + 11) % 700 for position in range(71)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(launch, harsh_model, folder):
    """Starts a server with both tiers, by default on the harsh model."""

    def started(*flags, model=None):
        return launch(*SMALL_POOL, "--cache-dir", folder, *flags, model=model or harsh_model())

    return started


def sources(server, prompt, **fields):
    return server.generate(prompt, 1, **fields)["meta_info"]["cached_tokens_details"]


def save(server, prompt, **fields):
    server.generate(prompt, 1, **fields)
    await_transfers(server)


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        *((name, 1) for name in ("harsh", "harsh-qwen", "harsh-falcon", "harsh-nemotron")),
        *((name, 1) for name in ("harsh-gpt-oss", "harsh-llama", "harsh-qwen3")),
        ("harsh", 2),
        ("harsh-falcon", 2),
    ],
)
def test_every_tier_gives_the_same_bits(start, harsh_model, shape, ranks):
    """https://github.com/sgl-project/sglang/issues/39830, and 39862"""
    flags = tp_flags(ranks) if ranks > 1 else ()
    # Drafts from the first reply would give the later ones other batch shapes.
    server = start(*flags, "--disable-speculation", model=harsh_model(shape))
    # Without a state, the disk has no entry at the last token but one unless a page ends there.
    prompt = tokens(170 if server.get("/model_info")["geometry"]["state_bytes"] else 129, shape)
    complete(server, prompt, 1)
    from_pool = complete(server, prompt)
    assert from_pool.cached == len(prompt) - 1
    flood(server)
    assert complete(server, prompt) == from_pool
    assert tier(server, "host")["hit_tokens"] == from_pool.cached
    assert [complete(server, prompt) for _ in range(2)] == [from_pool] * 2  # Back in the pool.
    assert sources(server, prompt) == {"device": from_pool.cached, "host": 0}
    assert server.stop() == 0

    server = start(*flags, model=harsh_model(shape))  # Its pool is all NaN.
    assert complete(server, prompt) == from_pool
    assert tier(server, "disk")["hit_tokens"] == from_pool.cached


def test_conversations_under_pressure_in_every_tier(start, assert_right):
    """https://github.com/vllm-project/vllm/issues/45704, and sgl-project/sglang#26728"""
    server = start("--host-cache-memory", "6MiB", "--chunked-prefill-size", 64)

    def ask(prompts):
        return at_once(lambda prompt: complete(server, prompt), prompts)

    # vllm#51094: a repeat of a whole number of pages.
    replies = [reply for _ in range(2) for reply in ask(tokens(128, seed) for seed in range(6))]
    for turn in range(3):
        replies += ask(reply.prompt + reply.output + [turn] * 50 for reply in replies[-6:])
    assert_right(replies)
    assert tier(server, "host")["read_bytes"] > 0
    assert tier(server, "disk")["hit_tokens"] > 0
    assert_clean(server)


def test_damaged_and_missing_files_are_misses_and_are_written_again(start, folder, assert_right):
    """https://github.com/LMCache/LMCache/issues/2879 is the state that is removed."""

    def swap_with_a_page(file):
        shutil.copy(next(iter(files_in(folder) - ends_in(folder) - {file})), file)

    harms = [
        ("state", Path.unlink),
        ("state", lambda file: flip_a_bit(file, file.stat().st_size - 1)),
        ("state", lambda file: os.truncate(file, 1000)),
        ("page", Path.unlink),
        ("page", lambda file: flip_a_bit(file, 5000)),
        ("page", lambda file: flip_a_bit(file, 8)),  # Its version.
        ("page", swap_with_a_page),
        ("page", lambda file: (file.unlink(), os.mkfifo(file))),
    ]
    writer, reader = start(), start()
    prompts = [tokens(129, index) for index in range(len(harms) + 1)]
    save(writer, prompts[-1])
    for prompt, (kind, harm) in zip(prompts, harms, strict=False):
        before = files_in(folder)
        save(writer, prompt)
        new = files_in(folder) - before
        harm(min(new & ends_in(folder) if kind == "state" else new - ends_in(folder)))
    replies = [complete(reader, prompt) for prompt in prompts]
    assert [reply.cached for reply in replies] == [0] * len(harms) + [128]
    assert_right(replies)
    assert tier(reader, "disk")["failures"] == 6
    await_transfers(reader)
    third = start()
    assert [complete(third, prompt, 1).cached for prompt in prompts] == [128] * len(prompts)


def test_entries_are_bound_to_the_weights_the_format_and_the_ranks(start, harsh_model, tmp_path):
    """https://github.com/LMCache/LMCache/issues/4247 is the other layout."""
    model, prompt = Path(shutil.copytree(harsh_model(), tmp_path / "model")), tokens(129, 0)
    save(start(), prompt)
    assert complete(start(model=model), prompt, 1).cached == 128  # A copy is the same model.
    assert complete(start("--quantization", "fp8"), prompt, 1).cached == 0
    assert complete(start(*tp_flags(2)), prompt, 1).cached == 0
    weights = max(model.glob("*.safetensors"))
    flip_a_bit(weights, weights.stat().st_size // 2 * 2 - 30002)
    assert complete(start(model=model), prompt, 1).cached == 0


@needs_gpu
def test_entries_of_the_cpu_are_foreign_to_a_gpu(start):
    save(start("--device", "cpu"), tokens(129, 0))
    assert complete(start(), tokens(129, 0), 1).cached == 0


def test_entries_follow_their_key_and_salt_and_files_are_private(start, folder):
    alice, bob, prompt = "alice-" + "a" * 20, "bob-" + "b" * 20, tokens(129, 0)
    first = start("--api-key", alice, "--api-key", bob, "--admin-api-key", "admin")
    Client(first.url, alice).generate(prompt, 1, cache_salt="pepper")
    await_transfers(Client(first.url, "admin"))
    second = start("--api-key", bob, "--api-key", alice)
    assert "storage" not in sources(Client(second.url, bob), prompt, cache_salt="pepper")
    assert "storage" not in sources(Client(second.url, alice), prompt)
    assert sources(Client(second.url, alice), prompt, cache_salt="pepper")["storage"] == 128
    assert (first.stop(), second.stop()) == (0, 0)
    for path in [folder, *folder.rglob("*")]:
        assert path.stat().st_mode & 0o077 == 0, path
        seen = os.fsencode(path) + (path.read_bytes() if path.is_file() else b"")
        assert not any(secret.encode() in seen for secret in (alice, bob, "pepper"))


def test_a_flush_reaches_every_tier_and_the_reports_show_each(start, folder):
    server, prompt = start(), tokens(129, 0)
    save(server, prompt)
    assert sources(start(), prompt) == {"device": 0, "host": 0, "storage": 128}
    flood(server)
    body = {"prompt": prompt, "max_tokens": 1, "return_cached_tokens_details": True}
    details = server.post("/v1/completions", body)["sglext"]["cached_tokens_details"]
    assert details == {"device": 0, "host": 128}
    await_transfers(server)
    metrics = {
        line.rpartition(" ")[0]: line.split()[-1] for line in server.text("/metrics").splitlines()
    }

    def metric(name, label):
        (value,) = (v for key, v in metrics.items() if key.startswith(name + "{") and label in key)
        return int(value)

    assert metric("sglang:cached_tokens_total", 'cache_source="host"') == 128
    assert metric("troupe:tier_capacity_bytes", 'tier="host"') > 127 << 20
    assert metric("troupe:tier_written_bytes_total", 'tier="disk"') > 0
    (model,) = (folder / "troupe-v1").iterdir()
    shutil.copytree(model, model.with_suffix(".1.2"))  # As a kill during a flush leaves it.
    server.flush()
    assert files_in(folder) == set()
    assert tier(server, "host")["used_bytes"] == tier(server, "disk")["used_bytes"] == 0
    assert complete(server, prompt, 1).cached == 0


def test_the_folder_keeps_to_its_size_and_to_what_was_used_last(start, folder):
    notes = [folder / "notes.txt", folder / "troupe-v1" / "notes.txt"]
    for note in notes:
        note.parent.mkdir()
        note.write_text("not the cache's")
    server = start("--cache-dir-size", "8MiB")
    for seed in range(16):
        save(server, tokens(129, seed))
        save(server, tokens(129, "popular"))
        assert sum(file.stat().st_size for file in files_in(folder)) <= 8 << 20
    other = start()
    hits = [complete(other, tokens(129, seed), 1).cached for seed in ("popular", 15, 0)]
    assert hits == [128, 128, 0]
    assert all(note.exists() for note in notes)


def test_a_clean_stop_keeps_what_was_used_last(start):
    """The pool holds far more than the folder, with a near-duplicate of each entry."""
    server = start("--cache-memory", "128MiB", "--cache-dir-size", "16MiB")
    for seed in range(30):
        save(server, tokens(129, seed))
        save(server, tokens(129, "popular"))
    assert server.stop() == 0
    other = start()
    hits = [complete(other, tokens(129, seed), 1).cached for seed in ("popular", 29, 28, 0)]
    assert hits == [128, 128, 128, 0]


def test_a_full_disk_and_a_lost_folder_cost_hits_only(start, folder, assert_right):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a small file system")
    try:
        server = start("--cache-dir-size", "1GiB")
        save(server, tokens(129, "early"))
        with suppress(OSError):
            (folder / "other").write_bytes(bytes(8 << 20))
        replies = [complete(server, tokens(129, seed)) for seed in range(8)]
        await_transfers(server)
        assert tier(server, "disk")["failures"] >= 8
        assert "No space left" in server.log()
        replies.append(complete(start(), tokens(129, "early")))
        assert replies[-1].cached == 128
        assert_right(replies)
        (folder / "other").unlink()
        shutil.rmtree(folder / "troupe-v1")
        save(server, tokens(129, "late"))
        assert complete(start(), tokens(129, "late"), 1).cached == 128
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_restarted_worker_hits_from_the_disk(start):
    server, prompt = start("--separate-worker"), tokens(129, 0)
    save(server, prompt)
    os.kill(workers_of(server)[0], signal.SIGKILL)
    wait_until(lambda: "the workers are back" in server.log(), "the worker has restarted")
    assert sources(server, prompt)["storage"] == 128


def test_a_folder_that_cannot_be_used_ends_the_start(launch, tmp_path):
    (tmp_path / "file").touch()
    for flags, reason in [
        (("--cache-dir", tmp_path / "file"), "Not a directory"),
        (("--cache-dir", tmp_path, "--host-cache-memory", 0), "needs a host-cache-memory"),
        (("--cache-dir-size", "1GiB"), "needs a cache-dir"),
        (("--host-cache-memory", "900TiB"), "free; see --host-cache-memory"),
    ]:
        with pytest.raises(StartError, match=reason):
            launch(*flags)


@needs_gpu
def test_a_gpu_has_a_host_tier_by_default():
    with Server(
        "--model-path", DEMO_MODEL, "--device", "cuda", "--cache-memory", "64MiB"
    ) as server:
        assert server.await_ready().get("/server_info")["host_cache_memory"] == 512 << 20


@pytest.mark.parametrize("shape", FIXTURE_MODELS)
def test_the_first_format_still_opens(launch, serve, harsh_model, folder, shape):
    """Neither the fixture nor its models ever change. It holds an entry for each back end."""
    shutil.copytree(FIXTURE, folder)
    model = DEMO_MODEL if shape == "demo" else harsh_model(shape)
    started = launch("--cache-dir", folder, "--api-key", FIXTURE_KEY, model=model)
    server = Client(started.url, FIXTURE_KEY)
    options = {"cache_salt": FIXTURE_SALT, "return_logprob": True, "top_logprobs_num": 8}
    restored = server.generate(FIXTURE_PROMPT, 1, **options)["meta_info"]
    cold = serve(model=model).generate(FIXTURE_PROMPT, 1, **options)["meta_info"]
    assert restored["cached_tokens_details"].get("storage") == 70, f"no entry for {DEVICE}"
    found, wanted = ([top[0] for top in m["output_top_logprobs"][0]] for m in (restored, cold))
    assert found == pytest.approx(wanted, abs=0.15)


def test_the_fixture_is_named_as_the_docs_say():
    def sha(*parts):
        return hashlib.sha256(b"".join(parts)).digest()

    tenant = sha(b"troupe tenant ", FIXTURE_KEY.encode()).hex().encode()
    salt = f"{len(FIXTURE_SALT)}:{FIXTURE_SALT}".encode()
    models = list((FIXTURE / "troupe-v1").iterdir())
    assert len(models) == 2 * len(FIXTURE_MODELS)
    for model in models:
        sizes = struct.pack("<2Q", len(tenant), len(salt))
        root = sha(b"n", bytes.fromhex(model.name), sizes, tenant, salt)
        page = sha(b"p", root, struct.pack("<64i", *FIXTURE_PROMPT[:64]))
        end = sha(b"e", page, struct.pack("<6i", *FIXTURE_PROMPT[64:70]))
        place = model / page.hex()[:2] / page.hex()
        files = {place.with_suffix(".page"): page, place.with_suffix(".ends") / end.hex(): end}
        assert files_in(model) == set(files)
        for file, key in files.items():
            assert file.read_bytes()[:48] == b"TROUPEKV" + struct.pack("<Q", 1) + key


class Ordeal:
    """Kills servers in the middle of their work, and damages the folder that they leave."""

    def __init__(self, folder, model):
        self.folder = folder
        self.flags = server_flags(*SMALL_POOL, "--cache-dir", folder, model=model)
        self.random = random.Random(15)
        self.histories = [tokens(70, ("history", index)) for index in range(3)]
        self.files = {}  # Of each prompt that was saved before a kill, by its seed.
        self.damaged = set()
        self.replies = []
        self.hits = self.misses = 0

    def check_saved_prompts(self, server):
        """One that is spared, and one that may be damaged. This server has seen neither."""
        for parity in (0, 1):
            if not (seeds := [seed for seed in self.files if seed % 2 == parity]):
                continue
            seed = self.random.choice(seeds)
            self.replies.append(complete(server, tokens(129, seed)))
            if self.files[seed].isdisjoint(self.damaged):
                assert self.replies[-1].cached == 128, f"prompt {seed} was not damaged"
                self.hits += 1
            else:
                self.misses += self.replies[-1].cached == 0

    def converse(self, server, index):
        with suppress(OSError, http.client.HTTPException, ApiError):
            while True:
                reply = complete(server, self.histories[index])
                self.replies.append(reply)
                grown = reply.prompt + reply.output + tokens(60, len(self.replies))
                self.histories[index] = grown if len(grown) < 400 else grown[-70:]

    def run_until_killed(self, number):
        with Server(*self.flags) as server:
            server.await_ready()
            if number % 4 == 3:  # No file of an entry fits, as on a full disk.
                for process in (server.process.pid, *workers_of(server)):
                    resource.prlimit(process, resource.RLIMIT_FSIZE, (100_000, 100_000))
            self.check_saved_prompts(server)
            if number % 4 != 3:
                await_transfers(server)
                before = files_in(self.folder)
                save(server, tokens(129, number))
                self.files[number] = files_in(self.folder) - before
            threading.Timer(self.random.uniform(0, 0.3), server.process.kill).start()
            at_once(lambda index: self.converse(server, index), range(len(self.histories)))
            assert server.process.wait() == -signal.SIGKILL, server.log()

    def damage(self):
        spared = [files for seed, files in self.files.items() if seed % 2 == 0]
        files = sorted(files_in(self.folder).difference(*spared))
        for file in self.random.sample(files, min(len(files), 3)):
            if size := file.stat().st_size:
                self.random.choice((flip_a_bit, os.truncate))(file, self.random.randrange(size))
                self.damaged.add(file)


@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.soak)])
def test_kills_and_damage_change_no_reply(folder, harsh_model, assert_right, kills):
    ordeal = Ordeal(folder, harsh_model())
    for number in range(kills):
        ordeal.run_until_killed(number)
        ordeal.damage()
    print(f"{len(ordeal.replies)} replies; {ordeal.hits} sound entries hit, {ordeal.misses} missed")
    assert ordeal.hits >= kills - 1
    assert_right(ordeal.replies)
