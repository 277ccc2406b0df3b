"""Format 2: a flat batch of any sequences. The runtime multiplies, attends, and owns the cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .coding import Coding, zero_terms
from .errors import ExportError
from .graph import Graph, Matrix, Operators
from .packing import pack_codes, pack_floats, pack_integers, packed_shape, padded, round_to_nearest
from .stored import Block, Stored, as_stored, pieces

PAGE_TOKENS = 16

#: Gives a tensor's elements in row-major order, some at a time.
Pieces = Callable[[], Iterator[Tensor]]

_SLOTS = "Tensor sequences, Tensor slots, Tensor state, int offset"
#: Each becomes an import of the artifact, `aoti_torch_DEVICE_aotload_NAME`. The last three do write
#: to the cache or the state. If their schemas said so, Inductor would copy those.
_SIGNATURES = {
    "linear": "Tensor x, Tensor weight, Tensor? bias, int outputs",
    "expert_linear": "Tensor x, Tensor weight, Tensor experts, int outputs",
    "embedding": "Tensor weight, Tensor indices, int count, int width",
    "attention": "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor positions, Tensor sequences, "
    "Tensor page_table, Tensor cache, int offset, float scale, int window, float soft_cap",
    "causal_convolution": f"Tensor x, Tensor weight, {_SLOTS}",
    "scan": f"Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? rate, {_SLOTS}",
}
_RESULT_SHAPES: dict[str, Any] = {
    "linear": lambda x, weight, bias, outputs: (x.shape[0], outputs),
    "expert_linear": lambda x, weight, experts, outputs: (x.shape[0], outputs),
    "embedding": lambda weight, indices, count, width: (indices.shape[0], width),
    "attention": lambda q, k, v, *_: (*q.shape[:2], v.shape[2]),
    "causal_convolution": lambda x, *_: x.shape,
    "scan": lambda q, k, v, *_: v.shape,
}
_C_TYPES = {
    "Tensor": "AtenTensorHandle",
    "Tensor?": "AtenTensorHandle*",
    "int": "int64_t",
    "float": "double",
}


def _blank_result(name: str, *arguments: Any) -> Tensor:
    result: Tensor = arguments[0].new_empty(_RESULT_SHAPES[name](*arguments), dtype=torch.float32)
    return result


def _declaration(name: str, device: torch.device) -> str:
    types = [_C_TYPES[it.split()[0]] for it in _SIGNATURES[name].split(",")]
    function = f"aoti_torch_{device.type}_aotload_{name}"
    return f"AOTITorchError {function}({', '.join(types)}, AtenTensorHandle*)"


_library = torch.library.Library("aotload", "DEF")
for _name, _signature in _SIGNATURES.items():
    _library.define(f"aotload_{_name}({_signature}) -> Tensor", tags=[torch.Tag.flexible_layout])
    _library.impl(f"aotload_{_name}", partial(_blank_result, _name), "Meta")
_runtime = torch.ops.aotload


class Format2(nn.Module):
    """Its matrices are blank while it is compiled, and `deferred` says what belongs there."""

    def __init__(
        self, graph: Graph, dtype: torch.dtype, quantize: str | None, device: torch.device
    ) -> None:
        super().__init__()
        self.graph, self.dtype, self.device = graph, dtype, device
        self.deferred: dict[str, Pieces] = {}
        for name, value in graph.constants.items():
            self._hold(name, value.to(device))
        #: The graph's, and those that hold zero points.
        self.matrices = dict(graph.matrices)
        self.codings = {name: it.kept_coding(quantize) for name, it in graph.matrices.items()}
        for name, coding in self.codings.items():
            if coding and coding.order:
                self._hold(f"{name}.order", torch.tensor(coding.order, device=device))
            if coding and coding.zero_run:
                parts = [_zero_points(it, coding) for it in graph.matrices[name].parts]
                self.matrices[f"{name}.zeros"] = Matrix(list(parts), "exact", is_multiplied=True)
        for name, matrix in self.matrices.items():
            kind = matrix.quantization(quantize)
            shape: tuple[int, ...] = (matrix.outputs, matrix.inputs)
            if is_packed := kind is not None or device.type == "cpu":
                shape = packed_shape(matrix.outputs, matrix.inputs, kind or dtype)
            shape = shape if matrix.experts is None else (matrix.experts, *shape)
            if coding := self.codings.get(name):
                content = partial(_codes, matrix, coding)
            else:
                content = (
                    partial(_integers, matrix, kind)
                    if kind
                    else partial(_floats, matrix, dtype, is_packed)
                )
            self._defer(f"{name}.weight", shape, torch.uint8 if kind else dtype, content)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        sequences: Tensor,
        page_table: Tensor,
        cache: Tensor,
        slots: Tensor | None = None,
        state: Tensor | None = None,
    ) -> Tensor:
        call = self.operators((positions, sequences, page_table, cache), (sequences, slots, state))
        with _TopkByRanks() if tokens.is_cuda else nullcontext():
            return self.graph.run(call, tokens.long(), positions.long(), rows.long()).contiguous()

    def operators(
        self, paging: tuple[Tensor, ...] = (), slots: tuple[Tensor | None, ...] = ()
    ) -> Operators:
        return (_GpuCall if self.device.type == "cuda" else _Call)(self, paging, slots)

    def example(self) -> tuple[tuple[Tensor, ...], Any]:
        """Inputs, and their dynamic shapes."""
        indices = [
            torch.zeros(it, dtype=torch.int32).to(self.device) for it in (32, 32, 3, 32, (5, 7))
        ]
        cache = torch.empty(
            2, PAGE_TOKENS, self.graph.kv_elements, dtype=self.dtype, device=self.device
        )
        tokens, rows, sequences, width, pages = (
            torch.export.Dim(it, min=1) for it in ("tokens", "rows", "sequences", "width", "pages")
        )
        sizes = [[tokens], [tokens], [rows], [tokens], [sequences, width], [pages]]
        inputs = (*indices, cache)
        if elements := sum(self.graph.states):
            slots = torch.zeros(5, 2, dtype=torch.int32).to(self.device)
            inputs += (slots, torch.empty(3, elements, device=self.device))
            sizes += [[sequences], [torch.export.Dim("slots", min=1)]]
        return inputs, [dict(enumerate(it)) for it in sizes]

    def options(self) -> dict[str, Any]:
        """For Inductor."""
        shims = {
            getattr(_runtime, f"aotload_{it}").default: [_declaration(it, self.device)]
            for it in _SIGNATURES
        }
        return {"aot_inductor.custom_ops_to_c_shims": shims}

    def _defer(self, name: str, shape: Sequence[int], dtype: torch.dtype, pieces: Pieces) -> None:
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


def narrowed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """fp16 has a smaller range than the types that models are trained in."""
    result = rows.to(dtype)
    if dtype == torch.float16 and result.isinf().any():
        raise ExportError("a weight is too large for fp16; use --dtype bf16")
    return result


def _floats(matrix: Matrix, dtype: torch.dtype, is_packed: bool) -> Iterator[Tensor]:
    pieces = (narrowed(rows, dtype) for rows in matrix.rows())
    return (pack_floats(padded(rows)) if is_packed else rows for rows in pieces)


def _integers(matrix: Matrix, kind: str) -> Iterator[Tensor]:
    return (pack_integers(*round_to_nearest(padded(rows), kind), kind) for rows in matrix.rows())


def _in_order(codes: Tensor, coding: Coding) -> Tensor:
    return codes[..., torch.tensor(coding.order)] if coding.order else codes


def _codes(matrix: Matrix, coding: Coding) -> Iterator[Tensor]:
    return (pack_codes(padded(_in_order(it, coding)), coding.kind) for it in matrix.rows(as_stored))


def _zero_points(part: Tensor, coding: Coding) -> Tensor:
    """A small matrix that meets the sums of the inputs that share a zero point."""

    def read(block: Block) -> Tensor:
        rows = pieces(part[tuple(block[:-1])], as_stored)
        firsts = [_in_order(it, coding)[..., :: coding.zero_run].clone() for it in rows]
        return zero_terms(torch.cat(firsts))[..., block[-1]]

    return Stored([*part.shape[:-1], part.shape[-1] // coding.zero_run], read)


@dataclass
class _Call:
    model: Format2
    #: The positions, the sequences, the page table and the cache.
    paging: tuple[Tensor, ...]
    #: The sequences, their slots and the state.
    slots: tuple[Tensor | None, ...]

    def constant(self, name: str) -> Tensor:
        return self.model.get_buffer(name)

    def embedding(self, name: str, indices: Tensor) -> Any:
        matrix, weight = self._matrix(name)
        return _runtime.aotload_embedding(weight, indices, matrix.outputs, matrix.inputs)

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Any:
        x, sums = self._inputs(name, x)
        y = self._linear(name, x, bias)
        return y if sums is None else y + self._linear(f"{name}.zeros", sums, None)

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Any:
        x, sums = self._inputs(name, x)
        y = self._expert_linear(name, x, experts)
        return y if sums is None else y + self._expert_linear(f"{name}.zeros", sums, experts)

    def _inputs(self, name: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """For the matrix, and for its zero points."""
        coding = self.model.codings[name] or Coding("int4")
        x = x.index_select(1, self.constant(f"{name}.order")) if coding.order else x
        return x, x.unflatten(1, (-1, coding.zero_run)).sum(2) if coding.zero_run else None

    def _linear(self, name: str, x: Tensor, bias: Tensor | None) -> Any:
        matrix, weight = self._matrix(name)
        return _runtime.aotload_linear(x, weight, bias, matrix.outputs)

    def _expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Any:
        matrix, weight = self._matrix(name)
        return _runtime.aotload_expert_linear(x, weight, experts, matrix.outputs)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        *earlier, own = self.model.graph.attentions[: layer + 1]
        offset = sum(it.kv_elements for it in earlier)
        return _runtime.aotload_attention(
            q, k, v, sinks, *self.paging, offset, own.scale, own.window, own.soft_cap
        )

    def causal_convolution(self, layer: int, x: Tensor, weight: Tensor) -> Any:
        offset = sum(self.model.graph.states[:layer])
        return _runtime.aotload_causal_convolution(x, weight, *self.slots, offset)

    def scan(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor | None
    ) -> Any:
        offset = sum(self.model.graph.states[:layer])
        return _runtime.aotload_scan(q, k, v, decay, rate, *self.slots, offset)

    def _matrix(self, name: str) -> tuple[Matrix, Tensor]:
        return self.model.matrices[name], self.constant(f"{name}.weight")


class _GpuCall(_Call):
    """Only quantized matrices are packed. The others are plain rows, as cuBLAS reads them.

    Activations have the model's type when they meet a matrix, so that tensor cores can multiply.
    """

    def embedding(self, name: str, indices: Tensor) -> Any:
        if (weight := self._plain(name)) is None:
            return super().embedding(name, indices)
        return functional.embedding(indices, weight).float()

    def _linear(self, name: str, x: Tensor, bias: Tensor | None) -> Any:
        x, weight = x.to(self.model.dtype), self._plain(name)
        y = super()._linear(name, x, None) if weight is None else functional.linear(x, weight)
        return y.float() if bias is None else y.float() + bias

    def _expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Any:
        if (weight := self._plain(name)) is None:
            return super()._expert_linear(name, x, experts)
        # Inductor makes this one kernel, which reads the chosen matrices where they lie.
        return torch.sum(weight[experts].float() * x[:, None], 2)

    def _plain(self, name: str) -> Tensor | None:
        weight = self._matrix(name)[1]
        return weight if weight.is_floating_point() else None


def topk_by_ranks(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """For a router's few scores. Of equal ones the first wins, and a NaN gives a valid index."""
    scores = (x if largest else -x).movedim(dim, -1)
    places = torch.arange(scores.shape[-1], device=x.device)
    own, other = scores[..., :, None], scores[..., None, :]
    ranks = ((other > own) | ((other == own) & (places < places[:, None]))).sum(-1)
    is_chosen = ranks[..., None, :] == places[:k, None]
    indices = (is_chosen * places).amax(-1).movedim(-1, dim)
    return x.gather(dim, indices), indices


class _TopkByRanks(TorchFunctionMode):
    """On a GPU, some versions of Inductor would leave `topk` to libtorch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (topk_by_ranks if func is torch.ops.aten.topk.default else func)(
            *args, **kwargs or {}
        )
