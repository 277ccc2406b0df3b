"""Four-bit weights on their way from a checkpoint to a package.

Each weight is one int32, a code, so it keeps its bits however transformers rearranges the matrix.
From the top, a code has its scale in f16, its level in int8, and its nibble. Its value is its
scale times its level.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

#: Twice the value of each four-bit float.
FP4_LEVELS = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]).int()


@dataclass(frozen=True)
class Coding:
    """How a checkpoint has quantized a matrix."""

    #: "int8" is any of eight bits, and is read as floats. "mixed" joins several codings.
    kind: Literal["int8", "int4", "fp4", "mixed"]
    #: Set where a level is not its nibble less 8: how many inputs share a zero point.
    zero_run: int = 0
    #: Set where the inputs that share a scale are no neighbours: an order in which they are.
    order: tuple[int, ...] = ()


def encode(scales: Tensor, levels: Tensor, nibbles: Tensor) -> Tensor:
    return scales.view(torch.int16).int() << 16 | (levels & 255) << 8 | nibbles


def scales_of(codes: Tensor) -> Tensor:
    return (codes >> 16).short().view(torch.float16)


def nibbles_of(codes: Tensor) -> Tensor:
    return (codes & 15).char()


def decoded(block: Tensor) -> Tensor:
    """In f32. A block of floats is no codes."""
    if block.dtype != torch.int32:
        return block.float()
    return scales_of(block).float() * (block >> 8).char()


def zero_terms(codes: Tensor) -> Tensor:
    """What each weight has beyond the value of its nibble in plain int4."""
    return scales_of(codes).float() * ((codes >> 8).char() - nibbles_of(codes) + 8)
