"""Ordinary models with default export settings, beside torch's loader and ONNX Runtime."""

import contextlib
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import measurements as measure
from measurements import HERE, Row, Sample, make
from stock_models import EXAMPLES, MATMUL_SIZES

WITH_ONNX = ("MiniLM-1x16", "MiniLM-8x128")
MATMUL = "matmul-"


def make_files(folder: Path) -> None:
    for name in EXAMPLES:
        for suffix in (".pt2", ".onnx") if name in WITH_ONNX else (".pt2",):
            make(folder / f"{name}{suffix}", sys.executable, HERE / "stock_models.py", name)


@contextlib.contextmanager
def timer(runtime: str) -> Iterator[Callable[[Path], Any]]:
    """Each runtime has a process of its own, which stays for all the models."""
    command = [sys.executable, str(HERE / "time_calls.py"), runtime]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def burst(file: Path) -> Any:
            assert it.stdin is not None and it.stdout is not None
            print(file, file=it.stdin, flush=True)
            return json.loads(it.stdout.readline() or sys.exit(f"{runtime} failed on {file}"))

        yield burst


def samples(folder: Path, turns: int, *, with_onnx: bool) -> Iterator[Sample]:
    with timer("aotload") as aotload, timer("torch") as torch, timer("onnxruntime") as onnx:
        for name in EXAMPLES:
            print(name, file=sys.stderr)
            file = folder / f"{name}.pt2"
            for _ in range(turns):
                ours = aotload(file)
                if name.startswith(MATMUL):
                    peak = measure.arithmetic_peaks()[name.removeprefix(MATMUL)]
                    rate = math.prod(MATMUL_SIZES) / ours["seconds"]
                    yield Row(name, "G multiply-adds/s", "peak"), rate / 1e9, peak / 1e9
                    continue
                peers = {"torch": torch(file)}
                if ours["error"] > max(1e-5, 2 * peers["torch"]["error"]):
                    sys.exit(f"{name}: aotload is {ours['error']:.1e} from eager torch's answer")
                if with_onnx and name in WITH_ONNX:
                    peers["ONNX Runtime"] = onnx(file.with_suffix(".onnx"))
                for peer, theirs in peers.items():
                    yield Row(name, "ms", peer), 1e3 * ours["seconds"], 1e3 * theirs["seconds"]
