"""How many bytes of matrices a package of format 2 reads for one token."""

import math

import torch
from torch import Tensor

from .eager import Eager
from .graph import Graph
from .packing import packed_shape


def bytes_per_token(graph: Graph, dtype: torch.dtype, quantize: str | None) -> int:
    zero = torch.zeros(1, dtype=torch.int64)
    counter = _Counter(graph, zero, zero)
    with torch.no_grad():
        graph.run(counter, zero, zero, zero)
    total = 0
    for matrix in (graph.matrices[name] for name in counter.reads):
        kind = matrix.quantization(quantize)
        elements = math.prod(packed_shape(matrix.outputs, matrix.inputs, kind or dtype))
        total += elements * (1 if kind else dtype.itemsize)
    return total


class _Counter(Eager):
    """Multiplies nothing. It notes each matrix that is read, and each of a token's experts."""

    def __init__(self, graph: Graph, positions: Tensor, sequences: Tensor) -> None:
        super().__init__(graph, positions, sequences)
        self.reads: list[str] = []

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        self.reads.append(name)
        return x.new_ones(len(x), self.graph.matrices[name].outputs)

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        self.reads += [name] * len(experts)
        return x.new_ones(len(x), self.graph.matrices[name].outputs)
