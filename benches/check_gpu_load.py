"""Loads CUDA artifacts of 1.6 and 16 GB on simulated cards, against the project's targets.

The simulator keeps its memory in RAM, so this needs about 18 GB of that, and as much disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import AOTLOAD, ROOT, agree, generate_timed, on_simulator

MIB = 1 << 20
COLUMNS = ["Artifact", "Mode", "Device peak, MiB", "by the simulator", "Beyond weights and context"]
COLUMNS += ["Host peak, MiB", "by GNU time"]
ARTIFACTS = {"1.6 GB": ("tenth/model.so", ["--tenth"]), "16 GB": ("whole/model.so", [])}


def make(artifact: Path, flags: list[str]) -> None:
    artifact.parent.mkdir(parents=True, exist_ok=True)
    kernels = str(artifact.with_suffix(".kernels.json"))
    fake = [sys.executable, "-m", "fake_h100", "--kernels", kernels]
    script = ROOT / "benches/make_8b_shape.py"
    subprocess.run([*fake, script, artifact, "--device", "cuda", *flags], check=True)


def measure(aotload: str, artifact: Path, mode: str) -> tuple[list[int], bool]:
    """The bytes for each of the columns, and whether they meet the targets."""
    with tempfile.NamedTemporaryFile() as counts:
        command = [*on_simulator("--memory", "24GiB", "--report", counts.name), aotload]
        report = generate_timed(command, artifact, "1", 0, "--load-mode", mode)
        seen = json.load(counts)
    load, allocated = report["load"], seen["peak_allocated_bytes"]
    beyond = seen["peak_bytes"][0] - seen["context_bytes"] - load["gpu"]["resident_bytes"]
    device, host = load["peak_device_bytes"], report["run"]["peak_host_bytes"]
    met = beyond <= 64 * MIB and host < 256 * MIB
    met &= agree(device, allocated) and agree(host, report["peak_by_time"])
    return [device, allocated, beyond, host, report["peak_by_time"]], met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the artifacts, which are made if absent")
    parser.add_argument("--aotload", default=AOTLOAD)
    arguments = parser.parse_args()

    missed = False
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    for label, (name, flags) in ARTIFACTS.items():
        artifact = arguments.folder.resolve() / name
        if not artifact.exists():
            make(artifact, flags)
        for mode in ("mmap", "read", "direct"):
            figures, met = measure(arguments.aotload, artifact, mode)
            missed |= not met
            cells = " | ".join(f"{figure / MIB:.1f}" for figure in figures)
            print(f"| {label} | {mode} | {cells} |", flush=True)

    tests = ["cargo", "test", "--test", "end_to_end", "--", "--ignored", "--nocapture"]
    tests += ["--test-threads", "1", "gpu::large"]
    environment = os.environ | {"AOTLOAD_16GB": str(artifact)}
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode or int(missed)


if __name__ == "__main__":
    sys.exit(main())
