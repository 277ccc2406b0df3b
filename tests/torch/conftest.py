import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
AOTLOAD = os.environ.get("AOTLOAD", str(ROOT / "target/debug/aotload"))


@pytest.fixture(scope="session")
def binary() -> str:
    return AOTLOAD


@pytest.fixture(scope="session")
def aotload() -> Callable[..., Any]:
    """Runs a command with --json, which must succeed."""

    def run(*arguments: object, stdin: str = "") -> Any:
        command = [AOTLOAD, *map(str, arguments), "--json"]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
