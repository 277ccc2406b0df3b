"""Passes options as names and texts, which the native module reads as it reads those of C."""

import os
from typing import Any


def named(**options: Any) -> list[tuple[str, str]]:
    """None is left out, and a list has several values."""
    return [
        (name, _text(value))
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
    ]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)
