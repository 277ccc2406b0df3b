"""Runs the release binary, on this machine's devices or on the simulated GPU."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
AOTLOAD = str(ROOT / "target/release/aotload")
#: "The capital of France is", for SmolLM2.
SENTENCE = [504, 3575, 282, 4649, 314]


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


def generate_timed(
    aotload: list[str], artifact: Path, prompt: str, tokens: int, *flags: str
) -> Any:
    """As `generate`, with GNU time's figure as `peak_by_time`. `aotload` ends in the binary."""
    with tempfile.NamedTemporaryFile() as peak:
        timed = [*aotload[:-1], "/usr/bin/time", "-f", "%M", "-o", peak.name, aotload[-1]]
        report = generate(timed, artifact, prompt, tokens, *flags)
        return report | {"peak_by_time": int(peak.read()) * 1024}


def agree(reported: int, seen: int) -> bool:
    """Within 2% or 2 MiB."""
    return abs(reported - seen) <= max(0.02 * seen, 2 << 20)


def spread(values: list[float], digits: int) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
