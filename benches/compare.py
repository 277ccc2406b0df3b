"""Times aotload beside torch's runner on the same file, taking turns, each in a fresh process."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from commands import AOTLOAD, spread

HERE = Path(__file__).resolve().parent


@dataclass
class Sample:
    first_token_seconds: float
    decode_rate: float
    peak_mebibytes: float


def measure(command: list[str]) -> Sample:
    """The first token is timed from outside: from the spawn to the first byte on stdout."""
    with tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            first_token_seconds = time.perf_counter() - started
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        stderr.seek(0)
        report = stderr.read()
    rate = re.search(r"^decode +([\d.]+) tokens/s", report, re.MULTILINE)
    if status != 0 or rate is None:
        sys.exit(f"{' '.join(command)} failed:\n{report}")
    return Sample(first_token_seconds, float(rate[1]), usage.ru_maxrss / 1024)


def print_table(ours: list[Sample], theirs: list[Sample]) -> None:
    print("| Median (range) | aotload | torch | aotload's lead |\n|---|---|---|---|")
    for label, field, digits, higher_wins in (
        ("Start to first token, s", "first_token_seconds", 3, False),
        ("Decode, tokens/s", "decode_rate", 1, True),
        ("Peak resident, MiB", "peak_mebibytes", 0, False),
    ):
        own, peer = ([getattr(sample, field) for sample in side] for side in (ours, theirs))
        ratio = statistics.median(own) / statistics.median(peer)
        lead = ratio if higher_wins else 1 / ratio
        print(f"| {label} | {spread(own, digits)} | {spread(peer, digits)} | {lead:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("tokenizer")
    parser.add_argument("--aotload", default=AOTLOAD)
    parser.add_argument("--prompt", default="Hello, my name is")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    job = [arguments.artifact, "--tokenizer-path", arguments.tokenizer]
    job += ["--prompt", arguments.prompt, "--max-new-tokens", str(arguments.tokens)]
    ours = [arguments.aotload, "generate", *job, "--temperature", "0", "--ignore-eos"]
    theirs = [sys.executable, str(HERE / "torch_generate.py"), *job]
    # The first round only warms the page cache.
    rounds = [(measure(ours), measure(theirs)) for _ in range(arguments.rounds + 1)][1:]
    print_table([own for own, _ in rounds], [peer for _, peer in rounds])


if __name__ == "__main__":
    main()
