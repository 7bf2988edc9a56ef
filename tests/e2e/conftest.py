"""Fixtures that start the real server.

TROUPE_BINARY names the program (build/bin/troupe) and TROUPE_TEST_DEVICE the device (cpu). Only
the standard library is imported here, so that the tests which need no more run anywhere.
"""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import pytest

from support import reference, scripted
from support.load import Reply
from support.servers import SharedServers, server_flags, stop_cleanly
from troupe_tools.models import harsh
from troupe_tools.server import Server


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("soak") and item.config.option.markexpr != "soak":
        pytest.skip("it takes minutes and an idle machine; run `pytest -m soak`")


@pytest.fixture(scope="session")
def shared_servers() -> Iterator[SharedServers]:
    servers = SharedServers()
    yield servers
    servers.close()


@pytest.fixture
def serve(shared_servers: SharedServers) -> Iterator[Callable[..., Server]]:
    """`serve(*flags, model=DEMO_MODEL)` gives a ready server with an empty cache.

    Tests that name the same flags share one, so its counters do not start at zero.
    """
    used: list[Server] = []

    def get(*flags: object, **options: object) -> Server:
        used.append(shared_servers.get(server_flags(*flags, **options)))
        return used[-1]

    yield get
    for server in used:
        print(server.log()[-4000:])  # pytest shows it if the test failed.
        assert server.process.poll() is None, "the server ended during the test"


@pytest.fixture
def launch() -> Iterator[Callable[..., Server]]:
    """`launch(*flags, model=DEMO_MODEL, env={}, ready=True)` starts a server for this test alone.

    The test may signal it or expect it to fail. `model=None` leaves out --model-path.
    """
    started: list[Server] = []

    def start(*flags: object, env=None, binary=None, ready=True, **options: object) -> Server:
        started.append(Server(*server_flags(*flags, **options), binary=binary, env=env))
        return started[-1].await_ready() if ready else started[-1]

    yield start
    for server in started:
        print(server.log()[-4000:])
    stop_cleanly(started)


@pytest.fixture
def demo(serve: Callable[..., Server]) -> Server:
    """The demo model with default flags."""
    return serve()


@pytest.fixture
def openai_client(demo: Server):
    """The `openai` package's client of `demo`, without retries."""
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=f"{demo.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def serve_files(launch: Callable[..., Server], tmp_path_factory) -> Callable[..., Server]:
    """`serve_files(files, *flags)` starts a server on the files of `scripted.checkpoint`."""

    def start(files: dict[str, object], *flags: object) -> Server:
        folder = scripted.write_files(tmp_path_factory.mktemp("scripted"), files)
        # No GPU kernel has this model's shapes.
        return launch("--device", "cpu", "--cpu-threads", 1, *flags, model=folder, pool="64MiB")

    return start


@pytest.fixture
def saying(serve_files: Callable[..., Server]) -> Callable[..., Server]:
    """`saying(reply, style=QWEN, *flags)` starts a model that answers each chat with `reply`."""
    return lambda reply, style=scripted.QWEN, *flags: serve_files(
        scripted.checkpoint(reply, style), *flags
    )


@pytest.fixture(scope="session")
def harsh_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`harsh_model(shape="harsh")` gives the folder of one of `harsh.SHAPES`."""

    @cache
    def write(shape: str) -> Path:
        folder = tmp_path_factory.mktemp(shape)
        harsh.write_model(folder, harsh.SHAPES[shape])
        return folder

    return lambda shape="harsh": write(shape)


@pytest.fixture
def serve_harsh(serve: Callable[..., Server], harsh_model) -> Callable[..., Server]:
    """`serve`, with the harsh model. A state takes 0.8 MiB there, and 64 tokens 0.14 MiB."""
    return lambda *flags, **options: serve(*flags, model=harsh_model(), **options)


@pytest.fixture
def assert_right(serve_harsh: Callable[..., Server]) -> Callable[[list[Reply]], None]:
    """Checks greedy replies of the harsh model against a server without a cache."""
    plain = ("--disable-radix-cache", "--disable-cuda-graph")
    return lambda replies: reference.assert_matches(serve_harsh(*plain), replies)
