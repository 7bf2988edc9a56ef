"""Small C libraries that stand in for a part of the machine."""

import shutil
import subprocess
from pathlib import Path

import pytest


def build_library(path: Path, source: str) -> Path:
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def preloading(library: Path) -> dict[str, str]:
    """The environment for that. A sanitizer's library would otherwise insist on coming first."""
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
