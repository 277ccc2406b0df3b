"""Measures aotload on the 16 GB artifact, cold and then warm, against the project's targets."""

import argparse
import sys
from pathlib import Path

from commands import AOTLOAD, agree, generate_timed
from measurements import HERE, LLAMA_3_PROMPT, make
from storage import evict

MIB = 1 << 20
NEW_TOKENS = 16

# The label, where it is in the report, its unit, and what it must stay under.
FIGURES = (
    ("Load, s", "load", "seconds", 1, 0.1),
    ("Resident peak after the load, MiB", "load", "peak_host_bytes", MIB, 32),
    ("Private peak while generating, MiB", "run", "peak_host_private_bytes", MIB, 256),
    ("First token, s", "run", "first_token_seconds", 1, None),
    ("Decode, tokens/s", "run", "decode_tokens_per_second", 1, None),
    ("Decode, GB/s of weights", "run", "decode_bytes_per_second", 1e9, None),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="made first, if it does not exist")
    parser.add_argument("--aotload", default=AOTLOAD)
    arguments = parser.parse_args()
    make(arguments.artifact, sys.executable, HERE / "make_8b_shape.py")

    evict(arguments.artifact)
    cold, warm = (
        generate_timed([arguments.aotload], arguments.artifact, LLAMA_3_PROMPT, NEW_TOKENS)
        for _ in range(2)
    )
    missed = False
    print("| | Cold | Warm | Target |\n|---|---|---|---|")
    for label, part, field, unit, limit in FIGURES:
        values = [report[part][field] / unit for report in (cold, warm)]
        missed |= limit is not None and max(values) >= limit
        target = "" if limit is None else f"under {limit}"
        print(f"| {label} | {values[0]:.3g} | {values[1]:.3g} | {target} |")
    for report in (cold, warm):
        reported, seen = report["run"]["peak_host_bytes"], report["peak_by_time"]
        missed |= not agree(reported, seen)
        print(f"resident peak, MiB: {reported / MIB:.1f} reported, {seen / MIB:.1f} by GNU time")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
