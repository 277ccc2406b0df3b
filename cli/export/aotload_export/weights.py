"""Modules whose large tensors are blank while they are compiled, and can say what belongs there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .checkpoint import PIECE_ELEMENTS, Checkpoint
from .quantization import GROUP, product, to_int4, to_int8

#: Gives a tensor's elements in row-major order, some at a time.
Pieces = Callable[[], Iterator[Tensor]]

#: torch packs int4 weights in blocks of up to this many rows.
BLOCK_ROWS = 64


@dataclass(frozen=True)
class Source:
    """Where weights come from, and what they become."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    quantize: str | None = None

    def vector(self, name: str, length: int) -> Tensor:
        return self.checkpoint.whole(name, [length]).to(self.dtype).to(self.device)


class Deferred(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.pieces: dict[str, Pieces] = {}

    def defer(
        self, name: str, shape: tuple[int, ...], pieces: Pieces, dtype: torch.dtype | None = None
    ) -> None:
        """Memory that is never touched costs nothing on the host."""
        blank = torch.empty(shape, dtype=dtype or self.source.dtype, device=self.source.device)
        self.register_buffer(name, blank)
        self.pieces[name] = lambda: (piece.to(blank.dtype) for piece in pieces())


def deferred_pieces(model: nn.Module) -> dict[str, Pieces]:
    modules = ((path, it) for path, it in model.named_modules() if isinstance(it, Deferred))
    return {f"{path}.{name}": it for path, module in modules for name, it in module.pieces.items()}


def zeros(shape: tuple[int, ...]) -> Pieces:
    count, piece = math.prod(shape), torch.zeros(()).expand(PIECE_ELEMENTS)
    return lambda: (piece[: count - done] for done in range(0, count, PIECE_ELEMENTS))


class Linear(Deferred):
    """Several of the checkpoint's projections of one input, as one product."""

    weight: Tensor
    scales: Tensor

    def __init__(
        self, source: Source, inputs: int, outputs: dict[str, int], *, bias: bool = False
    ) -> None:
        super().__init__(source)
        self.names, rows = [f"{name}.weight" for name in outputs], sum(outputs.values())
        for name, count in zip(self.names, outputs.values(), strict=True):
            source.checkpoint.check(name, [count, inputs])
        biases = [source.vector(f"{name}.bias", count) for name, count in outputs.items() if bias]
        self.bias = (
            nn.Buffer(torch.cat([it.cpu() for it in biases]).to(source.device)) if bias else None
        )
        # torch's own kernels need these sizes, so other matrices keep more bits.
        self.kind = source.quantize if inputs % GROUP == 0 else None
        if self.kind == "int4" and rows % 16:
            self.kind = "int8"
        if self.kind == "int4":
            self.defer("weight", (rows, inputs // 2), self._each(to_int4, 0), torch.uint8)
            self.defer("scales", (inputs // GROUP, rows, 2), self._int4_scales)
        elif self.kind == "int8":
            self.defer("weight", (rows, inputs), self._each(to_int8, 0), torch.int8)
            self.defer("scales", (rows,), self._each(to_int8, 1))
        else:
            self.defer("weight", (rows, inputs), self._rows)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind is None:
            return functional.linear(x, self.weight, self.bias)
        y = product(x, self.weight, self.scales)
        return y if self.bias is None else y + self.bias

    def _rows(self) -> Iterator[Tensor]:
        """In whole blocks, but for the last."""
        held = None
        for name in self.names:
            for piece in self.source.checkpoint.rows(name):
                held = piece if held is None else torch.cat([held, piece])
                if whole := len(held) // BLOCK_ROWS * BLOCK_ROWS:
                    yield held[:whole]
                    held = held[whole:]
        if held is not None and len(held):
            yield held

    def _each(self, quantize: Callable[[Tensor, torch.dtype], list[Tensor]], part: int) -> Pieces:
        return lambda: (quantize(rows.float(), self.source.dtype)[part] for rows in self._rows())

    def _int4_scales(self) -> Iterator[Tensor]:
        yield torch.cat(list(self._each(to_int4, 1)())).transpose(0, 1)
