"""Whoever reads the log, or fails to, cannot stop the server."""

import fcntl
import os
import re
import select
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.api import assert_serves
from support.servers import server_flags
from support.workers import workers_of
from troupe_tools.client import Client
from troupe_tools.server import READY, server_binary

PIPE_BYTES = 4096


@contextmanager
def piped_server(*flags, is_full=False):
    """A client that is not connected yet, with its server's `process` and `log` pipe."""
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    if is_full:
        os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    server = Client("")
    command = [server_binary(), *server_flags(*flags), "--port", "0"]
    with subprocess.Popen(command, stderr=writing) as server.process:
        os.close(writing)
        with os.fdopen(reading, "rb", buffering=0) as server.log:
            try:
                yield server
            finally:
                server.process.kill()


def read_until(log, pattern):
    text = ""
    while not (found := re.search(pattern, text)):
        assert select.select([log], [], [], 60)[0], f"no {pattern} after {text[-500:]}"
        piece = log.read(1 << 16)
        assert piece, f"the log ends without {pattern}: {text[-500:]}"
        text = text[-500:] + piece.decode()
    return found


def log_requests(server, count):
    for _ in range(count // 500):
        server.post("/v1/completions", {"prompt": [[5]] * 500, "max_tokens": 0})


@pytest.mark.parametrize("is_closed", [False, True], ids=["unread", "closed"])
def test_serving_restarts_and_the_end_do_not_wait_for_the_log(is_closed):
    with piped_server("--log-requests", "--separate-worker", "--show-progress") as server:
        server.url = read_until(server.log, READY)[1]
        if is_closed:
            server.log.close()
        log_requests(server, 500)
        os.kill(workers_of(server)[0], signal.SIGKILL)
        assert_serves(server)
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_lines_that_are_dropped_are_counted_in_their_place():
    with piped_server("--log-requests") as server:
        server.url = read_until(server.log, READY)[1]
        log_requests(server, 10000)
        assert int(read_until(server.log, r"\[(\d+) lines were dropped")[1]) > 0


def test_the_last_line_of_a_failed_start_waits_for_a_slow_reader(tmp_path):
    with piped_server("--model-path", tmp_path / "nowhere", is_full=True) as server:
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        read_until(server.log, "error: .*nowhere")
        assert server.process.wait(20) == 1
