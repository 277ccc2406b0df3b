"""The file that an export writes, which appears whole or not at all."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from .errors import ExportError


class _SparseFile(io.BufferedWriter):
    """An empty KV cache takes no room on the disk."""

    def write(self, data: Any) -> int:
        if len(data) < 1 << 16 or np.frombuffer(data, np.uint8).any():
            return super().write(data)
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


@contextlib.contextmanager
def replacing(output: Path) -> Iterator[IO[bytes]]:
    """It is renamed into place, so a process that has the old file loaded keeps its weights."""
    if output.exists() and not output.is_file():
        raise ExportError(f"{output} is not a file")
    if not (folder := output.resolve().parent).is_dir():
        raise ExportError(f"the folder {output.parent} does not exist")
    draft = folder / f".{output.name}.{os.getpid()}.partial"
    try:
        # Not even killing the process leaves a file that has no name.
        descriptor, is_named = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except OSError:
        descriptor, is_named = os.open(draft, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o666), True
    try:
        with _SparseFile(io.FileIO(descriptor, "w")) as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not is_named:  # with a folder's descriptor, Python follows the link
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        draft.replace(output.resolve())
    finally:
        draft.unlink(missing_ok=True)
