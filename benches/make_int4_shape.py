"""Makes a package of our exporter's in int4, with a large model's shape and random weights."""

import argparse
import json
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

LLAMA_8B: dict[str, Any] = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096}
LLAMA_8B |= {"intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = LLAMA_8B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
#: Qwen3-30B-A3B, in which a token uses 8 of each layer's 128 experts.
QWEN_30B: dict[str, Any] = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048}
QWEN_30B |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN_30B |= {"head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
#: 0.2 GB, for tests.
SMALL_QWEN = QWEN_30B | {"vocab_size": 2048, "hidden_size": 512, "num_hidden_layers": 4}
SMALL_QWEN |= {"num_attention_heads": 4, "num_experts": 80, "num_experts_per_tok": 4}
CONTEXT = 16384
#: Embeddings outweigh what the layers add, so that each token chooses experts of its own.
TABLE_GAIN = 16


def export_random(config: dict[str, Any], output: Path, device: str) -> None:
    """Calibrating would take twenty minutes, so the matrices are drawn as they are written."""
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(export, "calibrate", lambda *_: {}),
        mock.patch.object(format2, "_integers", _random_panels),
    ):
        _save_hollow_checkpoint(config, Path(folder))
        export.export(folder, output, device, "bf16", CONTEXT, "int4")


def _save_hollow_checkpoint(fields: dict[str, Any], folder: Path) -> None:
    """Its norms are ones, its routers are random, and its other matrices are holes in the file."""
    library: Any = transformers
    config = library.AutoConfig.for_model(**fields, max_position_embeddings=CONTEXT)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = library.AutoModelForCausalLM.from_config(config).state_dict()
    # No one file may be larger than the memory.
    for at, (name, weight) in enumerate(weights.items()):
        size = 2 * weight.numel()
        entry = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [0, size]}
        header = json.dumps({name: entry}).encode()
        header += b" " * (-len(header) % 8)
        with (folder / f"model-{at}-of-{len(weights)}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            if weight.dim() == 1:
                file.write(b"\x80\x3f" * len(weight))
            elif name.endswith(".gate.weight"):
                router = torch.randn(weight.shape) / weight.shape[1] ** 0.5
                file.write(router.bfloat16().view(torch.uint8).numpy().tobytes())
            file.truncate(8 + len(header) + size)


def _random_panels(matrix: Matrix, kind: str) -> Iterator[Tensor]:
    panels, *rest = packed_shape(matrix.outputs, matrix.inputs, kind)
    drawn = torch.randint(256, (panels + 256, *rest), dtype=torch.uint8)
    # These scales keep the variance of the activations. Their signs cancel the integers' mean.
    gain = TABLE_GAIN if matrix.is_looked_up else matrix.inputs**-0.5
    signs = torch.randint(2, (*drawn.shape[:2], PANEL)) * 2 - 1
    scales = signs * gain / (74 if kind == "int8" else 4.6)
    drawn[..., : 2 * PANEL] = scales.half().view(torch.uint8)
    return (drawn[at % 256 :][:panels] for at in range(matrix.experts or 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .pt2 to write, with Qwen3-30B-A3B's shape")
    parser.add_argument("--small", action="store_true", help="0.2 GB and not 17")
    parser.add_argument("--llama", action="store_true", help="Llama 3.1 8B's shape")
    arguments = parser.parse_args()
    shape = LLAMA_8B if arguments.llama else SMALL_QWEN if arguments.small else QWEN_30B
    export_random(shape, arguments.output, "cpu")


if __name__ == "__main__":
    main()
