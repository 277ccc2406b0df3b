"""Matrices as format 2's kernels read them: panels of 16 outputs, with the inputs in order."""

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16
#: The weights of a row that share a scale.
GROUP = 32
#: A panel's scales in f16, and then its integers, for one group.
BLOCK_BYTES = {"int8": 2 * PANEL + PANEL * GROUP, "int4": 2 * PANEL + PANEL * GROUP // 2}


def packed_shape(outputs: int, inputs: int, kind: str | torch.dtype) -> tuple[int, ...]:
    panels, groups = -(-outputs // PANEL), -(-inputs // GROUP)
    if isinstance(kind, str):
        return (panels, groups, BLOCK_BYTES[kind])
    run = _run_length(kind)
    return (panels, groups * GROUP // run, PANEL, run)


def padded(rows: Tensor) -> Tensor:
    """With zeros, to whole panels and groups."""
    return functional.pad(rows, (0, -rows.shape[1] % GROUP, 0, -len(rows) % PANEL))


def _run_length(dtype: torch.dtype) -> int:
    """How many inputs of one output lie side by side."""
    return 2 if dtype == torch.bfloat16 else 1


def pack_floats(rows: Tensor) -> Tensor:
    """`rows` is padded."""
    return rows.reshape(len(rows) // PANEL, PANEL, -1, _run_length(rows.dtype)).transpose(1, 2)


def pack_integers(integers: Tensor, scales: Tensor, kind: str) -> Tensor:
    """Of padded int8 [N, K] and f16 [N, K / 32]. A weight is its integer times its scale."""
    panels, groups = len(scales) // PANEL, scales.shape[1]
    if kind == "int4":
        low, high = (integers + 8).to(torch.uint8).reshape(len(scales), -1, 2, 4).unbind(2)
        integers = low | high << 4
    runs = integers.view(torch.uint8).reshape(panels, PANEL, groups, -1, 4).permute(0, 2, 3, 1, 4)
    by_group = scales.reshape(panels, PANEL, groups).transpose(1, 2).contiguous()
    return torch.cat([by_group.view(torch.uint8), runs.flatten(2)], dim=2)


def round_to_nearest(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The integers and scales of padded rows. In int4, a group's largest weight becomes -8."""
    groups = rows.unflatten(1, (-1, GROUP))
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (largest.abs() / 127 if kind == "int8" else largest / -8).half()
    low, high = (-127, 127) if kind == "int8" else (-8, 7)
    integers = (groups / scales.float().masked_fill(scales == 0, 1)).round_().clamp_(low, high)
    return integers.char().flatten(1), scales.squeeze(2)
