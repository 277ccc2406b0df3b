"""One figure each, from fresh processes."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from commands import AOTLOAD, ROOT, generate, json_of
from storage import evict, read_rate

HERE = Path(__file__).resolve().parent
#: "Hello, my name is", for Llama 3.
LLAMA_3_PROMPT = "128000,9906,11,856,836,374"
Rates = dict[str, float]


class Row(NamedTuple):
    """Of a table in which aotload stands beside `peer`. A unit with a slash is a rate."""

    work: str
    unit: str
    peer: str


#: With aotload's figure, and the peer's.
Sample = tuple[Row, float, float]


def make(file: Path, *command: object, after: tuple[str, ...] = ()) -> None:
    if not file.exists():
        parts = [str(part) for part in (*command, file, *after)]
        subprocess.run(parts, stdout=sys.stderr, check=True)


def bandwidth() -> Any:
    """In bytes a second."""
    return json_of(ROOT / "target/release/peaks", "memory")


def arithmetic_peaks() -> Any:
    """Multiply-adds a second for each type, with the instruction that aotload uses for it."""
    return json_of(ROOT / "target/release/peaks", "arithmetic")


def rates(artifact: Path, prompt: int, new: int, *, with_torch: bool = False) -> list[Rates]:
    """Tokens a second, of aotload and then of torch's runner."""
    flags = ["--prompt-tokens", prompt, "--max-new-tokens", new, "--samples", 1, "--json"]
    peer = ["--against-torch", sys.executable] * with_torch
    results = json_of(AOTLOAD, "bench", artifact, *flags, *peer)["results"]
    suffix = "_tokens_per_second"
    return [
        {name.removesuffix(suffix): it["median"] for name, it in result["metrics"].items()}
        for result in results
    ]


def llama_cpp_rates(weights: Path, prompt: int, new: int) -> Any:
    return json_of(sys.executable, HERE / "llama_cpp_side.py", "measure", weights, prompt, new)


def seconds_to_first_token(artifact: Path, tokenizer: Path) -> list[float]:
    """Of aotload and then of torch's runner: from the spawn to the first byte on stdout."""
    job = [str(artifact), "--tokenizer-path", str(tokenizer)]
    job += ["--prompt", "Hello, my name is", "--max-new-tokens", "2"]
    read_rate(artifact)
    times = []
    for command in (
        [AOTLOAD, "generate", *job, "--temperature", "0"],
        [sys.executable, str(HERE / "torch_generate.py"), *job],
    ):
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            times.append(time.perf_counter() - started)
            complaint = process.communicate()[1]
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{complaint.decode()}")
    return times


def cold_start(artifact: Path) -> list[float]:
    """Seconds to a first token, and for a plain read of as many bytes as that needs."""
    plain_rate = read_rate(artifact, cold=True)
    evict(artifact)
    report = generate([AOTLOAD], artifact, LLAMA_3_PROMPT, 2)
    run = report["run"]
    needed = run["decode_bytes_per_second"] / run["decode_tokens_per_second"]
    return [report["load"]["seconds"] + run["first_token_seconds"], needed / plain_rate]


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    """A loop is pinned to each CPU, so that the scheduler cannot leave us one."""
    loops = []
    try:
        for cpu in os.sched_getaffinity(0):
            loops.append(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            os.sched_setaffinity(loops[-1].pid, {cpu})
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
