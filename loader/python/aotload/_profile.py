"""Where the time of a model's calls has gone."""

import json
import os
import pathlib
from dataclasses import dataclass, field
from typing import Literal

from aotload._errors import InputError


@dataclass(frozen=True, kw_only=True)
class ProfileLine:
    """All the runs of one generated kernel, or of one operator with one set of shapes."""

    kind: Literal["operator", "kernel", "waiting", "other"]
    name: str
    shapes: list[list[int]]
    count: int
    seconds: float
    multiply_adds: int
    """0 unless it is a matmul, a convolution or attention."""
    weight_bytes: int
    """What those have read of their weights, or of their second operand."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What `take_profile` gives. It prints as a table."""

    calls: int
    seconds: float
    lines: list[ProfileLine]
    """The longest first."""
    _table: str = field(repr=False)
    _trace: bytes = field(repr=False)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that Perfetto opens."""
        pathlib.Path(path).write_bytes(self._trace)

    def __str__(self) -> str:
        return self._table


def profile_from(parts: tuple[str, str, bytes] | None) -> Profile:
    if parts is None:
        raise InputError("only a model that was loaded with profile=True has a profile")
    fields = json.loads(parts[0])
    fields["lines"] = [ProfileLine(**it) for it in fields["lines"]]
    return Profile(**fields, _table=parts[1], _trace=parts[2])
