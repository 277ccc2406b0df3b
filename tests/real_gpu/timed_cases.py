"""Calls of aotload's own kernels, at the sizes of real models, each as a model of its own."""

from collections.abc import Callable

import torch
from torch import nn

from cuda_operators import Case, attention, convolution, linear
from quantized_layers import Int4Linear, Int8Linear

BF16 = torch.bfloat16
#: Of a matrix of Llama 3.1 8B.
OUTPUTS, INPUTS = 14336, 4096


def _quantized(kind: type[Int8Linear | Int4Linear], rows: int) -> Case:
    return linear(kind(torch.randn(OUTPUTS, INPUTS).bfloat16() / 64), rows, INPUTS)


def _image_layer(channels: int, groups: int) -> Case:
    layer = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False).half()
    return convolution(layer, (32, channels, 28, 28), channels_last=True)


#: By the names in `exports.TIMED`.
CASES: dict[str, Callable[[], Case]] = {
    "bias": lambda: linear(nn.Linear(768, 768).bfloat16(), 128, 768),
    "attention-decode": lambda: attention(BF16, (1, 32, 8, 1, 8192, 128), (1, 8192)),
    "attention-prefill": lambda: attention(BF16, (1, 32, 8, 2048, 2048, 128), is_causal=True),
    "attention-encoder": lambda: attention(BF16, (32, 12, 12, 128, 128, 64)),
    "int8-decode": lambda: _quantized(Int8Linear, 1),
    "int8-prefill": lambda: _quantized(Int8Linear, 256),
    "int4-decode": lambda: _quantized(Int4Linear, 1),
    "int4-batch": lambda: _quantized(Int4Linear, 8),
    "int4-prefill": lambda: _quantized(Int4Linear, 256),
    "convolution": lambda: _image_layer(128, groups=1),
    "depthwise": lambda: _image_layer(192, groups=192),
}
