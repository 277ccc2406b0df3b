"""Shows each quantized layer of a checkpoint as one `Stored` matrix, under its usual name."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .coding import FP4_LEVELS, Coding, encode
from .errors import ExportError, summary
from .packing import GROUP
from .schemes import Scheme
from .stored import Block, Stored

#: Gives these rows, which are a slice of each dimension but the last.
Rows = Callable[[tuple[slice, ...]], Tensor]

#: They are for rounding activations and the KV cache, which stay more exact here.
_FOR_ACTIVATIONS = re.compile(
    r"\.((input|output|activation)_(global_)?(scale|scale_ub|zero_point)|[qkv]_scale)$"
)
#: Where each of a word's eight outputs lies in it.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def unpacked(tensors: dict[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """A layer is known by its tensors, since a configuration may leave any layer out."""
    found = {name: it for name, it in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    readers = {
        ".qweight": _awq if scheme.method == "awq" else _gptq,
        ".weight_packed": _compressed,
        "_blocks": _mxfp4,
        "": _scaled,
    }
    for name in list(found):
        suffix = next(it for it in readers if name.endswith(it))
        stem, tensor = name.removesuffix(suffix), tensors[name]
        has_scale = f"{name}_scale" in found or f"{name}_scale_inv" in found
        if not suffix and not (tensor.element_size() == 1 and has_scale):
            continue
        try:
            matrix = readers[suffix](_Layer(found, stem, scheme), found.pop(name))
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            problem = f"{name} is not laid out as {scheme.method} is known to ({summary(error)})"
            raise ExportError(problem) from error
        found[f"{stem}.weight" if suffix.startswith(".") else stem] = matrix
    return found


class _Layer:
    def __init__(self, tensors: dict[str, Tensor], stem: str, scheme: Scheme) -> None:
        self._tensors, self._stem, self.scheme = tensors, stem, scheme

    def take(self, *suffixes: str) -> Tensor:
        if (found := self.take_any(*suffixes)) is None:
            raise ValueError(f"{self._stem}{suffixes[0]} is missing")
        return found

    def take_any(self, *suffixes: str) -> Tensor | None:
        names = (self._stem + it for it in suffixes)
        return next((self._tensors.pop(it) for it in names if it in self._tensors), None)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Those of each word follow each other in the last dimension, the lowest first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=torch.int32)
    return (words.int()[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _floats(scales: Tensor) -> Tensor:
    """A byte is an exponent."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _groups(inputs: int, count: int) -> Tensor:
    if inputs % count:
        raise ValueError(f"it has {count} scales for {inputs} inputs")
    return torch.arange(inputs) // (inputs // count)


def _matrix(shape: list[int], rows: Rows, coding: Coding) -> Stored:
    def read(block: Block) -> Tensor:
        return rows(tuple(block[:-1]))[..., block[-1]]

    # Reading the last row shows whether the tensors fit each other.
    if rows(tuple(slice(it - 1, it) for it in shape[:-1])).shape != (1,) * len(shape[1:]) + (
        shape[-1],
    ):
        raise ValueError("its sizes disagree")
    return Stored(shape, read, coding)


def _half(scales: Tensor) -> Tensor:
    if not (result := scales.half()).isfinite().all():
        raise ExportError("a scale of the checkpoint is too large for fp16, or is no number")
    return result


def _integers(unsigned: Rows, bits: int, scales: Tensor, zeros: Rows, groups: Tensor) -> Stored:
    """`groups` has the column of `scales` and of `zeros` for each input."""
    groups = groups.long()

    def rows(index: tuple[slice, ...]) -> Tensor:
        own = unsigned(index)[..., : len(groups)]
        levels = own - zeros(index)[..., groups]
        if bits == 8:
            return levels * scales[index].float()[..., groups]
        return encode(_half(scales[index])[..., groups], levels, own)

    shape, sizes = [*scales.shape[:-1], len(groups)], groups.bincount().tolist()
    if bits == 8:
        return _matrix(shape, rows, Coding("int8"))
    if any(it % GROUP for it in sizes[:-1]):
        raise ValueError(f"its groups have {sizes[0]} inputs")
    has_zeros = bool((zeros((slice(None),)) != 8).any())
    order = groups.argsort(stable=True).tolist() * bool((groups.diff() < 0).any())
    return _matrix(shape, rows, Coding("int4", math.gcd(*sizes) * has_zeros, tuple(order)))


