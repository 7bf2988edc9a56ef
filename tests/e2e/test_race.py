"""`scripts/benchmark race` and `compare`, on the real server and on stand-ins for the peers."""

import subprocess
import sys

import pytest

from support.mock_peer import VERSION, Peer, serving
from troupe_tools import ROOT
from troupe_tools.benchmark.race.course import decode_figure
from troupe_tools.benchmark.race.entrant import Reply
from troupe_tools.benchmark.race.record import Figure, Record

QWEN = "qwen3.5-35b-a3b-fp8"
QUICK = ("--only", "cold", "--shrink", 128)
# A busy machine can disturb steps this short.
TIMING_FAULTS = {"the longer replies took no longer", "the sequences did not all decode together"}


def benchmark(*arguments):
    command = [sys.executable, ROOT / "scripts/benchmark", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def plain(serve):
    return serve("--disable-speculation")


@pytest.fixture
def race(tmp_path):
    """Gives the finished program and the record that it saved."""

    def run(url, *flags, preset="demo", weights="released"):
        path = tmp_path / "record.json"
        model = ("--preset", preset, "--weights", weights)
        finished = benchmark("race", url, *model, "--json", path, *flags)
        assert path.exists(), finished.stderr
        return finished, Record.load(path)

    return run


@pytest.mark.parametrize("dialect", ["sglang", "vllm"])
def test_troupe_runs_the_whole_course_in_each_dialect(plain, race, dialect):
    finished, record = race(plain.url, "--shrink", 32, "--dialect", dialect)
    assert record.label == f"Troupe {plain.get('/server_info')['version']}"
    assert [figure.work for figure in record.figures] == [
        "Decode step, 1 sequence",
        "Decode step, 2 sequences",
        "Decode step, 8 sequences",
        *(f"First token, {length} cold tokens" for length in ("4", "32", "256", "1,024")),
        "First token, 1,024 cached + 17 new",
        "One agent, 8 turns",
        "12 requests of 63 in and 7 out, 4 at once",
    ]
    for figure in record.figures:
        assert f"{figure}\n" in finished.stdout
        assert set(figure.faults) <= TIMING_FAULTS


def test_agents_compute_little_more_than_their_new_tokens(plain, race):
    _, record = race(plain.url, "--only", "agents", "--shrink", 16)
    system, first, result = 375, 13, 19
    new_tokens = 2 * (first + 7 * result)
    # At worst each computes the system prompt, and the last token of each reply.
    most = 2 * (system + 7) + new_tokens
    assert system + new_tokens - 8 <= record.find("2 agents, prompt tokens computed").value <= most


def test_a_server_without_a_cache_has_void_hits(serve, race):
    server = serve("--disable-radix-cache", "--disable-speculation")
    finished, record = race(server.url, "--only", "cached", "agents", "--shrink", 64)
    assert finished.returncode == 1
    assert "512 cached + 17 new: only 0 tokens were reported as cached" in finished.stdout
    assert record.find("One agent, 8 turns").faults == ["no tokens were reported as cached"]


def test_troupes_own_drafts_void_its_figures(demo, race):
    finished, record = race(demo.url, *QUICK)
    assert finished.returncode == 1
    assert record.faults == ["the server has drafts on"]


def test_troupe_counts_its_own_experts(plain, race):
    _, record = race(plain.url, *QUICK, weights="random")
    assert record.experts_per_layer >= 2


@pytest.mark.parametrize(("owner", "name"), [("sglang", "SGLang"), ("vllm", "vLLM")])
@pytest.mark.parametrize(("preset", "first_special"), [("kimi-linear-48b", 163584), (QWEN, 248044)])
def test_a_peer_is_named_and_gets_plain_tokens(race, owner, name, preset, first_special):
    with serving(Peer(owner)) as peer:
        counter = ("--experts-command", "echo 207.5")
        finished, record = race(peer.url, *QUICK, *counter, preset=preset, weights="random")
    assert finished.returncode == 0, finished.stdout
    assert (record.server, record.version, record.experts_per_layer) == (name, VERSION, 207.5)
    assert 0.85 * first_special < max(map(max, peer.prompts)) < first_special


@pytest.mark.parametrize(
    ("peer", "counter", "fault"),
    [
        (Peer("sglang"), "echo 31", "routing reached 31 experts a layer, not 200"),
        (Peer("vllm"), "", "the experts could not be counted"),
        (Peer("vllm"), "echo null", "the experts could not be counted"),
        (Peer("vllm", reply_vocabulary=3), "echo 207", "ended in only 3 distinct tokens"),
        (Peer("sglang", drafts=True), "echo 207", "the server has drafts on"),
        (Peer("vllm", drafts=True), "echo 207", "the server has drafts on"),
        (Peer("vllm", cached_tokens=64), "echo 207", "64 tokens of a new prompt were cached"),
    ],
)
def test_work_that_is_too_easy_is_void(race, peer, counter, fault):
    with serving(peer):
        flags = (*QUICK, "--experts-command", counter)
        finished, record = race(peer.url, *flags, preset=QWEN, weights="random")
    assert finished.returncode == 1
    assert fault in finished.stdout
    assert {record.cell(figure.work) for figure in record.figures} == {"void"}


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (Peer("sglang", missing_tokens=1), "SGLang sent 0 tokens, and not 1"),
        (Peer("llamacpp"), "is none of Troupe, SGLang, vLLM"),
    ],
)
def test_a_server_that_cannot_race_gets_one_line(peer, message):
    with serving(peer):
        finished = benchmark("race", peer.url, "--preset", QWEN, "--weights", "released", *QUICK)
    assert finished.returncode == 1
    assert finished.stderr.endswith(f"{message}\n")
    assert finished.stderr.count("\n") == 1


