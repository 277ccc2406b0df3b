"""Measures aotload beside its peers and this machine's limits, and prints a table.

The two sides of each ratio are measured one right after the other, several times over.
"""

import argparse
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import compare_calls
import compare_generation
from commands import spread
from measurements import Sample

CALLS = "calls"
MODELS = [CALLS, *compare_generation.MODELS, compare_generation.LARGE]
#: For aotload, and torch with its two libraries. The other peers have no such switch.
HELD_TO_AVX2 = {
    "AOTLOAD_MAX_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def median_text(values: Iterable[float]) -> str:
    """To three digits. Formatting twice turns 1.23e+03 into 1230."""
    rounded = float(f"{statistics.median(values):.3g}")
    return f"{rounded:g}"


def print_table(samples: Iterable[Sample]) -> None:
    rows = defaultdict(list)
    for row, ours, theirs in samples:
        rows[row].append((ours, theirs))
    print("\n| Work | Unit | aotload | Beside | Speed ratio (range) |\n" + "|---" * 5 + "|")
    for (work, unit, peer), pairs in rows.items():
        ratios = [ours / theirs if "/" in unit else theirs / ours for ours, theirs in pairs]
        own_median, peers_median = (median_text(side) for side in zip(*pairs, strict=True))
        cells = [work, unit, own_median, f"{peer} {peers_median}", spread(ratios, 2)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the exports, which are reused and kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=3, help="how often each figure is measured")
    parser.add_argument("--avx2", action="store_true", help="hold aotload and torch to AVX2")
    arguments = parser.parse_args()
    folder, rounds = arguments.folder, arguments.rounds
    folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        if name == CALLS:
            compare_calls.make_files(folder)
        else:
            compare_generation.make_files(folder, name)

    os.environ.update(HELD_TO_AVX2 if arguments.avx2 else {})
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{len(os.sched_getaffinity(0))} CPUs of {cpu}" + ", held to AVX2" * arguments.avx2)
    for name in arguments.models:
        if name == CALLS:
            samples = compare_calls.samples(folder, 2 * rounds + 1, with_onnx=not arguments.avx2)
        else:
            samples = compare_generation.samples(folder, name, rounds, only_torch=arguments.avx2)
        print_table(samples)


if __name__ == "__main__":
    main()
