"""Loads a language model's .pt2 from Python with torch's loader and with ours, and compares."""

import argparse
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

from commands import spread
from storage import read_rate

LOADERS = ("torch", "aotload with torch", "aotload with NumPy")
PROMPT = [1, 2, 3, 4]
MIB = 1 << 20


def facts(file: str, process: object = "self") -> dict[str, int]:
    """The numbers in /proc/PROCESS/FILE."""
    lines = map(str.split, Path(f"/proc/{process}/{file}").read_text().splitlines())
    return {it[0].rstrip(":"): int(it[1]) for it in lines if len(it) > 1 and it[1].isdigit()}


def private_mib(process: object = "self") -> float:
    status = facts("status", process)
    return (status.get("RssAnon", 0) + status.get("RssShmem", 0)) / 1024


def job(loader: str, artifact: str) -> dict[str, float]:
    """In a process of its own, so the imports count."""
    started = time.perf_counter()
    # NumPy's bf16 is from ml_dtypes, which the first call would otherwise import.
    names = ["ml_dtypes", "numpy"] if "NumPy" in loader else ["torch"]
    arrays = [importlib.import_module(name) for name in names][-1]
    if loader == "torch":
        from torch._inductor import aoti_load_package as load
    else:
        from aotload import load  # type: ignore[assignment]
    imported = time.perf_counter()
    model = load(artifact)
    loaded = time.perf_counter()
    inputs = [arrays.asarray(it, dtype=arrays.int32) for it in ([PROMPT], range(len(PROMPT)))]
    token = int(model(*inputs)[0, -1].argmax())
    answered = time.perf_counter()
    del model
    return {
        "Imports, s": imported - started,
        "Load, s": loaded - imported,
        "First call, s": answered - loaded,
        "Written, MiB": facts("io")["wchar"] / MIB,
        "Resident peak, MiB": facts("status")["VmHWM"] / 1024,
        "Resident once it is dropped, MiB": facts("status")["VmRSS"] / 1024,
        "Next token": token,
    }


def measure(loader: str, artifact: Path) -> dict[str, float]:
    read_rate(artifact)
    command, peak = [sys.executable, __file__, str(artifact), "--job", loader], 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, private_mib(process.pid))
            time.sleep(0.01)
        if process.returncode:
            sys.exit(f"{loader} ended with status {process.returncode}")
        return {"Private peak, MiB": peak, **json.loads(process.communicate()[0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", choices=LOADERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(job(arguments.job, str(arguments.artifact))))
        return
    rounds = [[measure(it, arguments.artifact) for it in LOADERS] for _ in range(arguments.rounds)]
    print(f"| | {' | '.join(LOADERS)} |\n" + "|---" * (len(LOADERS) + 1) + "|")
    for figure in rounds[0][0]:
        digits = 2 if figure.endswith(", s") else 0
        cells = [spread([it[figure] for it in runs], digits) for runs in zip(*rounds, strict=True)]
        print(f"| {figure} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
