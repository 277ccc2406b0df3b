"""Stands in for a CUDA toolkit with what pip has installed beside torch. It imports no torch."""

import ctypes
from importlib import util
from pathlib import Path

from .errors import ExportError

#: torch 2.11's wheels lack this header. It picks between the host's and the GPU's code in functions
#: that no artifact's host code calls, and one that did would not link.
_NV_TARGET = """\
[[noreturn]] void aotload_has_no_nv_target();
#define NV_IF_TARGET(...) aotload_has_no_nv_target();
#define NV_IF_ELSE_TARGET(...) aotload_has_no_nv_target();
"""


def assemble_headers(home: Path) -> None:
    """The runtime's own come first, and Triton has the folder crt/ that those include."""
    (include := home / "include").mkdir(parents=True)
    folders = [
        *_in_wheel("nvidia", "cu[0-9]*/include"),
        *_in_wheel("nvidia", "cuda_runtime/include"),
    ]
    for folder in [*folders, *_in_wheel("triton", "backends/nvidia/include")]:
        for header in folder.iterdir():
            if not (include / header.name).exists():
                (include / header.name).symlink_to(header)
    if not (include / "crt").exists() or not (include / "cuda_runtime.h").exists():
        raise ExportError("this torch came without CUDA's headers; set CUDA_HOME to a toolkit")
    if not (include / "nv").exists():
        (include / "nv").mkdir()
        (include / "nv/target").write_text(_NV_TARGET)


def link_driver(home: Path) -> None:
    """The linker looks for libcuda.so, and a driver may have only libcuda.so.1."""
    ctypes.CDLL("libcuda.so.1")
    mapped = (it.split(maxsplit=5)[-1] for it in Path("/proc/self/maps").read_text().splitlines())
    (home / "lib64").mkdir()
    (home / "lib64/libcuda.so").symlink_to(next(it for it in mapped if "/libcuda.so" in it))


def _in_wheel(package: str, pattern: str) -> list[Path]:
    spec = util.find_spec(package)
    roots = (spec and spec.submodule_search_locations) or []
    return [folder for root in roots for folder in Path(root).glob(pattern)]
