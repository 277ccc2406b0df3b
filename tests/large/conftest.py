import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def folder() -> Path:
    return Path(os.environ["AOTLOAD_LARGE"])
