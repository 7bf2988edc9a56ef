"""A GPU whose driver is broken ends the start, and is never replaced by the CPU without a word."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support.api import assert_serves
from support.servers import needs_gpu, wait_until
from support.stubs import build_library
from support.workers import is_healthy, workers_of
from troupe_tools import ROOT
from troupe_tools.server import server_binary

NO_DEVICE, NOT_READY, MISMATCH = 100, 802, 803
without_gpu = pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="there is a GPU")


@pytest.fixture
def driver(tmp_path):
    """`driver(status)` gives the environment of a machine whose driver starts with that status."""

    def install(status=None):
        if status is not None:
            stub = build_library(tmp_path / "stub", f"int cuInit(int flags) {{ return {status}; }}")
            stub.replace(tmp_path / "libcuda.so.1")
        path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        return {"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": "0"}

    return install


def assert_refuses_gpu(server, cause):
    assert server.process.wait(60) == 1
    last = server.log().splitlines()[-1]
    assert cause in last
    assert "--device cpu" in last


@pytest.mark.parametrize("status", [NOT_READY, MISMATCH])
def test_a_broken_driver_ends_the_start_unless_the_cpu_is_asked_for(launch, driver, status):
    assert_refuses_gpu(launch("--device", "auto", env=driver(status), ready=False), str(status))
    assert_serves(launch("--device", "cpu", env=driver()))


@without_gpu
def test_a_driver_without_a_gpu_gives_the_cpu_and_a_restart_keeps_it(launch, driver):
    server = launch("--device", "auto", "--separate-worker", env=driver(NO_DEVICE))
    driver(MISMATCH)  # A worker that chose again would fail.
    os.kill(workers_of(server)[0], signal.SIGKILL)
    assert_serves(server)
    assert server.log().count("running on the CPU") == 1


@needs_gpu
def test_a_gpu_that_is_not_there_is_named(launch):
    server = launch("--device", "auto", env={"CUDA_VISIBLE_DEVICES": "99"}, ready=False)
    assert_refuses_gpu(server, "CUDA_VISIBLE_DEVICES=99")


@needs_gpu
def test_a_restart_never_falls_back_to_the_cpu(launch, driver, tmp_path):
    server = launch("--device", "auto", env=driver())
    driver(MISMATCH)
    os.kill(workers_of(server)[0], signal.SIGKILL)
    wait_until(lambda: "cannot run on CUDA" in server.log(), "the restart fails")
    assert not is_healthy(server)
    (tmp_path / "libcuda.so.1").unlink()
    assert_serves(server)
    assert "on the CPU" not in server.log()


def test_the_script_ends_the_start_if_nvidia_smi_fails(launch, tmp_path):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    with (scripts / "lib/common.sh").open("a") as common:
        common.write("install_packages() { :; }; build() { :; }\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/troupe").symlink_to(server_binary().resolve())
    smi = tmp_path / "bin/nvidia-smi"
    smi.write_text("#!/bin/sh\necho 'Driver/library version mismatch'; exit 18\n")
    smi.chmod(0o755)
    env = {"PATH": f"{smi.parent}:{os.environ['PATH']}", "TROUPE_BUILD_DIR": str(tmp_path)}
    options = {"binary": scripts / "serve", "env": env | {"CUDA_VISIBLE_DEVICES": "0"}}
    assert_refuses_gpu(launch("--device", "auto", ready=False, **options), "nvidia-smi")
    assert_serves(launch("--device", "cpu", **options))
