"""Runs the release binary, on this machine's devices or on the simulated GPU."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
AOTLOAD = str(ROOT / "target/release/aotload")
PEAKS = ROOT / "target/release/peaks"
THREADS = len(os.sched_getaffinity(0))


def on_simulator(*options: str | Path) -> list[str]:
    return [str(ROOT / "tests/simgpu/run"), *map(str, options), "--"]


def output_of(*command: object) -> str:
    """A failure ends this program, with the last of what the command said."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def json_of(*command: object) -> Any:
    return json.loads(output_of(*command))


def generate(aotload: list[str], artifact: Path, prompt: str, tokens: int, *flags: str) -> Any:
    """The report of `aotload generate --json`."""
    job = ["--prompt-ids", prompt, "--max-new-tokens", tokens, "--no-speculation"]
    return json_of(*aotload, "generate", artifact, "--json", *job, *flags)


def spread(values: list[float], digits: int) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
