"""The work on files that needs no GPU."""

import contextlib
import shutil
from pathlib import Path
from zipfile import ZipFile

from safetensors import safe_open

from child import call_one_of
from storage import evict, read_rate

#: Enough to tell the storage's rate, which may be slow.
COLD_SAMPLE_BYTES = 4 << 30


def cached_rate(artifact: str) -> float:
    """The first pass fills the cache."""
    read_rate(Path(artifact))
    return read_rate(Path(artifact))


def cold_rate(artifact: str) -> float:
    """The better of the two ways to read. It leaves the file out of the cache."""
    path = Path(artifact)
    rates = [read_rate(path, cold=True, most_bytes=COLD_SAMPLE_BYTES)]
    with contextlib.suppress(OSError):
        rates.append(read_rate(path, cold=True, direct=True, most_bytes=COLD_SAMPLE_BYTES))
    evict(path)
    return max(rates)


def unzip(artifact: str, library: str) -> None:
    """The package's library, with its cubins beside it."""
    target = Path(library)
    target.parent.mkdir(exist_ok=True)
    draft = target.with_suffix(".part")
    with ZipFile(artifact) as package:
        for name in (it for it in package.namelist() if it.endswith((".so", ".cubin"))):
            path = draft if name.endswith(".so") else target.with_name(Path(name).name)
            with package.open(name) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 24)
    draft.replace(target)


def greedy_answer(artifact: str, suffix: str = "") -> list[list[int]]:
    """A fixture's prompt, and the tokens that torch gave after it."""
    with safe_open(Path(artifact).with_suffix(".answers.safetensors"), "numpy") as answers:
        return [answers.get_tensor(name + suffix).tolist() for name in ("prompt", "greedy")]


if __name__ == "__main__":
    call_one_of(cached_rate, cold_rate, unzip, greedy_answer)
