import os
import sys
from pathlib import Path

import pytest

from installation import EXAMPLES, ROOT, Installation, run


@pytest.fixture(scope="session")
def installed(tmp_path_factory: pytest.TempPathFactory) -> Installation:
    folder = tmp_path_factory.mktemp("installed")
    if archive := os.environ.get("AOTLOAD_ARCHIVE"):
        run("tar", "-xf", archive, "-C", folder)
    else:
        run(ROOT / "loader/c/install", folder / "first")
    [unpacked] = folder.iterdir()
    return Installation(unpacked.rename(folder / "moved"), tmp_path_factory.mktemp("programs"))


@pytest.fixture(scope="session")
def potential(tmp_path_factory: pytest.TempPathFactory) -> Path:
    package = tmp_path_factory.mktemp("exported") / "potential.pt2"
    run(sys.executable, EXAMPLES / "export_potential.py", package)
    return package
