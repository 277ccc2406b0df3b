"""A module whose large tensors are blank while it is compiled, and can say what belongs there."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ExportError
from .graph import Graph
from .stored import PIECE_ELEMENTS

#: Gives a tensor's elements in row-major order, some at a time.
Pieces = Callable[[], Iterator[Tensor]]


class Exportable(nn.Module):
    """What the two formats have in common."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__()
        self.graph, self.device = graph, device
        self.deferred: dict[str, Pieces] = {}
        for name, value in graph.constants.items():
            self._hold(name, value.to(device))

    def example(self) -> tuple[tuple[Tensor, ...], Any]:
        """Inputs, and their dynamic shapes."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """For Inductor."""
        return {}

    def defer(self, name: str, shape: Sequence[int], dtype: torch.dtype, pieces: Pieces) -> None:
        """Memory that is never touched costs nothing on the host."""
        self._hold(name, torch.empty(shape, dtype=dtype, device=self.device))
        self.deferred[name] = lambda: (piece.to(dtype) for piece in pieces())

    def _hold(self, name: str, tensor: Tensor) -> None:
        """Under a name with dots, as the checkpoint has them."""
        *path, last = name.split(".")
        owner: Any = self
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner._modules[part]
        owner.register_buffer(last, tensor)


def zeros(shape: Sequence[int]) -> Pieces:
    count, piece = math.prod(shape), torch.zeros(()).expand(PIECE_ELEMENTS)
    return lambda: (piece[: count - done] for done in range(0, count, PIECE_ELEMENTS))


def narrowed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """fp16 has a smaller range than the types that models are trained in."""
    result = rows.to(dtype)
    if dtype == torch.float16 and result.isinf().any():
        raise ExportError("a weight is too large for fp16; use --dtype bf16")
    return result
