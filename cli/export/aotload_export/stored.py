"""Tensors that stay in the checkpoint's files, and are read a block at a time.

transformers loads them like any others, so its own code renames, joins and ties the weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .coding import Coding, decoded

aten = torch.ops.aten

#: Few enough that rounding them in f32 takes little memory.
PIECE_ELEMENTS = 1 << 22

#: A range of each dimension.
Block = list[slice]


class Stored(Tensor):
    """Rearranging one reads nothing. Arithmetic reads it, and gives an ordinary tensor."""

    #: Gives a block in the file's own type, or as codes.
    read: Callable[[Block], Tensor]
    #: Set if the checkpoint has quantized it.
    coding: Coding | None

    @staticmethod
    def __new__(
        cls: Any,
        shape: Sequence[int],
        read: Callable[[Block], Tensor],
        coding: Coding | None = None,
    ) -> "Stored":
        tensor: Stored = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        tensor.read, tensor.coding = read, coding
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored({list(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator._schema.is_mutable and isinstance(args[0], Stored):
            raise NotImplementedError(f"{operator} would change a matrix of the checkpoint")
        if handler := _HANDLERS.get(operator):
            result = handler(*args, **kwargs)
            if result is not NotImplemented:
                codings = {coding_of(it) for it in tree_leaves(args) if isinstance(it, Tensor)}
                for each in (it for it in tree_leaves(result) if isinstance(it, Stored)):
                    each.coding = next(iter(codings)) if len(codings) == 1 else Coding("mixed")
                return result
        args, kwargs = tree_map_only(Stored, loaded, (args, kwargs))
        return operator(*args, **kwargs)


def stored(mapped: Tensor) -> Stored:
    return Stored(mapped.shape, lambda block: mapped[tuple(block)])


def coding_of(tensor: Tensor) -> Coding | None:
    return tensor.coding if isinstance(tensor, Stored) else None


def as_stored(tensor: Tensor) -> Tensor:
    """Its floats or its codes."""
    return _read(tensor, _whole(tensor))


def loaded(tensor: Tensor) -> Tensor:
    """An ordinary tensor with its values."""
    if not isinstance(tensor, Stored):
        return tensor
    return decoded(as_stored(tensor)).contiguous()


def pieces(matrix: Tensor, read: Callable[[Tensor], Tensor] = loaded) -> Iterator[Tensor]:
    """Its rows, some at a time."""
    step = max(PIECE_ELEMENTS // max(math.prod(matrix.shape[1:]), 1), 1)
    return (read(matrix[start : start + step]) for start in range(0, len(matrix), step))


def _whole(tensor: Tensor) -> Block:
    return [slice(0, size) for size in tensor.shape]


def _read(tensor: Tensor, block: Block) -> Tensor:
    return tensor.read(block) if isinstance(tensor, Stored) else tensor[tuple(block)]


def _replaced(items: Sequence[Any], at: int, *new: Any) -> list[Any]:
    return [*items[:at], *new, *items[at + 1 :]]


def _same(tensor: Stored, dtype: torch.dtype = torch.float32, **_: Any) -> Any:
    return Stored(tensor.shape, tensor.read) if dtype == torch.float32 else NotImplemented


def _permute(tensor: Stored, order: list[int]) -> Stored:
    order = [it % tensor.dim() for it in order]

    def read(block: Block) -> Tensor:
        return tensor.read([block[order.index(it)] for it in range(len(order))]).permute(order)

    return Stored([tensor.shape[it] for it in order], read)


def _transpose(tensor: Stored, first: int = 0, second: int = -1) -> Stored:
    order = list(range(tensor.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(tensor, order)


def _slice(
    tensor: Stored, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    if step != 1:
        return NotImplemented
    dim %= tensor.dim()
    kept = range(tensor.shape[dim])[start:end]

    def read(block: Block) -> Tensor:
        moved = slice(kept.start + block[dim].start, kept.start + block[dim].stop)
        return tensor.read(_replaced(block, dim, moved))

    return Stored(_replaced(tensor.shape, dim, len(kept)), read)


def _split(tensor: Stored, sizes: int | list[int], dim: int = 0) -> list[Stored]:
    if isinstance(sizes, int):
        sizes = [sizes] * math.ceil(tensor.shape[dim] / sizes)
    return [_slice(tensor, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


def _select(tensor: Stored, dim: int, index: int) -> Stored:
    dim %= tensor.dim()
    index = range(tensor.shape[dim])[index]

    def read(block: Block) -> Tensor:
        return tensor.read([*block[:dim], slice(index, index + 1), *block[dim:]]).squeeze(dim)

    return Stored(_replaced(tensor.shape, dim), read)


def _unsqueeze(tensor: Tensor, dim: int) -> Stored:
    dim %= tensor.dim() + 1
    shape = [*tensor.shape[:dim], 1, *tensor.shape[dim:]]
    return Stored(shape, lambda block: _read(tensor, _replaced(block, dim)).unsqueeze(dim))


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Stored:
    shape = torch.cat([torch.empty(it.shape, device="meta") for it in parts], dim).shape
    dim %= len(shape)

    def read(block: Block) -> Tensor:
        found, start, stop = [], block[dim].start, block[dim].stop
        for part in parts:
            size = part.shape[dim]
            if start < size and stop > 0:
                found.append(
                    _read(part, _replaced(block, dim, slice(max(start, 0), min(stop, size))))
                )
            start, stop = start - size, stop - size
        if len({it.dtype for it in found}) > 1:
            found = list(map(decoded, found))
        return found[0] if len(found) == 1 else torch.cat(found, dim)

    return Stored(shape, read)


def _view(tensor: Stored, shape: list[int]) -> Stored:
    sizes = torch.empty(tensor.shape, device="meta").view(shape).shape
    return Stored(sizes, lambda block: tensor.read(_whole(tensor)).reshape(sizes)[tuple(block)])


def _matmul(x: Tensor, matrix: Tensor) -> Tensor:
    by_output = _transpose(matrix) if isinstance(matrix, Stored) else matrix.T
    return torch.cat([loaded(x) @ rows.T for rows in pieces(by_output)], dim=1)


def _embedding(table: Stored, indices: Tensor, *_: Any) -> Tensor:
    rows = [loaded(table[it]) for it in indices.flatten().tolist()]
    return torch.stack(rows).view(*indices.shape, -1)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(map(torch.equal, pieces(first), pieces(second)))


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _same,
    aten.permute.default: _permute,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.select.int: _select,
    aten.unbind.int: lambda it, dim=0: [_select(it, dim, at) for at in range(it.shape[dim])],
    aten.unsqueeze.default: _unsqueeze,
    aten.cat.default: _cat,
    aten.stack.default: lambda parts, dim=0: _cat([_unsqueeze(it, dim) for it in parts], dim),
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    # These would read a whole table of the vocabulary, which is gigabytes in f32.
    aten.mm.default: _matmul,
    aten.bmm.default: lambda x, matrices: torch.stack(list(map(_matmul, x, matrices))),
    aten.addmm.default: lambda bias, x, matrix: loaded(bias) + _matmul(x, matrix),
    aten.embedding.default: _embedding,
    aten.equal.default: _equal,
}
