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


def _matmul(x: Tensor, matrix: Matrix) -> Tensor:
    return torch.cat([x @ rows.T for rows in matrix.rows()], dim=1)
