"""Other people's clients, unchanged. `pip install -r tests/e2e/clients.txt` brings them."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest

from support.scripted import HELLO, QWEN, THOUGHT, checkpoint, qwen_call

pydantic = pytest.importorskip("pydantic")


class Booking(pydantic.BaseModel):
    room: Literal["attic", "cellar"]
    guests: int  # Without bounds, which Anthropic's package would not send.


@pytest.fixture
def model(saying):
    """It would rather talk than give a typed answer."""
    return saying(THOUGHT + "Any room will do.")


@pytest.fixture
def openai(model):
    with pytest.importorskip("openai").OpenAI(
        base_url=f"{model.url}/v1", api_key="none", max_retries=0
    ) as client:
        yield client


@pytest.fixture
def anthropic(model):
    with pytest.importorskip("anthropic").Anthropic(
        base_url=model.url, api_key="none", max_retries=0
    ) as client:
        yield client


def test_the_packages_of_openai_and_anthropic(openai, anthropic):
    chat = openai.chat.completions.parse(
        model="m", messages=HELLO, response_format=Booking, temperature=0
    )
    response = openai.responses.parse(model="m", input="Hello", text_format=Booking, temperature=0)
    message = anthropic.messages.parse(
        model="m", max_tokens=500, messages=HELLO, output_format=Booking
    )
    assert isinstance(chat.choices[0].message.parsed, Booking)
    assert isinstance(response.output_parsed, Booking)
    assert isinstance(message.parsed_output, Booking)


def test_instructor(openai, anthropic):
    instructor = pytest.importorskip("instructor")
    for client in (instructor.from_openai(openai), instructor.from_anthropic(anthropic)):
        booking = client.create(
            model="m", messages=list(HELLO), response_model=Booking, max_tokens=500, max_retries=0
        )
        assert isinstance(booking, Booking)


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(model, monkeypatch, provider):
    library = pytest.importorskip("pydantic_ai")
    for name, value in {
        "OPENAI_BASE_URL": f"{model.url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": "none",
    }.items():
        monkeypatch.setenv(name, value)
    agent = library.Agent(f"{provider}:m", output_type=Booking, retries=0)
    assert isinstance(agent.run_sync("Hello").output, Booking)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain(model, method):
    for chat in (
        pytest.importorskip("langchain_openai").ChatOpenAI(
            model="m", base_url=f"{model.url}/v1", api_key="none"
        ),
        pytest.importorskip("langchain_anthropic").ChatAnthropic(
            model="m", base_url=model.url, api_key="none"
        ),
    ):
        assert isinstance(
            chat.with_structured_output(Booking, method=method).invoke("Hello"), Booking
        )


@pytest.fixture
def round_trip(serve_files, tmp_path):
    """Runs an agent against a model that makes one call, and answers once it has a result."""

    def run(call, command, variables):
        # The model sees only its last tokens, so the template tells it that there is a result.
        results = "messages | selectattr('role', 'eq', 'tool') | list"
        cue = "{{ '!</think>' if add_generation_prompt and " + results + " }}"
        script = f"{THOUGHT}{call}<|im_end|>{QWEN.opening}!</think>All finished."
        files = checkpoint(script, replace(QWEN, template=QWEN.template + cue))
        server = serve_files(files, "--log-requests", "--cpu-threads", 2)
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables(server.url)}
        done = subprocess.run(
            command(server.url),
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert (done.returncode, done.stdout.strip()) == (0, "All finished."), done.stderr[-2000:]
        assert (tmp_path / "made").exists()
        assert "refused" not in server.log()
        counts = re.findall(
            r"finished: (\d+) prompt tokens, (\d+) cached, (\d+) generated", server.log()
        )
        (prompt, _, generated), (_, hit, _) = ([*map(int, each)] for each in counts)
        assert hit >= prompt + generated - 1

    return run


def test_claude_code(round_trip):
    program = Path(pytest.importorskip("claude_agent_sdk").__file__).parent / "_bundled/claude"
    round_trip(
        qwen_call("Bash", command="touch made"),
        lambda url: [program, "-p", "Hello", "--model", "m", "--allowedTools", "Bash(touch made)"],
        lambda url: {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
    )


def test_codex_cli(round_trip, tmp_path):
    program = Path(pytest.importorskip("codex_cli_bin").__file__).parent / "bin/codex"

    def command(url):
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(f"""
            model = "m"
            model_provider = "troupe"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            model_providers.troupe = {{name = "Troupe", base_url = "{url}/v1"}}
        """)
        # Its sandbox needs rights that a container lacks. The script's one command is harmless.
        return [
            program,
            "exec",
            "--skip-git-repo-check",
            "--sandbox",
            "danger-full-access",
            "Hello",
        ]

    round_trip(qwen_call("exec_command", cmd="touch made"), command, lambda url: {})
