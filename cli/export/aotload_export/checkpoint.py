"""Reads a model from a Hugging Face name or folder, a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .config import parse_config
from .errors import ExportError

#: Few enough that quantizing them in f32 takes little memory.
PIECE_ELEMENTS = 1 << 22


def locate(model: str, patterns: list[str]) -> Path:
    """The folder of `model`. Of a name on the hub, the files that match are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ExportError(f"{model} is no folder, and downloading it failed: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ExportError(f"{path} is not a JSON object")
    return fields


class Checkpoint:
    """Names are transformers', without the `model.` before them."""

    def __init__(self, model: str) -> None:
        self.fields = read_json(locate(model, ["config.json"]) / "config.json")
        self.config = parse_config(self.fields)
        self.folder = locate(model, ["model*.safetensors"])
        self._stored: dict[str, tuple[Any, str]] = {}
        for path in sorted(self.folder.glob("model*.safetensors")):
            try:
                shard = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ExportError(f"cannot read {path}: {error}") from error
            names = shard.keys()
            self._stored |= {name.removeprefix("model."): (shard, name) for name in names}
        if not self._stored:
            raise ExportError(f"{model} has no model.safetensors; save it again with transformers")

    def check(self, name: str, shape: Sequence[int]) -> None:
        shard, key = self._stored.get(name, (None, ""))
        found = "missing" if shard is None else shard.get_slice(key).get_shape()
        if found != list(shape):
            problem = f"{name} is {found}, and should be {list(shape)}"
            raise ExportError(f"the weights in {self.folder} do not fit its config.json: {problem}")

    def whole(self, name: str, shape: Sequence[int]) -> Tensor:
        """A copy, because torch writes out the whole storage behind each tensor."""
        self.check(name, shape)
        shard, key = self._stored[name]
        mapped: Tensor = shard.get_tensor(key)
        return mapped.clone()

    def rows(self, name: str) -> Iterator[Tensor]:
        shard, key = self._stored[name]
        matrix = shard.get_slice(key)
        count, width = matrix.get_shape()
        step = max(PIECE_ELEMENTS // width, 1)
        for start in range(0, count, step):
            yield matrix[start : min(start + step, count)]
