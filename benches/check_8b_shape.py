"""Measures aotload on the 16 GB artifact, cold and then warm, against the project's targets."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
PROMPT, NEW_TOKENS = "128000,9906,11,856,836,374", 16

# The label, where it is in the report, its unit, and what it must stay under.
FIGURES = (
    ("Load, s", "load", "seconds", 1, 0.1),
    ("Resident peak after the load, MiB", "load", "peak_host_bytes", MIB, 32),
    ("Private peak while generating, MiB", "run", "peak_host_private_bytes", MIB, 256),
    ("First token, s", "run", "first_token_seconds", 1, None),
    ("Decode, tokens/s", "run", "decode_tokens_per_second", 1, None),
    ("Decode, GB/s of weights", "run", "decode_bytes_per_second", 1e9, None),
)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def generate(aotload: str, artifact: Path) -> Any:
    command = [aotload, "generate", str(artifact), "--json", "--prompt-ids", PROMPT]
    command += ["--max-new-tokens", str(NEW_TOKENS)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="made first, if it does not exist")
    parser.add_argument("--aotload", default=str(HERE.parent / "target/release/aotload"))
    arguments = parser.parse_args()
    if not arguments.artifact.exists():
        subprocess.run([sys.executable, HERE / "make_8b_shape.py", arguments.artifact], check=True)

    evict(arguments.artifact)
    cold, warm = (generate(arguments.aotload, arguments.artifact) for _ in range(2))
    missed = False
    print("| | Cold | Warm | Target |\n|---|---|---|---|")
    for label, part, field, unit, limit in FIGURES:
        values = [report[part][field] / unit for report in (cold, warm)]
        missed |= limit is not None and max(values) >= limit
        target = "" if limit is None else f"under {limit}"
        print(f"| {label} | {values[0]:.3g} | {values[1]:.3g} | {target} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
