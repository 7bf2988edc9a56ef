"""Workers that die or freeze are replaced, and their requests carry on."""

import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.api import exchange
from support.load import unanswered
from support.servers import assert_clean, wait_until
from support.stubs import build_library, preloading
from support.workers import (
    SENTENCE,
    answer,
    is_alive,
    is_healthy,
    repeat_request,
    stream_through,
    tp_flags,
    workers_of,
)
from troupe_tools import DEMO_MODEL
from troupe_tools.client import ApiError, generate_body

SHARD = "model-00002-of-00002.safetensors"
NOTICED_WITHIN = 10
# With these, HANGING takes one step of minutes, as if its device had hung.
WATCHED = (
    "--device",
    "cpu",
    "--cpu-threads",
    1,
    "--chunked-prefill-size",
    32000,
    "--watchdog-timeout",
    2,
)
HANGING = generate_body([7] * 32000, 1)


def strike(server, how, rank=-1):
    """Signals a worker, and returns once /health has turned 503 and then 200 again."""
    old = workers_of(server)
    os.kill(old[rank], how)
    wait_until(lambda: not is_healthy(server), "the loss is noticed", NOTICED_WITHIN)
    wait_until(lambda: is_healthy(server), "the workers are back")
    assert not any(map(is_alive, old))


@pytest.mark.parametrize(
    "flags", [("--separate-worker",), tp_flags(2)], ids=["one-rank", "two-ranks"]
)
def test_a_worker_is_killed_in_decode(launch, flags):
    server = launch(*flags)
    stream_through(server, lambda: strike(server, signal.SIGKILL), tokens=600)
    assert_clean(server)


def test_a_worker_is_frozen(launch):
    server = launch(*tp_flags(2))
    stream_through(server, lambda: strike(server, signal.SIGSTOP, rank=0), tokens=600)
    assert_clean(server)


def test_a_worker_is_killed_in_prefill(launch):
    server = launch(*tp_flags(2), "--chunked-prefill-size", 2)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(answer, server, filler=40)
        wait_until(lambda: server.stats()["prefill_tokens"] > 0, "the prefill has begun")
        strike(server, signal.SIGKILL)
        assert reply.result() == SENTENCE
    assert server.stats()["preemptions"] == 1
    assert_clean(server)


def test_a_streamed_answer_survives_a_crash_after_every_few_tokens(launch):
    server = launch(*tp_flags(2))
    text = ""
    for number, event in enumerate(server.events("/v1/chat/completions", repeat_request())):
        text += event["choices"][0]["delta"].get("content") or ""
        if number in (1, 6):
            strike(server, signal.SIGKILL)
    assert text == SENTENCE


def test_a_long_step_is_not_taken_for_a_dead_worker(launch, harsh_model):
    server = launch(
        "--separate-worker",
        "--device",
        "cpu",
        "--cpu-threads",
        1,
        "--chunked-prefill-size",
        32000,
        model=harsh_model(),
    )
    workers = workers_of(server)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.generate, [7] * 32000, 1)
        wait_until(lambda: server.stats()["running"] == 1, "the step has begun")
        deadline = time.monotonic() + 8  # Past the limit on a worker's silence.
        while time.monotonic() < deadline:
            assert is_healthy(server)
            time.sleep(0.1)
        assert workers_of(server) == workers
        finished_early = server.stats()["steps"] > 0
        server.process.kill()
        server.process.wait()
    if finished_early:
        pytest.skip("this machine computes the longest step too fast")


def test_too_many_restarts_end_the_server_and_its_requests(launch):
    server = launch("--separate-worker", "--max-restarts", 1)
    strike(server, signal.SIGKILL)
    events = server.events(
        "/v1/completions", {"prompt": "a", "max_tokens": 20000, "ignore_eos": True}
    )
    next(events)
    os.kill(workers_of(server)[0], signal.SIGKILL)
    with pytest.raises(ApiError, match="after 1 restarts"):
        list(events)
    assert server.process.wait(20) != 0
    assert "after 1 restarts within 600 s" in server.log()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_no_worker_outlives_the_server(launch, how):
    server = launch(*tp_flags(2))
    workers = workers_of(server)
    assert len(workers) == 2
    os.kill(workers[0], signal.SIGSTOP)
    server.process.send_signal(how)
    server.process.wait(20)
    wait_until(lambda: not any(map(is_alive, workers)), "the workers are gone", NOTICED_WITHIN)


def test_a_hung_step_is_noticed_after_its_client_has_left(launch):
    server = launch("--separate-worker", *WATCHED)
    (hung,) = workers_of(server)
    with unanswered(server, [HANGING["input_ids"]]):
        wait_until(lambda: server.stats()["running"] == 1, "the step has begun")
    wait_until(lambda: not is_alive(hung), "the worker is replaced", NOTICED_WITHIN)
    assert answer(server) == SENTENCE


def test_only_the_request_that_hangs_the_workers_fails(launch):
    server = launch("--separate-worker", *WATCHED, "--max-restarts", 3)
    with ThreadPoolExecutor(1) as pool:
        culprit = pool.submit(
            exchange, server, "/generate", generate_body([7] * 32000, 1, {"n": 4})
        )
        wait_until(lambda: server.stats()["running"] > 0, "the step has begun")
        assert answer(server) == SENTENCE
        refusal = culprit.result()
    assert (refusal.status, refusal.headers["X-Should-Retry"]) == (500, "false")
    assert answer(server) == SENTENCE


