"""Models in less memory than their weights, beside the storage's bound and a plain mapping."""

import json
import mmap
import os
import re
import subprocess
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from commands import AOTLOAD, ROOT, generate
from measured_files import by_script, package_of
from samples import Sample
from storage import evict, read_rate

GIB = 1 << 30


def available() -> int:
    return 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])


@contextmanager
def leaving(size: int) -> Iterator[None]:
    """Holds all other memory of the machine."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    held = []
    while (excess := available() - size) > 16 << 20:
        held.append(mmap.mmap(-1, excess, flags=flags))
    try:
        yield
    finally:
        for block in held:
            block.close()


def storage_rate(file: Path) -> float:
    return read_rate(file, cold=True, direct=True, most_bytes=4 * GIB)


def decoded(file: Path, tokens: int, *flags: str) -> Any:
    return generate([AOTLOAD], file, "1,2,3", tokens, "--seed", "1", *flags)["run"]


def dense(folder: Path, rounds: int) -> Iterator[Sample]:
    file = by_script(folder / "8b.pt2", "make_8b_shape.py")
    arithmetic = 1 / decoded(file, 6)["decode_tokens_per_second"]
    evict(file)
    for name, budget in [("11 GiB available", 11 * GIB), ("--memory 2GiB", 2 * GIB)] * rounds:
        is_stated, rate = name.startswith("--"), storage_rate(file)
        with leaving(available() if is_stated else budget):
            run = decoded(file, 6, *name.split() * is_stated)
        read, lacking = run["decode_storage"]["read_bytes"], file.stat().st_size - budget
        work, seconds = f"16 GB shape, {name}", 1 / run["decode_tokens_per_second"]
        yield Sample(f"{work}: a token reads", "GB", "what does not fit", read / 1e9, lacking / 1e9)
        bound = max(read / rate, arithmetic)
        yield Sample(f"{work}: a token takes", "s", "reading or arithmetic", seconds, bound)
        peak = run["peak_host_bytes"]
        yield Sample(f"{work}: resident peak", "GiB", "the budget", peak / GIB, budget / GIB)


def best_hit_rate(choices: list[list[int]], room: int, first_counted: int) -> float:
    """Belady's: of the cached experts and the new ones, it keeps those that are needed soonest."""
    uses = defaultdict[int, deque[int]](deque)
    for at, chosen in enumerate(choices):
        for expert in chosen:
            uses[expert].append(at)
    cached, hits = set[int](), 0
    for at, chosen in enumerate(choices):
        hits += len(cached.intersection(chosen)) * (at >= first_counted)
        for expert in chosen:
            uses[expert].popleft()
        coming = [it for it in cached.union(chosen) if uses[it]]
        cached = set(sorted(coming, key=lambda it: uses[it][0])[:room])
    return hits / sum(map(len, choices[first_counted:]))


def continued(file: Path, *flags: str) -> tuple[Any, str]:
    """The run's report, and its trace, for 200 tokens that follow the start of our guide."""
    prompt = (ROOT / "docs/guide.md").read_text()[:1000]
    job = ["--prompt", prompt, "--ignore-eos", "--seed", "1", "--temperature", "0.7", "--json"]
    command = [
        AOTLOAD,
        "generate",
        str(file),
        *job,
        "--kv-memory=32MiB",
        "--no-speculation",
        *flags,
    ]
    environment = os.environ | {"AOTLOAD_TRACE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return json.loads(done.stdout)["run"], done.stderr


def real_experts(folder: Path, rounds: int) -> Iterator[Sample]:
    file = package_of(folder, "granite", "int8")
    for name, share in [("half", 2), ("a quarter", 4)] * rounds:
        read_rate(file)
        whole, _ = continued(file)
        run, trace = continued(file, "--memory", str(file.stat().st_size // share))
        work = f"Granite 1B in {name} of its size"
        for phase in ("prefill", "decode"):
            ours, theirs = (it[f"{phase}_tokens_per_second"] for it in (run, whole))
            yield Sample(f"{work}: {phase}", "tokens/s", "in memory", ours, theirs)
        visits = re.findall(r"experts (\[.*\]), with room for (\d+)", trace)
        choices = [json.loads(chosen) for chosen, _ in visits]
        # A token's router chooses 8, and a prompt's chooses more.
        decoding = max(at for at, chosen in enumerate(choices) if len(chosen) > 8) + 1
        best = best_hit_rate(choices, int(visits[-1][1]), decoding)
        rate = run["decode_storage"]["expert_hit_rate"]
        yield Sample(work, "hits/100", "the best cache", 100 * rate, 100 * best)


def large_experts(folder: Path, rounds: int) -> Iterator[Sample]:
    file = by_script(folder / "30b.pt2", "make_int4_shape.py")
    prompt = ",".join(str(at * 251) for at in range(512))
    decoded(file, 1, "--memory", "6GiB")  # the first call compares the checksum
    for _ in range(rounds):
        rate, runs = storage_rate(file), []
        for flags in (["--memory", "6GiB"], ["--load-mode", "mmap"]):
            evict(file)
            with leaving(available() if "6GiB" in flags else 6 * GIB):
                runs.append(generate([AOTLOAD], file, prompt, 24, "--seed", "1", *flags)["run"])
        for phase, tokens in (("prefill", 512), ("decode", 1)):
            ours, mapped = (it[f"{phase}_tokens_per_second"] for it in runs)
            work = f"30B experts in 6 GiB: {phase}"
            yield Sample(work, "tokens/s", "a plain mapping", ours, mapped)
            bound = tokens * rate / runs[0][f"{phase}_storage"]["read_bytes"]
            yield Sample(work, "tokens/s", "the storage's bound", ours, bound)


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    for part in (dense, real_experts, large_experts):
        yield from part(folder, rounds)
