"""Reads a model from a Hugging Face name or folder."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .config import LlamaConfig, parse_config
from .errors import ExportError
from .llama import Llama, with_weights


def locate(model: str, patterns: list[str]) -> Path:
    """The folder of `model`. Of a name on the hub, the files that match are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ExportError(f"{model} is no folder, and downloading it failed: {error}") from error


def load_pretrained(model: str, dtype: torch.dtype, context: int) -> Llama:
    config = _read_config(locate(model, ["config.json"]) / "config.json")
    weights = _read_weights(locate(model, ["model*.safetensors"]), dtype)
    if config.tied_embeddings:
        weights.pop("lm_head.weight", None)
    try:
        return with_weights(config, context, weights)
    except RuntimeError as error:
        raise ExportError(f"the weights of {model} do not fit its config.json: {error}") from error


def _read_config(path: Path) -> LlamaConfig:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ExportError(f"{path} is not a JSON object")
    return parse_config(fields)


def _read_weights(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    shards = sorted(folder.glob("model*.safetensors"))
    if not shards:
        raise ExportError(f"{folder} has no model.safetensors")
    weights = {}
    for shard in shards:
        try:
            tensors = load_file(shard)
        except (OSError, SafetensorError) as error:
            raise ExportError(f"cannot read {shard}: {error}") from error
        for name, tensor in tensors.items():
            if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store this table
                # A copy, because torch writes out the whole storage behind each tensor.
                weights[name.removeprefix("model.")] = tensor.to(dtype, copy=True)
    return weights
