"""The page cache, and what a plain parallel read of a file achieves."""

import itertools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHUNK = 4 << 20


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_rate(
    path: Path, *, cold: bool = False, direct: bool = False, most_bytes: int = 1 << 62
) -> float:
    """Bytes a second, by as many readers as aotload has, each reusing one buffer."""
    readers = min(max(len(os.sched_getaffinity(0)), 4 if cold else 1), 12)
    if cold:
        evict(path)
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    size, offsets = min(path.stat().st_size, most_bytes), itertools.count(0, CHUNK)

    def read(_reader: int) -> None:
        with mmap.mmap(-1, CHUNK, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)  # as aotload's ring does
            while (offset := next(offsets)) < size:
                os.preadv(descriptor, [buffer], offset)

    started = time.perf_counter()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, range(readers)))
    os.close(descriptor)
    return size / (time.perf_counter() - started)
