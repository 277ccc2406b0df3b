"""The files of a folder, or of a name on Hugging Face."""

import json
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import ExportError

#: Where older releases of NVIDIA's ModelOpt describe the quantization.
MODELOPT_CONFIG = "hf_quant_config.json"


class Repository:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = locate(
            name, ["config.json", "adapter_config.json", MODELOPT_CONFIG], revision
        )
        if not Path(name).is_dir():
            self.revision = self.folder.name  # the commit, since a branch can move meanwhile
        elif revision:
            raise ExportError(f"{name} is a folder, which has no revision {revision}")

    def fetch(self, patterns: list[str]) -> Path:
        is_large = any(it.endswith(".safetensors") for it in patterns)
        return locate(self.name, patterns, self.revision, is_large)

    def has(self, file: str) -> bool:
        """Of the files that were fetched. A broken link counts, so that it is reported."""
        return (self.folder / file).exists() or (self.folder / file).is_symlink()


def locate(
    model: str, patterns: list[str], revision: str | None = None, is_large: bool = False
) -> Path:
    """The folder of `model`. Of a name on the hub, the files that match are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    (enable_progress_bars if is_large else disable_progress_bars)()
    try:
        download = partial(snapshot_download, model, allow_patterns=patterns, revision=revision)
        try:
            return Path(download())
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.UNAUTHORIZED:
                raise
            # A saved token may have expired for good, and a public model needs none.
            return Path(download(token=False))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ExportError(f"{model} is no folder, and downloading it failed: {error}") from error


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot read {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(fields := read_any_json(path), dict):
        raise ExportError(f"{path} is not a JSON object")
    return fields


def read_tensors(path: Path) -> dict[str, Tensor]:
    """They are mapped from the file."""
    try:
        file = safe_open(path, "pt")
        return {name: file.get_tensor(name) for name in file.offset_keys()}
    # torch raises a RuntimeError for a file that is larger than the memory.
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ExportError(f"cannot read {path}: {error}") from error
