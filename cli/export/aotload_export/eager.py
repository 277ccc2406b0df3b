"""Runs a graph without compiling it, in f32, reading each matrix as it is needed."""

import torch
from torch import Tensor

from .graph import Graph, Matrix
from .stored import loaded


class Eager:
    """The operators for one call that holds whole sequences, in any order. It has no cache."""

    def __init__(self, graph: Graph, positions: Tensor, sequences: Tensor) -> None:
        self.graph, self.positions, self.sequences = graph, positions, sequences

    def constant(self, name: str) -> Tensor:
        return self.graph.constants[name]

    def embedding(self, name: str, indices: Tensor) -> Tensor:
        (table,) = self.graph.matrices[name].parts
        return torch.stack([loaded(table[it]) for it in indices.tolist()])

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _matmul(x, self.graph.matrices[name])
        return y if bias is None else y + bias

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        matrix = self.graph.matrices[name]
        y, each = x.new_empty(len(x), matrix.outputs), matrix.each_expert()
        for expert in set(experts.tolist()):
            y[experts == expert] = _matmul(x[experts == expert], each[expert])
        return y

    def attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        attention = self.graph.attentions[layer]
        mixed = q.new_empty(*q.shape[:2], v.shape[2])
        k, v = (it.repeat_interleave(attention.heads // attention.kv_heads, 1) for it in (k, v))
        for sequence in set(self.sequences.tolist()):
            own = self.sequences == sequence
            ages = self.positions[own, None] - self.positions[own]
            scores = torch.einsum("qhd,khd->hqk", q[own], k[own]) * attention.scale
            by_head = None if sinks is None else sinks[:, None, None]
            weights = attention.weights(scores, attention.mask(ages), by_head)
            mixed[own] = torch.einsum("hqk,khd->qhd", weights, v[own])
        return mixed

    def causal_convolution(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        y = torch.empty_like(x)
        for own in self._in_order():
            earlier = torch.cat([x.new_zeros(len(weight) - 1, x.shape[1]), x[own]])
            y[own] = (earlier.unfold(0, len(weight), 1) * weight.T).sum(2)
        return y

    def scan(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor | None
    ) -> Tensor:
        """A head's decay is one, or one for each row of its state, or for each element."""
        (_, heads, width), y = v.shape, torch.empty_like(v)
        q, k = (it.repeat_interleave(heads // it.shape[1], 1)[..., None] for it in (q, k))
        decay = decay.unflatten(2, (min(decay.shape[2], k.shape[2]), -1))
        for own in self._in_order():
            state = v.new_zeros(heads, k.shape[2], width)
            for at in own.tolist():
                state *= decay[at]
                update = v[at] if rate is None else rate[at] * (v[at] - (state * k[at]).sum(1))
                state += k[at] * update[:, None]
                y[at] = (state * q[at]).sum(1)
        return y

    def _in_order(self) -> list[Tensor]:
        """The indices of each sequence's tokens."""
        order = self.positions.argsort()
        return [order[self.sequences[order] == it] for it in set(self.sequences.tolist())]


def _matmul(x: Tensor, matrix: Matrix) -> Tensor:
    return torch.cat([x @ rows.T for rows in matrix.rows()], dim=1)
