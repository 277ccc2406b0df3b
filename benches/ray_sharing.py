"""Runs the Ray example on a local Ray, and measures the memory behind its workers' weights."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy

import aotload
from commands import ROOT

MIB = 1 << 20
#: In smaps. `Pss` divides each page among the processes that map it, so its sum is physical memory.
FIELDS = ("Rss:", "Pss:", "Anonymous:")


def mappings_of(artifact: Path) -> list[list[int]]:
    """The bytes of `FIELDS`, for each mapping of the file in any process."""
    found = []
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            if str(artifact) in maps.read_text():
                for entry in maps.with_name("smaps").read_text().split(str(artifact))[1:]:
                    words = entry.split(maxsplit=100)
                    found.append([int(words[words.index(it) + 1]) << 10 for it in FIELDS])
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=lambda it: Path(it).resolve())
    parser.add_argument("--workers", type=int, default=4)
    arguments = parser.parse_args()
    artifact, workers = arguments.artifact, arguments.workers

    command = [sys.executable, str(ROOT / "examples/ray_batch.py"), str(artifact), str(workers)]
    # Ray starts no more workers than it believes that there are CPUs.
    local = {"RAY_ADDRESS": "local", "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": workers + 1})}
    fullest: list[list[int]] = []
    with tempfile.TemporaryFile("w+") as printed:
        with subprocess.Popen(command, stdout=printed, env=os.environ | local) as example:
            while example.poll() is None:
                now = mappings_of(artifact)
                fullest = max(fullest, now, key=lambda it: sum(resident for resident, *_ in it))
                time.sleep(1)
        printed.seek(0)
        rows = [json.loads(line) for line in printed if line.startswith("{")]
    if example.returncode or not fullest:
        sys.exit("the example failed, or ended before it was measured")

    engine = aotload.Engine(artifact, threads=1)
    alone = {
        prompt: engine.generate(prompt, max_new_tokens=8, temperature=0).text
        for prompt in {row["prompt"] for row in rows}
    }
    agreed = sum(row["text"] == alone[row["prompt"]] for row in rows)
    resident, physical, private = numpy.sum(fullest, axis=0) / MIB
    weights = aotload.load(artifact).report.weight_bytes / MIB
    print(f"{len(fullest)} workers, and {weights:.0f} MiB of weights")
    print(f"MiB in all: {resident:.0f} resident, {physical:.0f} physical, {private:.0f} private")
    print(f"{agreed} of {len(rows)} results are those of a single process")
    is_shared = len(fullest) == workers and physical - private <= weights < resident
    return int(not (is_shared and 0 < agreed == len(rows)))


if __name__ == "__main__":
    sys.exit(main())
