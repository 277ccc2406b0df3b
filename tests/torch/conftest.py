import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
AOTLOAD = os.environ.get("AOTLOAD", str(ROOT / "target/debug/aotload"))


@pytest.fixture(scope="session")
def binary():
    return AOTLOAD


@pytest.fixture(scope="session")
def aotload():
    """Runs a command with --json, which must succeed."""

    def run(*arguments, stdin=""):
        command = [AOTLOAD, *map(str, arguments), "--json"]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
