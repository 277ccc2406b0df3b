"""The file that an export writes, which appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import ExportError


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
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not is_named:  # with a folder's descriptor, Python follows the link
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        draft.replace(output.resolve())
    finally:
        draft.unlink(missing_ok=True)
