"""Loading from Python, beside torch's loader on the unzipped package, its fastest way."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from measured_files import by_script
from samples import Sample
from storage import evict, read_rate


def private_mib(process: int) -> float:
    lines = map(str.split, Path(f"/proc/{process}/status").read_text().splitlines())
    return sum(int(it[1]) for it in lines if it[0] in ("RssAnon:", "RssShmem:")) / 1024


def load_and_call(loader: str, artifact: str) -> dict[str, float]:
    import torch

    if loader == "torch":
        from torch._inductor import aoti_load_package as load
    else:
        from aotload import load  # type: ignore[assignment]
    started = time.perf_counter()
    model = load(artifact)
    loaded = time.perf_counter()
    inputs = [torch.tensor(it, dtype=torch.int32) for it in ([[1, 2, 3, 4]], [0, 1, 2, 3])]
    token = int(model(*inputs)[0, -1].argmax())
    return {"load": loaded - started, "answer": time.perf_counter() - started, "token": token}


def measure(loader: str, unzipped: Path) -> dict[str, float]:
    """In a process of its own, with as much of the files cached as there is room for."""
    for library in unzipped.rglob("*.so"):
        read_rate(library)
    command, peak = [sys.executable, __file__, loader, str(unzipped)], 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, private_mib(process.pid))
            time.sleep(0.01)
        if process.returncode:
            sys.exit(f"{loader} ended with status {process.returncode}")
        return {"peak": peak, **json.loads(process.communicate()[0])}


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    rows = {
        "load": ("Load", "s"),
        "answer": ("Load and first call", "s"),
        "peak": ("Peak of private memory", "MiB"),
    }
    for size, name, flags in (("1.6 GB", "tenth.pt2", ["--tenth"]), ("16 GB", "8b.pt2", [])):
        package = by_script(folder / name, "make_8b_shape.py", *flags)
        with tempfile.TemporaryDirectory(dir=folder) as unzipped, ZipFile(package) as archive:
            archive.extractall(unzipped)
            evict(package)
            (top,) = Path(unzipped).iterdir()
            for _ in range(rounds):
                ours, theirs = measure("aotload", top), measure("torch", top)
                if ours["token"] != theirs["token"]:
                    sys.exit("the two loaders give different tokens")
                for key, (work, unit) in rows.items():
                    yield Sample(f"{work}, {size}", unit, "torch", ours[key], theirs[key])


if __name__ == "__main__":
    print(json.dumps(load_and_call(*sys.argv[1:])))
