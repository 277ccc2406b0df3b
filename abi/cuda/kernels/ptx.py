"""ptx.py [--check]: compiles the kernels in this folder to the PTX that aotload embeds.

With --check it writes nothing. It fails unless the PTX is what the source gives, and unless ptxas
takes it for every architecture with no registers spilled. Run it through `tests/kernels`.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
#: NVRTC 12.0 writes PTX that the oldest driver which aotload supports can read.
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]
ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


def installed(package: str, path: str) -> str:
    return str(metadata.distribution(package).locate_file(f"nvidia/{path}"))


def compile_to_ptx(source: Path) -> str:
    folder = installed("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc/lib")
    ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.12.0")
    nvrtc, program = ctypes.CDLL(f"{folder}/libnvrtc.so.12"), ctypes.c_void_p()

    def strings(*values: bytes) -> object:
        return (ctypes.c_char_p * len(values))(*values)

    def result(name: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value.decode()

    header = (strings((HERE / "common.cuh").read_bytes()), strings(b"common.cuh"))
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 1, *header)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), strings(*OPTIONS)) or result("ProgramLog"):
        sys.exit(result("ProgramLog"))
    # Comments and padding are a third of it.
    lines = (" ".join(line.partition("//")[0].split()) for line in result("PTX").splitlines())
    return "".join(f"{line}\n" for line in lines if line)


def assemble(ptx: Path, architecture: int) -> list[str]:
    """What is wrong with it."""
    ptxas = installed("nvidia-cuda-nvcc-cu12", "cuda_nvcc/bin/ptxas")
    with tempfile.NamedTemporaryFile() as cubin:
        command = [ptxas, "-v", f"-arch=sm_{architecture}", str(ptx), "-o", cubin.name]
        outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    usage = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    kernels = re.findall(usage, outcome.stderr)
    if outcome.returncode or not kernels:
        return [f"ptxas refuses {ptx.name} for sm_{architecture}: {outcome.stderr}"]
    return [
        f"{name} keeps {stack} bytes in memory and spills {spilled} for sm_{architecture}"
        for name, stack, spilled in kernels
        if int(stack) or int(spilled)
    ]


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    made = {it.with_suffix(".ptx"): compile_to_ptx(it) for it in sorted(HERE.glob("*.cu"))}
    if not sys.argv[1:]:
        for path, text in made.items():
            path.write_text(text)
        return
    problems = [f"{it.name} is out of date" for it, text in made.items() if it.read_text() != text]
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(assemble, it, each) for it in made for each in ARCHITECTURES]
    problems += [problem for job in jobs for problem in job.result()]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
