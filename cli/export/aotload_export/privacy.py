"""Keeps the exporting machine's folders, which name its user, out of a package."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

import torch


def own_folders() -> list[Path]:
    """Those that the compiler's commands and its messages mention."""
    folders = [Path.home(), Path(sys.prefix), Path(sys.base_prefix), Path(torch.__file__).parent]
    return [*folders, *(it.resolve() for it in folders)]


def without_folders(data: bytes, folders: Iterable[Path]) -> bytes:
    """No byte moves, so a library still works."""
    for folder in sorted(set(map(bytes, folders)) - {b"/"}, key=len, reverse=True):
        whole_name = re.escape(folder) + rb"(?![\w.-])"
        data = re.sub(whole_name, b"/".ljust(len(folder), b"_"), data)
    return data
