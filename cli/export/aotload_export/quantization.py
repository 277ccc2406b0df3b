"""Weights in eight and in four bits, as torch's own CPU operators take them."""

import torch
from torch import Tensor

#: The weights that share a scale and a zero in int4.
GROUP = 32


def product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    aten = torch.ops.aten
    if weight.dtype == torch.int8:
        y: Tensor = aten._weight_int8pack_mm(x, weight, scales)
    else:
        y = aten._weight_int4pack_mm_for_cpu(x, weight, GROUP, scales)
    return y


def _divisor(scales: Tensor) -> Tensor:
    return scales.float().masked_fill(scales == 0, 1)


def to_int8(rows: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The weights, and a scale for each row."""
    scales = (rows.abs().amax(1, keepdim=True) / 127).to(dtype)
    return [(rows / _divisor(scales)).round().clamp(-128, 127).char(), scales.flatten()]


def to_int4(rows: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The packed weights, and each group's scale and zero. A weight is (n - 8) * scale + zero."""
    groups = rows.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).to(dtype)
    middles = (low + 8 * scales.float()).to(dtype)
    nibbles = ((groups - middles) / _divisor(scales) + 8).round().clamp(0, 15).flatten(1).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 2)
    return [packed, torch.cat([scales, middles], dim=-1)]
