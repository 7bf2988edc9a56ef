"""Real faults of a GPU, under default flags."""

import ipaddress
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support.servers import needs_gpu, wait_until
from support.stubs import build_library, preloading
from support.workers import SENTENCE, answer, is_alive, tp_flags, workers_of

pytestmark = needs_gpu

TRAP = "trap;"
SPIN = "again: ld.volatile.global.u32 %r, [flag]; setp.eq.u32 %p, %r, 0; @%p bra again;"
# When $FAULT_FOLDER/<pid> appears, this runs the PTX in it on every SM, in the process's context.
SABOTEUR = r"""
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#define CALL(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
static void* await_order(void* unused) {
  static char path[4096], ptx[4096];
  snprintf(path, sizeof path, "%s/%d", getenv("FAULT_FOLDER"), getpid());
  FILE* order;
  while (!(order = fopen(path, "r"))) usleep(2000);
  fread(ptx, 1, sizeof ptx - 1, order);
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *module, *kernel, *stream;
  if (CALL(cuDevicePrimaryCtxRetain, &context, 0) || CALL(cuCtxSetCurrent, context) ||
      CALL(cuModuleLoadData, &module, ptx) || CALL(cuModuleGetFunction, &kernel, module, "fault") ||
      CALL(cuStreamCreate, &stream, 1) ||
      CALL(cuLaunchKernel, kernel, 4096, 1, 1, 1024, 1, 1, 0, stream, NULL, NULL))
    fputs("the fault could not be caused\n", stderr);
  return NULL;
}
__attribute__((constructor)) static void start(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, await_order, NULL);
}
"""


@pytest.fixture
def sabotage(tmp_path):
    """`sabotage(pid, code)` runs that PTX in a process that was started with `sabotage.env`."""

    def order(pid, code):
        (tmp_path / "draft").write_text(
            ".version 7.0\n.target sm_80\n.address_size 64\n.global .u32 flag;\n"
            f".visible .entry fault() {{ .reg .u32 %r; .reg .pred %p; {code} ret; }}\n"
        )
        (tmp_path / "draft").rename(tmp_path / str(pid))

    library = build_library(tmp_path / "saboteur.so", SABOTEUR)
    order.env = preloading(library) | {"FAULT_FOLDER": str(tmp_path)}
    return order


def assert_a_stream_survives(server, disturb, tokens=10000):
    old = workers_of(server)
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True}
    events = server.events("/v1/completions", body | {"stream_options": {"include_usage": True}})
    next(events)
    wait_until(lambda: server.stats()["steps"] > 10, "a graph has been replayed")
    disturb(old[-1])
    wait_until(lambda: not any(map(is_alive, old)), "the workers are replaced", 20)
    *_, last = events
    assert last["usage"]["completion_tokens"] == tokens
    assert server.stats()["preemptions"] > 0, "the stream had ended before it was disturbed"
    assert answer(server) == SENTENCE


def test_a_killed_worker(launch):
    assert_a_stream_survives(launch("--device", "auto"), lambda pid: os.kill(pid, signal.SIGKILL))


def test_a_cuda_error(launch, sabotage):
    server = launch(env=sabotage.env)
    assert_a_stream_survives(server, lambda pid: sabotage(pid, TRAP))
    assert ") failed: " in server.log()


def test_a_hung_device(launch, sabotage):
    server = launch("--watchdog-timeout", 3, env=sabotage.env)
    assert_a_stream_survives(server, lambda pid: sabotage(pid, SPIN))
    assert "watchdog-timeout" in server.log()


def test_a_failing_rank_is_reported_long_before_the_watchdog(launch, sabotage):
    server = launch(*tp_flags(2), env=sabotage.env)
    assert_a_stream_survives(server, lambda pid: sabotage(pid, TRAP), tokens=300)
    assert ") failed: " in server.log()


def test_only_the_worker_maps_the_gpus_memory(launch):
    def has_context(pid):
        return "/dev/nvidia-uvm" in Path(f"/proc/{pid}/maps").read_text()

    server = launch("--device", "auto")
    assert has_context(*workers_of(server))
    assert not has_context(server.process.pid)
    assert workers_of(launch("--separate-worker=false")) == []


def listening_addresses(pid):
    sockets = set()
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(file.readlink()))
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                words = bytes.fromhex(row[1].partition(":")[0])  # Little-endian, of 32 bits each.
                ordered = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                yield ipaddress.ip_address(ordered)


def test_nccl_listens_on_loopback_alone(launch):
    has_two_gpus = "GPU 1:" in subprocess.check_output(["nvidia-smi", "-L"], text=True)
    server = launch(*(("--tp-size", 2) if has_two_gpus else tp_flags(2)))
    assert answer(server) == SENTENCE
    addresses = [address for pid in workers_of(server) for address in listening_addresses(pid)]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