def replies_ending_at(*ends):
    return [Reply([], 0, 0, end) for end in ends]


def test_a_decode_step_is_the_difference_of_two_reply_lengths():
    figure = decode_figure(replies_ending_at(1.0, 1.5), replies_ending_at(4.0, 4.5), 300)
    assert figure == Figure("Decode step, 2 sequences", 10, "ms")


@pytest.mark.parametrize(
    ("ends", "fault"),
    [((4, 7.5), "the sequences did not all decode together"), ((1, 1.4), "took no longer")],
)
def test_steps_that_were_not_shared_or_not_seen_are_void(ends, fault):
    (found,) = decode_figure(replies_ending_at(1.0, 1.5), replies_ending_at(*ends), 300).faults
    assert fault in found


def saved(folder, server, *figures, preset=QWEN, **fields):
    path = folder / f"{server}-{preset}.json"
    Record(server, "1.0", preset, True, figures=list(figures), **fields).save(path)
    return path


def test_the_lead_is_over_the_better_peer_of_each_row(tmp_path):
    def figures(step, agents):
        return Figure("Step", step, "ms"), Figure("Agents", agents, "s")

    finished = benchmark(
        "compare",
        saved(tmp_path, "vLLM", *figures(3, 90), experts_per_layer=209),
        saved(tmp_path, "Troupe", *figures(2, 100), experts_per_layer=207.2),
        saved(tmp_path, "SGLang", *figures(2.5, 1200), experts_per_layer=208),
    )
    assert finished.returncode == 0
    assert finished.stdout.splitlines() == [
        f"{QWEN}, random weights:",
        "",
        "| Work | Troupe 1.0 | SGLang 1.0 | vLLM 1.0 | Lead over the better peer |",
        "|---|---|---|---|---|",
        "| Step | 2.00 ms | 2.50 ms | 3.00 ms | 1.25× |",
        "| Agents | 100 s | 1,200 s | 90.0 s | 0.90× |",
        "| Distinct experts a layer, at 64 sequences | 207 | 208 | 209 |  |",
    ]


def test_no_lead_is_claimed_beside_a_void_or_missing_figure(tmp_path):
    step, hit = Figure("Step", 2, "ms"), Figure("Hit", 5, "ms")
    finished = benchmark(
        "compare",
        saved(tmp_path, "Troupe", step, hit),
        saved(tmp_path, "SGLang", step, hit),
        saved(tmp_path, "vLLM", Figure("Step", 1, "ms", ["it stumbled"])),
    )
    assert finished.returncode == 1
    assert finished.stdout.splitlines()[-4:] == [
        "| Step | 2.00 ms | 2.00 ms | void | - |",
        "| Hit | 5.00 ms | 5.00 ms | - | - |",
        "",
        "- Void for vLLM 1.0, Step: it stumbled.",
    ]


def test_each_model_gets_a_table_and_a_panel(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    files = [
        saved(tmp_path, server, Figure("Step", 2, "ms"), preset=preset)
        for preset in ("kimi-linear-48b", QWEN)
        for server in ("Troupe", "vLLM")
    ]
    one, two = tmp_path / "one.png", tmp_path / "two.png"
    assert benchmark("compare", *files[:2], "--plot", one).stdout.count("| Step |") == 1
    assert benchmark("compare", *files, "--plot", two).stdout.count("| Step |") == 2
    assert image.imread(two).shape[1] > 1.5 * image.imread(one).shape[1]


def test_files_that_cannot_be_compared_are_refused(tmp_path):
    apart = saved(tmp_path, "Troupe"), saved(tmp_path, "vLLM", preset="kimi-linear-48b")
    assert "one file of Troupe and at least one of a peer" in benchmark("compare", *apart).stderr
    (tmp_path / "other.json").write_text('{"results": []}')
    assert "was not written by" in benchmark("compare", tmp_path / "other.json").stderr