def test_a_hung_device_in_the_servers_own_process_ends_it(launch):
    server = launch(*WATCHED)
    assert exchange(server, "/generate", HANGING).status == 503
    assert server.process.wait(NOTICED_WITHIN) == 1
    assert "watchdog-timeout" in server.log()


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(DEMO_MODEL, tmp_path / "model")


def flip_a_bit(file):
    """In place, and with the modification time put back."""
    times = file.stat()
    data = bytearray(file.read_bytes())
    data[data.index(b"e-0") + 3 if file.name == "config.json" else len(data) // 3] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("name", [SHARD, "config.json"])
def test_a_restart_waits_for_the_model_that_it_had(launch, model, name):
    server = launch("--separate-worker", model=model)
    flip_a_bit(model / name)
    os.kill(workers_of(server)[0], signal.SIGKILL)
    wait_until(lambda: f"{name} has changed since the start" in server.log(), "it is noticed")
    assert not is_healthy(server)
    flip_a_bit(model / name)
    assert answer(server) == SENTENCE


def test_a_restart_takes_touched_copied_and_stray_files(launch, model):
    server = launch("--separate-worker", model=model)
    (model / "model-00001-of-00002.safetensors").touch()
    for name in (SHARD, "config.json", "model.safetensors.index.json"):
        shutil.copy(model / name, model / "copy").replace(model / name)
    for name in ("model.safetensors", "model.safetensors.sha256", "old.safetensors"):
        (model / name).write_text("stray")
    strike(server, signal.SIGKILL)
    assert answer(server) == SENTENCE
    assert server.log().count("restarting the workers") == 1


FREE_MEMORY_STUB = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
void* fopen64(const char* path, const char* mode) {
  void* (*real)(const char*, const char*) = dlsym(RTLD_NEXT, "fopen64");
  return real(strcmp(path, "/proc/meminfo") == 0 ? getenv("STUB_MEMINFO") : path, mode);
}
"""


@pytest.mark.parametrize("pool", [None, "128MiB"])
def test_a_restart_serves_from_a_smaller_pool(launch, tmp_path, pool):
    def set_free_mebibytes(count):
        (tmp_path / "meminfo").write_text(f"MemTotal: 8000000 kB\nMemAvailable: {count << 10} kB\n")

    def context_length():
        with pytest.raises(ApiError) as refusal:
            server.generate([5], 40000)
        return int(re.search(r"context length \D*(\d+)", str(refusal.value))[1])

    set_free_mebibytes(1024)
    env = preloading(build_library(tmp_path / "stub.so", FREE_MEMORY_STUB))
    env["STUB_MEMINFO"] = str(tmp_path / "meminfo")
    server = launch("--device", "cpu", "--separate-worker", env=env, pool=pool)
    first_length = context_length()
    set_free_mebibytes(100)
    (worker,) = workers_of(server)
    os.kill(worker, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(answer, server)  # Without max_tokens, it may fill the context.
        wait_until(lambda: server.stats()["running"] == 1, "the request has been admitted")
        strike(server, signal.SIGKILL)
        assert reply.result() == SENTENCE
    assert 2048 <= context_length() < first_length
    assert answer(server) == SENTENCE


def test_a_suspension_exceeds_no_limit(launch):
    """One server stops alone, as after Ctrl-Z; one with its workers; and one while it starts."""
    flags = ("--separate-worker", "--watchdog-timeout", 6, "--worker-join-timeout", 6)
    alone, together = (launch(*flags) for _ in range(2))
    workers = workers_of(alone) + workers_of(together)
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    streams = [server.events("/v1/completions", body) for server in (alone, together)]
    starting = launch(*flags, ready=False)
    wait_until(lambda: workers_of(starting), "its worker has been started")
    stopped = [starting.process.pid]
    os.kill(stopped[0], signal.SIGSTOP)
    for stream, pids in zip(
        streams, ([alone.process.pid], [together.process.pid, workers[1]]), strict=True
    ):
        next(stream)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        stopped += pids
    time.sleep(8)
    for pid in stopped:
        os.kill(pid, signal.SIGCONT)
    for stream in streams:
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
    for server in (alone, together, starting.await_ready()):
        assert answer(server) == SENTENCE
    assert workers_of(alone) + workers_of(together) == workers


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_drains(launch, how):
    server = launch("--separate-worker", "--max-restarts", 0)
    events = server.events(
        "/v1/completions", {"prompt": "a", "max_tokens": 300, "ignore_eos": True}
    )
    next(events)
    for pid in (*workers_of(server), server.process.pid):
        os.kill(pid, how)
    assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0")]
)
def test_ranks_on_one_host_are_told_to_use_loopback(launch, monkeypatch, given, expected):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    server = launch("--tp-size", 2, "--device", "cpu", env=given)
    variables = Path(f"/proc/{workers_of(server)[0]}/environ").read_text()
    assert re.findall(r"NCCL_SOCKET_IFNAME=(\w*)", variables) == [expected]


def test_a_server_with_worker_processes_always_ends(launch):
    for _ in range(12):
        assert launch("--separate-worker", "--cache-memory", "8MiB").stop() == 0
