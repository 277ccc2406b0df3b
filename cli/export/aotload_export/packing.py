"""Matrices as format 2's kernels read them: panels of 16 outputs, with the inputs in order.

A matrix W of N outputs and K inputs is padded with zeros until 16 divides N and 32 divides K. With
integers Q, a weight is its group's scale times Q. In panel p, for output o:

bf16        [N/16, K/2, 16, 2]: element [p, j, o, i] is W[16p + o, 2j + i].
fp16, fp32  [N/16, K, 16, 1]: element [p, j, o, 0] is W[16p + o, j].
int8        uint8 [N/16, K/32, 544]: group g has 16 f16 scales, then int8 [8, 16, 4], whose
            [j, o, i] is Q[16p + o, 32g + 4j + i].
int4        uint8 [N/16, K/32, 288]: group g has 16 f16 scales, then bytes [4, 16, 4]. The low half
            of [j, o, i] is Q[16p + o, 32g + 8j + i] + 8, and the high half is four inputs on.
fp4         uint8 [N/16, K/32, 320]: as int4, but a nibble is a float of one sign, two exponent and
            one fraction bit, and Q is twice that. The scales hold for the group's first 16 inputs.
            Those for its other 16 follow the bytes.

A package for CUDA has the same quantized panels. Its other matrices are plain rows, for
torch's own operators, and the input of each matrix is rounded to the package's type.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .coding import nibbles_of, scales_of
from .errors import ExportError

PANEL = 16
#: The weights of a row that share a scale.
GROUP = 32
#: A panel's scales in f16, and then its integers, for one group.
BLOCK_BYTES = {"int8": 2 * PANEL + PANEL * GROUP, "int4": 2 * PANEL + PANEL * GROUP // 2}
BLOCK_BYTES["fp4"] = BLOCK_BYTES["int4"] + 2 * PANEL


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
    return torch.cat([_pack_scales(scales), runs.flatten(2)], dim=2)


def _pack_scales(scales: Tensor) -> Tensor:
    return (
        scales.reshape(len(scales) // PANEL, PANEL, -1)
        .transpose(1, 2)
        .contiguous()
        .view(torch.uint8)
    )


def pack_codes(codes: Tensor, kind: str) -> Tensor:
    """Of padded rows. The zero points of int4 are left out."""
    runs = codes.unflatten(1, (-1, GROUP // 2 if kind == "fp4" else GROUP))
    if not ((runs >> 16 == runs[..., :1] >> 16) | (runs == 0)).all():
        raise ExportError(
            "a matrix does not share its scales along its inputs; give --quantize int8"
        )
    scales, integers = scales_of(runs[..., 0]), nibbles_of(codes) - 8
    if kind == "int4":
        return pack_integers(integers, scales, kind)
    return torch.cat(
        [pack_integers(integers, scales[:, ::2], "int4"), _pack_scales(scales[:, 1::2])], dim=2
    )


def round_to_nearest(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The integers and scales of padded rows. In int4, a group's largest weight becomes -8."""
    groups = rows.unflatten(1, (-1, GROUP))
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    scales = (largest.abs() / 127 if kind == "int8" else largest / -8).half()
    low, high = (-127, 127) if kind == "int8" else (-8, 7)
    integers = (groups / scales.float().masked_fill(scales == 0, 1)).round_().clamp_(low, high)
    return integers.char().flatten(1), scales.squeeze(2)
