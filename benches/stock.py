"""Files that torch exported, beside torch's loader and the peak of the arithmetic."""

import contextlib
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from commands import AOTLOAD, PEAKS, ROOT, json_of
from measured_files import SMOL, by_script
from samples import Sample

MATMUL = "matmul-"


@contextlib.contextmanager
def timer(runtime: str) -> Iterator[Callable[[Path], Any]]:
    """Each runtime has a process of its own, which stays for all the models."""
    command = [sys.executable, str(ROOT / "benches/time_calls.py"), runtime]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def burst(file: Path) -> Any:
            assert it.stdin is not None and it.stdout is not None
            print(file, file=it.stdin, flush=True)
            return json.loads(it.stdout.readline() or sys.exit(f"{runtime} failed on {file}"))

        yield burst


def calls(folder: Path, rounds: int) -> Iterator[Sample]:
    from stock_models import EXAMPLES, MATMUL_SIZES  # It imports torch, which takes seconds.

    files = {name: by_script(folder / f"{name}.pt2", "stock_models.py", name) for name in EXAMPLES}
    with timer("aotload") as aotload, timer("torch") as torch:
        for name, file in (it for it in files.items() for _ in range(rounds)):
            ours = aotload(file)
            if name.startswith(MATMUL):
                peak = json_of(PEAKS, "arithmetic")[name.removeprefix(MATMUL)]
                rate = math.prod(MATMUL_SIZES) / ours["seconds"]
                yield Sample(name, "G multiply-adds/s", "the peak", rate / 1e9, peak / 1e9)
                continue
            theirs = torch(file)
            if ours["error"] > max(1e-5, 2 * theirs["error"]):
                sys.exit(f"{name}: aotload is {ours['error']:.1e} from eager torch's answer")
            yield Sample(name, "ms", "torch", 1e3 * ours["seconds"], 1e3 * theirs["seconds"])


def generation(folder: Path, rounds: int) -> Iterator[Sample]:
    flags = ["--prompt-tokens", 128, "--max-new-tokens", 48, "--samples", rounds, "--json"]
    for kind in ("bf16", "f32", "int4"):
        file = by_script(folder / f"stock-{kind}.so", "make_stock.py", SMOL, kind)
        sides = json_of(AOTLOAD, "bench", file, *flags, "--against-torch", sys.executable)
        for phase in ("prefill", "decode"):
            metrics = (it["metrics"][f"{phase}_tokens_per_second"] for it in sides["results"])
            for ours, theirs in zip(*(it["samples"] for it in metrics), strict=True):
                yield Sample(f"SmolLM2 in {kind}, {phase}", "tokens/s", "torch", ours, theirs)


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    yield from calls(folder, rounds)
    yield from generation(folder, rounds)
