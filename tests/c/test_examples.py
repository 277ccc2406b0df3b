"""The programs in examples/embed, built as a user would, against eager torch."""

import os
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from installation import DEMO, EXAMPLES, HERE, Installation, run

SOURCES = ["story.c", "dynamics.cpp", "forces.f90"]
EXPORTER = runpy.run_path(str(EXAMPLES / "export_potential.py"))
#: An unoptimized library loads too slowly for a thousand.
REPEATS = 1000 if "AOTLOAD_ARCHIVE" in os.environ else 10


def energy_and_forces(positions: torch.Tensor) -> tuple[float, torch.Tensor]:
    is_near = (torch.cdist(positions, positions) < EXPORTER["CUTOFF"]).fill_diagonal_(False)
    energy, forces = EXPORTER["Potential"]()(positions, is_near.nonzero())
    return energy.item(), forces


def dynamics(steps: int) -> list[float]:
    printed: list[float] = []
    positions = velocities = torch.zeros(0, 3, dtype=torch.float64)
    for step in range(steps):
        for atom in range(len(positions), 4 + step // 10):
            site = [1.1 * (atom % 2), 1.2 * (atom // 2 % 2), 1.3 * (atom // 4)]
            positions = torch.cat([positions, positions.new_tensor([site])])
            velocities = torch.cat([velocities, velocities.new_zeros(1, 3)])
        energy, forces = energy_and_forces(positions)
        velocities = velocities + 0.02 * forces
        positions = positions + 0.02 * velocities
        printed += [len(positions), energy]
    return printed + positions.flatten().tolist()


def three_atoms() -> list[float]:
    positions = torch.tensor([[0, 0, 0], [1.1, 0, 0], [0.3, 1.2, 0.4]], dtype=torch.float64)
    energy, forces = energy_and_forces(positions)
    assert forces.abs().max() > 0.1
    return [energy, *forces.flatten().tolist()]


def check(program: Path, potential: Path, steps: int = 100, repeats: int = 1) -> None:
    name = program.name.removesuffix("-sanitized")
    if name == "story":
        printed = run(program, DEMO, "Once upon a time", REPEATS=repeats)
        assert printed == ", a curious fox\n" * repeats
    else:
        arguments, expected = (
            ([steps], dynamics(steps)) if name == "dynamics" else ([], three_atoms())
        )
        found = list(map(float, run(program, potential, *arguments, REPEATS=repeats).split()))
        assert found == pytest.approx(expected * repeats, rel=0, abs=1e-11)
    assert "libtorch" not in run("ldd", program)


@pytest.mark.parametrize("source", SOURCES)
def test_through_pkg_config(installed: Installation, potential: Path, source: str) -> None:
    check(installed.compile(EXAMPLES / source), potential)


def test_through_cmake(installed: Installation, potential: Path, tmp_path: Path) -> None:
    project, build = shutil.copytree(EXAMPLES, tmp_path / "project"), tmp_path / "build"
    run("cmake", "-S", project, "-B", build, f"-DCMAKE_PREFIX_PATH={installed.prefix}")
    run("cmake", "--build", build, "--parallel", 2)
    for source in SOURCES:
        check(build / Path(source).stem, potential)
    assert "libaotload" not in run("ldd", build / "dynamics")


def test_loads_and_unloads_are_clean_under_address_sanitizer(
    installed: Installation, potential: Path
) -> None:
    repeat = installed.scratch / "repeat.o"
    run("gcc", "-c", HERE / "repeat.c", "-o", repeat)

    def build(source: str) -> Path:
        # The sanitizer looks for libstdc++ only as the program starts.
        flags = [repeat, "-fsanitize=address", "-Wl,--wrap=main,--no-as-needed", "-lstdc++"]
        return installed.compile(EXAMPLES / source, *flags, name=f"{Path(source).stem}-sanitized")

    for program in ThreadPoolExecutor(2).map(build, SOURCES):
        check(program, potential, steps=12, repeats=REPEATS)
