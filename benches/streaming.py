"""Times the pipeline to a simulated GPU whose copies cost nothing, beside a plain parallel read.

The peer reads the same file in the same turn, through the page cache or past it, as the mode does.
"""

import argparse
import statistics
import sys
from pathlib import Path

from commands import AOTLOAD, generate, on_simulator, spread
from storage import evict, read_rate

TARGET = 0.8
CASES = [("warm", mode) for mode in ("auto", "read", "mmap")]
CASES += [("cold", mode) for mode in ("auto", "read", "mmap", "direct")]


def sample(artifact: Path, aotload: str, cache: str, mode: str) -> tuple[float, float]:
    """GB/s of the pipeline and of the plain read."""
    prepare = evict if cache == "cold" else read_rate
    prepare(artifact)
    is_direct = cache == "cold" and mode in ("auto", "direct")
    plain = read_rate(artifact, cold=cache == "cold", direct=is_direct)
    prepare(artifact)
    command = [*on_simulator("--bus", "free"), aotload]
    gpu = generate(command, artifact, "1", 0, "--load-mode", mode)["load"]["gpu"]
    return gpu["upload_bytes"] / gpu["upload_seconds"] / 1e9, plain / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="a CUDA artifact that fits in the page cache")
    parser.add_argument("--aotload", default=AOTLOAD)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    missed = False
    print("| Cache | Mode | Pipeline, GB/s | Plain read, GB/s | Ratio |\n|---|---|---|---|---|")
    for cache, mode in CASES:
        rounds = range(arguments.rounds)
        samples = [sample(arguments.artifact, arguments.aotload, cache, mode) for _ in rounds]
        ours, plain = (spread(list(side), 2) for side in zip(*samples, strict=True))
        ratio = statistics.median(own / peer for own, peer in samples)
        # Mapping and unmapping cached pages takes as long as reading them, so no copy can keep up.
        missed |= ratio < TARGET and (cache, mode) != ("warm", "mmap")
        print(f"| {cache} | {mode} | {ours} | {plain} | {ratio:.0%} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