def _gptq(layer: _Layer, words: Tensor) -> Stored:
    """Its words are [inputs / 8, outputs]."""
    scales, zeros, groups = layer.take(".scales").T, layer.take(".qzeros"), layer.take(".g_idx")
    bits = 32 * len(words) // len(groups)
    if bits not in (4, 8):
        raise ValueError(f"it has {bits} bits")
    # A zero point of 0 has borrowed from its neighbour, so the bias is added to whole words.
    ones = layer.scheme.zero_bias * (0xFFFFFFFF // ((1 << bits) - 1))
    zeros = _fields((zeros.long() + ones).int(), bits).T.to(torch.uint8)
    return _integers(lambda it: _fields(words.T[it], bits), bits, scales, zeros.__getitem__, groups)


def _awq(layer: _Layer, words: Tensor) -> Stored:
    """Its words are [inputs, outputs / 8]."""
    scales, zeros = layer.take(".scales").T, layer.take(".qzeros")

    def rows(words: Tensor, index: tuple[slice, ...]) -> Tensor:
        wanted = range(len(scales))[index[0]]
        own = _fields(words[:, wanted.start // 8 : -(-wanted.stop // 8)], 4)
        by_output: Tensor = own.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        return by_output[wanted.start % 8 :][: len(wanted)]

    groups = _groups(len(words), scales.shape[1])
    return _integers(lambda it: rows(words, it), 4, scales, lambda it: rows(zeros, it), groups)


def _compressed(layer: _Layer, packed: Tensor) -> Stored:
    scales = layer.take(".weight_scale")
    if packed.dtype == torch.uint8:
        divisor = layer.take_any(".weight_global_scale")
        return _fp4(packed, scales, 1 if divisor is None else 1 / float(divisor))
    outputs, inputs = layer.take(".weight_shape").tolist()
    (bits,) = (it for it in (4, 8) if -(-inputs * it // 32) == packed.shape[1])
    zeros, groups = layer.take_any(".weight_zero_point"), layer.take_any(".weight_g_idx")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs] - (1 << bits - 1)
    return _signed(
        lambda it: _fields(packed[it], bits), bits, [outputs, inputs], scales, zeros, groups
    )


def _signed(
    unsigned: Rows,
    bits: int,
    shape: list[int],
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
) -> Stored:
    """compressed-tensors' integers, whose zero points are signed."""
    scales = torch.atleast_2d(scales).expand(shape[0], -1)
    if zeros is not None and zeros.is_floating_point():
        raise ValueError("its zero points are floats")
    points = torch.zeros(1, dtype=torch.int16) if zeros is None else zeros.short()
    points = (points + (1 << bits - 1)).expand(scales.shape)
    groups = _groups(shape[1], scales.shape[1]) if groups is None else groups
    return _integers(unsigned, bits, scales, points.__getitem__, groups)


def _fp4(pairs: Tensor, scales: Tensor, factor: float) -> Stored:
    shape = [*pairs.shape[:-1], 2 * pairs.shape[-1]]
    groups = _groups(shape[-1], scales.shape[-1])
    if shape[-1] // scales.shape[-1] % (GROUP // 2):
        raise ValueError(f"its groups have {shape[-1] // scales.shape[-1]} inputs")

    def rows(index: tuple[slice, ...]) -> Tensor:
        nibbles, own = _fields(pairs[index], 4), _half(_floats(scales[index]) * (factor / 2))
        return encode(own[..., groups], FP4_LEVELS[nibbles], nibbles)

    return _matrix(shape, rows, Coding("fp4"))


def _mxfp4(layer: _Layer, blocks: Tensor) -> Any:
    """gpt-oss's experts, which transformers has as [experts, inputs, outputs]."""
    return _fp4(blocks.flatten(2), layer.take("_scales"), 1).transpose(1, 2)


def _scaled(layer: _Layer, weight: Tensor) -> Stored:
    """A byte for each weight, or ModelOpt's byte for two."""
    scales = layer.take("_scale_inv", "_scale")  # either is a factor
    if weight.dtype == torch.uint8:
        return _fp4(weight, scales, float(layer.take("_scale_2")))
    if weight.dtype == torch.int8:
        (bits,), zeros = layer.scheme.bits, layer.take_any("_zero_point")
        shape, groups = list(weight.shape), layer.take_any("_g_idx")
        return _signed(
            lambda it: weight[it].int() + (1 << bits - 1), bits, shape, scales, zeros, groups
        )
    if (zeros := layer.take_any("_zero_point")) is not None and zeros.float().any():
        raise ValueError("its floats have zero points")
    scales = _floats(scales.reshape(scales.shape + (1,) * (weight.dim() - scales.dim())))
    pairs = list(zip(weight.shape[-2:], scales.shape[-2:], strict=True))
    # A last block may be partial, so a stated size comes first.
    whole = [size // count for size, count in pairs] * all(size % it == 0 for size, it in pairs)
    for block in [*layer.scheme.blocks, whole]:
        if block and all(
            -(-size // it) == count for (size, count), it in zip(pairs, block, strict=True)
        ):
            outputs, inputs = (
                torch.arange(it[0]) // size for it, size in zip(pairs, block, strict=True)
            )
            break
    else:
        raise ValueError(f"its scales are {list(scales.shape)}")
    scales = scales.expand(*weight.shape[:-2], -1, -1)

    def rows(index: tuple[slice, ...]) -> Tensor:
        return weight[index].float() * scales[index[:-1]][..., outputs[index[-1]], :][..., inputs]

    return _matrix(list(weight.shape), rows, Coding("int8"))
