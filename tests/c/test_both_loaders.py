import importlib.metadata
from pathlib import Path

from installation import DEMO, HERE, Installation, run


def test_one_program_gets_the_same_from_torchs_loader_and_from_ours(
    installed: Installation, potential: Path
) -> None:
    torch = importlib.metadata.distribution("torch").locate_file("torch")
    flags = ["-std=c++20", "-isystem", f"{torch}/include", f"-L{torch}/lib"]
    flags += [f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    program = installed.compile(HERE / "both_loaders.cpp", *flags)
    # Under torch's loader, an artifact looks for libtorch.so itself.
    printed = run(program, potential, DEMO, LD_LIBRARY_PATH=f"{torch}/lib")
    print(printed)
    assert printed.count(" differs by ") == 4
