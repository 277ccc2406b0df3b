"""Runs each case of the `*_cases.hpp` files under AddressSanitizer, and a host of plugins."""

import importlib.metadata
import re
from pathlib import Path

import pytest

from installation import DEMO, FIXTURES, HERE, ROOT, Installation, run

SOURCES = "".join(it.read_text() for it in sorted(HERE.glob("*_cases.hpp")))


@pytest.fixture(scope="module")
def cases(installed: Installation) -> Path:
    dlpack = importlib.metadata.distribution("torch").locate_file("torch/include")
    flags = ["-fsanitize=address", "-fopenmp", "-isystem", dlpack]
    return installed.compile(HERE / "cases.cpp", *flags)


@pytest.mark.parametrize("name", re.findall(r"^CASE\((\w+)\)", SOURCES, re.MULTILINE))
def test_case(cases: Path, name: str) -> None:
    simulator = [ROOT / "tests/simgpu/run", "--kernels", "skip", "--"]
    run(*(simulator if name.startswith("gpu_") else []), cases, FIXTURES, name)


@pytest.mark.parametrize("kind", ["shared", "static"])
def test_it_survives_dlclose(installed: Installation, kind: str) -> None:
    host, lib = installed.scratch / "plugin_host", installed.prefix / "lib"
    run(
        "gcc",
        HERE / "plugin_host.c",
        "-o",
        host,
        *installed.pkg_config("--cflags"),
        "-ldl",
        "-pthread",
    )
    library = lib / "libaotload.so"
    if kind == "static":
        library = installed.scratch / "plugin.so"
        archive = ["-Wl,--whole-archive", lib / "libaotload.a", "-Wl,--no-whole-archive"]
        others = [it for it in installed.pkg_config("--static", "--libs") if it != "-laotload"]
        run("gcc", "-shared", "-Wl,-z,defs", "-o", library, *archive, *others)
    run(host, library, DEMO)
