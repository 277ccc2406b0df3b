"""A model as a function that leaves six operators to its caller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from .coding import Coding
from .errors import ExportError
from .stored import coding_of, loaded, pieces

#: Rows are packed in blocks that divide this.
BLOCK_ROWS = 64


@dataclass
class Matrix:
    """The weights of one linear layer or table, or of several projections of one input."""

    #: Each is [outputs, inputs], or [experts, outputs, inputs].
    parts: list[Tensor]
    #: "vocabulary" has a row for each token. "exact" is small, and loses much to rounding.
    role: Literal["hidden", "vocabulary", "exact"] = "hidden"
    is_looked_up: bool = False
    is_multiplied: bool = False

    @property
    def experts(self) -> int | None:
        return len(self.parts[0]) if self.parts[0].dim() == 3 else None

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[-1]

    @property
    def coding(self) -> Coding | None:
        """All its parts have the same."""
        return coding_of(self.parts[0])

    def kept_coding(self, asked: str | None) -> Coding | None:
        """Set if the package gets the checkpoint's own four bits. Others become floats."""
        may_keep = asked != "int8" and self.role != "exact" and not self.is_looked_up
        return (
            self.coding
            if may_keep and self.coding and self.coding.kind in ("int4", "fp4")
            else None
        )

    def quantization(self, asked: str | None) -> str | None:
        """The logits lose most to four bits, and are a small share of a large model."""
        if kept := self.kept_coding(asked):
            return kept.kind
        if not asked and self.coding == Coding("mixed"):
            raise ExportError(
                "the parts of a matrix are quantized in different ways; give --quantize"
            )
        asked = asked or ("int8" if self.coding == Coding("int8") else None)
        return {"hidden": asked, "vocabulary": asked and "int8", "exact": None}[self.role]

    def each_expert(self) -> list["Matrix"]:
        """Itself, if it has no experts."""
        if self.experts is None:
            return [self]
        return [Matrix([it[at] for it in self.parts], self.role) for at in range(self.experts)]

    def rows(self, read: Callable[[Tensor], Tensor] = loaded) -> Iterator[Tensor]:
        """In whole blocks but for each expert's last rows."""
        for matrix in self.each_expert():
            held = torch.empty(0, self.inputs)
            for piece in (piece for part in matrix.parts for piece in pieces(part, read)):
                held = torch.cat([held, piece]) if len(held) else piece
                if whole := len(held) // BLOCK_ROWS * BLOCK_ROWS:
                    yield held[:whole]
                    held = held[whole:]
            if len(held):
                yield held


@dataclass(frozen=True)
class Attention:
    """One call of causal attention, which has its own part of the KV cache."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    #: A token sees this many positions, its own included. 0 is all.
    window: int
    #: 0 is none.
    soft_cap: float

    @property
    def kv_elements(self) -> int:
        return self.kv_heads * (self.key_width + self.value_width)

    def mask(self, ages: Tensor) -> Tensor:
        """What is added to the score of a key that is so many positions before its query."""
        hidden = (ages < 0) | (ages >= self.window) if self.window else ages < 0
        return torch.where(hidden, -torch.inf, 0.0)

    def weights(self, scores: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
        """Of scaled scores, with keys last. A sink is one more score, which has no value."""
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        scores = scores + mask
        if sinks is None:
            return scores.softmax(-1)
        return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()


class Operators(Protocol):
    """Floats are f32. A name is a key of the graph's `constants` or `matrices`."""

    def constant(self, name: str) -> Tensor: ...

    def embedding(self, name: str, indices: Tensor) -> Tensor:
        """[M] gives [M, inputs]."""

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        """[M, inputs] gives [M, outputs]."""

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        """Row m of x meets the matrix `experts[m]`."""

    def attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """q, k, v and the result are [T, heads, width]. `layer` counts the graph's `attentions`."""

    def causal_convolution(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """[T, channels] meets [taps, channels]. `layer` counts the graph's `states`."""

    def scan(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor | None
    ) -> Tensor:
        """A linear recurrence, as `Eager.scan` defines it. All are [T, heads, width]."""


@dataclass
class Graph:
    #: Tokens [T], their positions [T] and rows [R], all int64, give those rows' logits [R, V].
    #: Tokens meet only in the last three operators, so they may belong to any sequences.
    run: Callable[[Operators, Tensor, Tensor, Tensor], Tensor]
    constants: dict[str, Tensor]
    #: In the order of their first use.
    matrices: dict[str, Matrix]
    attentions: list[Attention]
    #: The elements that each layer with a state keeps for a sequence.
    states: list[int]
    #: How many logits a row has.
    vocabulary: int
    #: Numbers of positions beyond which it would be wrong, each by its cause.
    limits: dict[str, int]

    @property
    def kv_elements(self) -> int:
        """Of one token, in all layers. With no attention, pages only tell texts apart."""
        return sum(it.kv_elements for it in self.attentions) or 1
