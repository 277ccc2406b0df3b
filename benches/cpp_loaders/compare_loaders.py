"""Compares C++ programs on torch's loader and on ours: start-up time, memory and installed size."""

import argparse
import importlib.metadata
import re
import statistics
import subprocess
import time
from pathlib import Path

SOURCE = Path(__file__).with_name("first_call.cpp")


def build(side: str, prefix: Path, folder: Path) -> Path:
    torch = importlib.metadata.distribution("torch").locate_file("torch")
    program = folder / side.lower()
    command = ["g++", "-std=c++20", "-O1", f"-D{side}", str(SOURCE), "-o", str(program)]
    if "TORCH" in side:
        command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        command += ["-ltorch_cpu", "-lc10"]
    if "AOTLOAD" in side:
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        command += ["-laotload"]
    if not program.exists():
        subprocess.run(command, check=True)
    return program


def measure(program: Path, potential: Path) -> dict[str, float]:
    start = time.monotonic_ns()
    environment = {"LD_LIBRARY_PATH": str(program.parent)}
    printed = subprocess.check_output([program, potential], text=True, env=environment)
    fields = dict(re.findall(r"^(\w+):\s+(\S+)", printed, re.MULTILINE))
    return {
        "energy": float(fields["Energy"]),
        "start to first result, ms": (int(fields["Now"]) - start) / 1e6,
        "peak resident, MiB": int(fields["VmHWM"]) / 1024,
        "private, MiB": (int(fields["RssAnon"]) + int(fields["RssShmem"])) / 1024,
    }


def library_bytes(program: Path) -> int:
    """Of those that it loads at its start, apart from the system's."""
    paths = re.findall(r"=> (/.*) \(", subprocess.check_output(["ldd", program], text=True))
    return sum(Path(it).stat().st_size for it in paths if not it.startswith(("/lib", "/usr/lib")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where the C library is installed")
    parser.add_argument("potential", type=Path, help="from examples/embed/export_potential.py")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the programs")
    parser.add_argument("--runs", type=int, default=15)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    sides = ["TORCH", "AOTLOAD_WITH_TORCH", "AOTLOAD"]
    programs = [build(side, given.prefix.resolve(), given.folder.resolve()) for side in sides]
    # The artifact names libtorch.so, which has no code. That of a CUDA build would load CUDA too.
    empty = ["gcc", "-shared", "-xc", "/dev/null", "-o", given.folder / "libtorch.so"]
    subprocess.run(empty, check=True)
    # The first round only warms the page cache.
    rounds = [[measure(it, given.potential) for it in programs] for _ in range(given.runs + 1)][1:]
    for program, runs in zip(programs, zip(*rounds, strict=True), strict=True):
        print(f"{program.name}: {library_bytes(program) / 2**20:.1f} MiB of libraries")
        for name in runs[0]:
            values = [run[name] for run in runs]
            middle = statistics.median(values)
            print(f"  {name}: {middle:.5g} ({min(values):.5g} to {max(values):.5g})")


if __name__ == "__main__":
    main()
