"""Loads CUDA artifacts of 1.6 and 16 GB on a simulated 24 GiB card, against the project's targets.

The simulator keeps its memory in RAM, so this needs about 18 GB of that, and as much disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import AOTLOAD, ROOT, generate, on_simulator

MIB = 1 << 20
ARTIFACTS = {"1.6 GB": ("tenth/model.so", ["--tenth"]), "16 GB": ("whole/model.so", [])}


def make(artifact: Path, flags: list[str]) -> None:
    artifact.parent.mkdir(parents=True, exist_ok=True)
    kernels = str(artifact.with_suffix(".kernels.json"))
    fake = [sys.executable, "-m", "fake_h100", "--kernels", kernels]
    script = ROOT / "benches/make_8b_shape.py"
    subprocess.run([*fake, script, artifact, "--device", "cuda", *flags], check=True)


def measure(aotload: str, artifact: Path, mode: str) -> tuple[float, float, float]:
    """In MiB: the weights, the device's peak beyond them and its context, and the host's."""
    with tempfile.NamedTemporaryFile() as counts:
        command = [*on_simulator("--memory", "24GiB", "--report", counts.name), aotload]
        load = generate(command, artifact, "1", 0, "--load-mode", mode)["load"]
        seen = json.load(counts)
    weights = load["gpu"]["upload_bytes"]
    beyond = seen["peak_bytes"][0] - seen["context_bytes"] - weights
    return weights / MIB, beyond / MIB, load["peak_host_bytes"] / MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the artifacts, which are made if absent")
    parser.add_argument("--aotload", default=AOTLOAD)
    arguments = parser.parse_args()

    missed = False
    print("| Artifact | Mode | Weights, MiB | Device peak beyond them | Host peak |\n" + "|---" * 5 + "|")
    for label, (name, flags) in ARTIFACTS.items():
        artifact = arguments.folder.resolve() / name
        if not artifact.exists():
            make(artifact, flags)
        for mode in ("mmap", "read", "direct"):
            weights, beyond, host = measure(arguments.aotload, artifact, mode)
            missed |= beyond > 64 or host >= 256
            print(f"| {label} | {mode} | {weights:.0f} | {beyond:.1f} | {host:.1f} |", flush=True)

    tests = ["cargo", "test", "--test", "end_to_end", "--", "--ignored", "--nocapture"]
    tests += ["--test-threads", "1", "gpu::large"]
    environment = os.environ | {"AOTLOAD_16GB": str(artifact)}
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode or int(missed)


if __name__ == "__main__":
    sys.exit(main())
