"""Runs the release binary, on this machine's devices or on the simulated GPU."""

import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
AOTLOAD = str(ROOT / "target/release/aotload")


def on_simulator(*options: str | Path) -> list[str]:
    return [str(ROOT / "tests/simgpu/run"), *map(str, options), "--"]


def generate(aotload: list[str], artifact: Path, prompt: str, tokens: int, *flags: str) -> Any:
    """The report of `aotload generate --json`."""
    command = [*aotload, "generate", str(artifact), "--json", "--prompt-ids", prompt]
    command += ["--max-new-tokens", str(tokens), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def spread(values: list[float], digits: int) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
