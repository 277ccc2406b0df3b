"""Checks and measures aotload on a real GPU, beside torch. The parts are independent.

tokens: exports small models, and checks our tokens against torch's runner (5 minutes at most).
libtorch: the same for an export with default attention, run through libtorch (4 at most).
python: calls the wheel in target/wheels with torch's tensors, on a busy stream (1 at most).
load:   loads the 16 GB shape with 24 GB of the card free, beside torch's loader (under 10).
decode: its decoding speed, and its tokens, beside torch's runner (under 10).
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from commands import AOTLOAD, ROOT, spread
from machine import TORCH_SIDE, Machine, Outcome, StepError
from storage import evict, read_rate

PROMPT = [1, 906, 11, 856, 836, 374]
GIB = 1 << 30


def verdict(what: str, *, met: bool, machine: Machine | None = None) -> bool:
    """`machine` is given for a target of speed, on which a rehearsal has no say."""
    if machine and machine.rehearsal:
        print(f"SIMULATED, NOT JUDGED: {what}")
        return True
    print(f"{'ok' if met else 'MISSED'}: {what}")
    return met


def check_tokens(machine: Machine, artifact: Path, ours: list[int]) -> bool:
    step = "judge_eagerly" if machine.rehearsal else "judge_by_runner"
    found = machine.torch(step, artifact, json.dumps(PROMPT), json.dumps(ours)).result
    allowed = 12 if artifact.name.startswith("f32") else 3
    return verdict(
        f"{artifact.name}: {found['agreed']} of {found['steps']} tokens are torch's, and the rest"
        f" within {found['widest_gap']:.1f} epsilons of its best (at most {allowed})",
        met=found["widest_gap"] <= allowed,
    )


def export(machine: Machine, artifact: Path) -> None:
    kernels = artifact.with_suffix(".kernels.json")
    machine.measure(machine.python(TORCH_SIDE, "export", artifact, kernels=kernels), {})


def tokens(machine: Machine) -> bool:
    artifacts = [machine.folder / name for name in ("f32-dynamic.pt2", "bf16-static.so")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(export, machine), artifacts))
    passed, count = True, 6 if machine.rehearsal else 100
    for artifact in artifacts:
        kernels = str(artifact.with_suffix(".kernels.json"))
        modes = [("mmap", "4MiB"), ("read", "8KiB"), ("auto", "4MiB")]
        flags = [("--load-mode", mode, "--chunk-size", size) for mode, size in modes]
        runs = [machine.generate(artifact, PROMPT, count, *it, kernels=kernels) for it in flags]
        ours = [run.result["tokens"] for run in runs]
        print("aotload ran on", json.dumps(runs[0].result["load"]["gpu"]))
        same = ours.count(ours[0]) == len(ours)
        passed &= verdict(f"{artifact.name}: every load mode gives the same tokens", met=same)
        passed &= check_tokens(machine, artifact, ours[0])
    return passed


def libtorch(machine: Machine) -> bool:
    artifact, flags = machine.folder / "bf16-default-attention.pt2", ("--libtorch", sys.prefix)
    export(machine, artifact)
    if machine.rehearsal:
        print("NOT REHEARSED: running it, which needs libtorch's own kernels")
        command = [machine.aotload, "inspect", str(artifact), "--json", *flags]
        report = machine.measure(command, {}).result
        what = f"{artifact.name} needs {', '.join(report['unsupported_imports'])}"
        return verdict(f"{what}, and libtorch has that", met=report["libtorch"] is not None)
    report = machine.generate(artifact, PROMPT, 100, *flags).result
    what = f"{artifact.name} ran on {report['backend']}"
    is_libtorch = verdict(what, met=report["backend"] == "libtorch")
    return check_tokens(machine, artifact, report["tokens"]) and is_libtorch


def python(machine: Machine) -> bool:
    wheels, unpacked = sorted(ROOT.glob("target/wheels/aotload-*.whl")), machine.folder / "wheel"
    if not wheels:
        raise StepError("target/wheels has no wheel; docs/python.md says how to build it")
    shutil.unpack_archive(wheels[-1], unpacked, "zip")
    if machine.rehearsal:
        print("NOT REHEARSED: calling it, which needs torch's own kernels")
        return True
    path = os.pathsep.join([str(unpacked), os.environ["PYTHONPATH"]])
    artifact = ROOT / "fixtures/cuda/2.11-only-cublas.so"
    error = machine.torch("call_on_a_busy_stream", artifact, PYTHONPATH=path).result
    return verdict(f"a product is within {error:.1e} of torch's (at most 1e-3)", met=error <= 1e-3)


def large_artifact(machine: Machine) -> Path:
    artifact = machine.folder / ("tenth.pt2" if machine.rehearsal else "8b.pt2")
    if not artifact.exists():
        flags = ["--device", "cuda", *(["--tenth"] if machine.rehearsal else [])]
        made = machine.measure(
            machine.python(ROOT / "benches/make_8b_shape.py", artifact, *flags), {}
        )
        print(
            f"made {artifact.name}, {artifact.stat().st_size / 1e9:.1f} GB, in {made.seconds:.0f} s"
        )
    return artifact


def print_load(loader: str, cache: str, seconds: float, outcome: Outcome) -> None:
    times = f"{seconds:.2f} | {outcome.seconds:.2f}"
    peaks = f"{outcome.host_bytes / GIB:.2f} | {outcome.device_bytes / GIB:.2f}"
    print(f"| {loader} | {cache} | {times} | {peaks} |")


def load_with_torch(machine: Machine, artifact: Path, *, has_pinned_ring: bool) -> None:
    def row(loader: str, path: Path, cache: str, **environment: str) -> None:
        (evict if cache == "cold" else read_rate)(path)
        outcome = machine.torch("load", path, **environment)
        print_load(loader, cache, outcome.result, outcome)

    row("torch, package", artifact, "warm")
    with tempfile.TemporaryDirectory(dir=machine.folder) as folder, ZipFile(artifact) as package:
        for member in package.infolist():
            target = Path(folder) / Path(member.filename).name
            if target.suffix in (".so", ".cubin"):
                with package.open(member) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy, 1 << 24)
        (library,) = Path(folder).glob("*.so")
        ring = {"AOTI_COPY_USE_PINNED_ASYNC": "1", "AOTI_COPY_STAGE_CPU_THREADS": "8"}
        for cache in ("warm", "cold"):
            row("torch, extracted", library, cache)
            if has_pinned_ring:
                row("torch, extracted, pinned ring", library, cache, **ring)


def cold_rate(artifact: Path) -> float:
    """The better of the two ways to read, where the file system has both."""
    rates = [read_rate(artifact, cold=True)]
    with contextlib.suppress(OSError):
        rates.append(read_rate(artifact, cold=True, direct=True))
    return max(rates)


def load(machine: Machine) -> bool:
    artifact, facts = large_artifact(machine), describe(machine)
    read_rate(artifact)
    storage = {"warm": read_rate(artifact)}
    by_auto: dict[str, float] = {}
    columns = "Loader | Cache | Load, s | Process, s | Host peak, GiB | Device peak, GiB"
    print(f"| {columns} |\n" + "|---" * 6 + "|")
    with machine.card_held_to_24_gb():
        cases = [("warm", "auto"), ("warm", "mmap"), ("cold", "auto"), ("cold", "read")]
        for cache, mode in cases:
            if cache == "cold":
                evict(artifact)
            outcome = machine.generate(artifact, PROMPT, 0, "--load-mode", mode)
            report = outcome.result["load"]
            rate = report["gpu"]["upload_bytes"] / report["gpu"]["upload_seconds"]
            loader = f"aotload, {mode} ({report['mode']} at {rate / 1e9:.1f} GB/s)"
            print_load(loader, cache, report["seconds"], outcome)
            by_auto.setdefault(cache, rate)
        storage["cold"] = cold_rate(artifact)
        passed = True
        for cache, rate in by_auto.items():
            share = rate / min(storage[cache], facts["bus_rate"])
            limits = f"storage {storage[cache] / 1e9:.1f}, bus {facts['bus_rate'] / 1e9:.1f} GB/s"
            what = f"{cache}, auto streams at {share:.0%} of the slower of {limits} (at least 90%)"
            passed &= verdict(what, met=share >= 0.9, machine=machine)
        load_with_torch(machine, artifact, has_pinned_ring=facts["has_pinned_ring"])
    return passed


def decode(machine: Machine) -> bool:
    artifact, ours, theirs = large_artifact(machine), [], []
    with machine.card_held_to_24_gb():
        if machine.rehearsal:
            count = len(machine.generate(artifact, PROMPT, 3).result["tokens"])
            print("NOT REHEARSED: torch's runner, which needs real kernels")
            return verdict(f"aotload decoded {count} tokens, with kernels skipped", met=count == 3)
        for _ in range(3):
            report = machine.generate(artifact, PROMPT, 200).result
            ours.append(report["run"]["decode_tokens_per_second"])
            theirs.append(machine.torch("decode", artifact, json.dumps(PROMPT), 200).result)
        what = f"decode, tokens/s: aotload {spread(ours, 1)}, torch {spread(theirs, 1)}"
        fast = verdict(what, met=statistics.median(ours) >= statistics.median(theirs))
        return check_tokens(machine, artifact, report["tokens"]) and fast


@functools.cache
def describe(machine: Machine) -> Any:
    return machine.torch("describe").result


# With the seconds that each may take.
PARTS: dict[str, tuple[Callable[[Machine], bool], int]] = {
    "tokens": (tokens, 300),
    "libtorch": (libtorch, 240),
    "python": (python, 60),
    "load": (load, 570),
    "decode": (decode, 570),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all in that order")
    parser.add_argument("--aotload", default=AOTLOAD, help="the binary")
    default_folder = Path(os.environ.get("TMPDIR", "/var/tmp")) / "aotload-real-gpu"
    parser.add_argument("--folder", type=Path, default=default_folder, help="needs 50 GB; is kept")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the simulator, at a tenth the size"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if shutil.which(arguments.aotload) is None:
        parser.error(f"{arguments.aotload} is no program; build it with cargo build --release")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    passed = True
    for name in arguments.parts or PARTS:
        part, seconds = PARTS[name]
        folder, rehearsal = arguments.folder.resolve(), arguments.rehearse
        machine = Machine(arguments.aotload, folder, rehearsal=rehearsal, seconds=seconds)
        try:
            facts = describe(machine)
            print(f"\n## {name}: {facts['card']}, torch {facts['torch']}\n")
            passed &= part(machine)
        except StepError as error:
            print(f"FAILED: {error}")
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
