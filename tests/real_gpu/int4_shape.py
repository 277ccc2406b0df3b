"""A package of our exporter's with the shape of Llama 3.1 8B in int4, and with random weights."""

import json
import math
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from aotload_export import export, format2
from aotload_export.graph import Matrix
from aotload_export.packing import PANEL, packed_shape

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
CONTEXT = 16384


def export_random(sizes: dict[str, int], output: Path) -> None:
    """Calibrating would take twenty minutes, so the matrices are drawn as they are written."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(export, "calibrate", lambda *_: {}),
        mock.patch.object(format2, "_integers", _random_panels),
    ):
        _save_hollow_checkpoint(sizes, Path(folder))
        export.export(folder, output, "cuda", "bf16", CONTEXT, "int4")


def _save_hollow_checkpoint(sizes: dict[str, int], folder: Path) -> None:
    """Its norms are ones, and its matrices are holes in the file."""
    library: Any = transformers
    config = library.LlamaConfig(**sizes, max_position_embeddings=CONTEXT)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = library.LlamaForCausalLM(config).state_dict()
    header, end, norms = {}, 0, b""
    for name, weight in sorted(weights.items(), key=lambda it: it[1].dim()):
        offsets = [end, end := end + 2 * math.prod(weight.shape)]
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": offsets}
        norms += b"\x80\x3f" * len(weight) * (weight.dim() == 1)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + norms)
        file.truncate(8 + len(text) + end)


def _random_panels(matrix: Matrix, kind: str) -> Iterator[Tensor]:
    panels, *rest = packed_shape(matrix.outputs, matrix.inputs, kind)
    panel = torch.randint(256, rest, dtype=torch.uint8)
    # These scales keep the variance of the activations.
    scale = matrix.inputs**-0.5 / (74 if kind == "int8" else 4.6)
    panel[:, : 2 * PANEL] = torch.full((PANEL,), scale, dtype=torch.float16).view(torch.uint8)
    return (panel.roll(at, 0) for at in range(panels))
