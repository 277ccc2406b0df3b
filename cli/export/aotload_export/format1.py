"""Format 1: tokens [1, S] and positions [S] give the last logits, [1, 1, V], by torch's operators.

The artifact holds one sequence's KV cache. The heads that share keys are rows of one query, and
attention sees only the part of the cache that has been filled.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .errors import ExportError
from .graph import Attention, Graph, Matrix
from .quantization import GROUP, product, to_int4, to_int8
from .weights import Exportable, narrowed, zeros


def example_inputs(longest: int, device: torch.device) -> tuple[tuple[Tensor, ...], Any]:
    """With their dynamic shapes. torch would specialize on an example of length 1."""
    positions = torch.arange(min(5, longest), dtype=torch.int32)
    inputs = tuple(it.to(device, copy=True) for it in (positions[None], positions))
    if longest == 1:
        return inputs, None
    length = torch.export.Dim("length", min=1, max=longest)
    return inputs, ({1: length}, {0: length})


class Format1(Exportable):
    def __init__(
        self,
        graph: Graph,
        dtype: torch.dtype,
        quantize: str | None,
        device: torch.device,
        context: int,
    ) -> None:
        super().__init__(graph, device)
        self.dtype, self.context = dtype, context
        #: The module that holds each matrix in `dtype`, and the one that holds it quantized.
        self.plain: dict[str, str] = {}
        self.quantized: dict[str, str] = {}
        for name, matrix in graph.matrices.items():
            kind = _quantization(matrix, quantize)
            if matrix.is_looked_up or not kind:
                self._add_plain(name, matrix)
            if kind:
                self._add_quantized(name, matrix, kind)
        # Last, so that the weights lie in one stretch. Loaders find the context by these names.
        for layer, it in enumerate(graph.attentions):
            for name, width in (("k_cache", it.key_width), ("v_cache", it.value_width)):
                shape = (1, it.kv_heads, context, width)
                self.defer(f"caches.{layer}.{name}", shape, dtype, zeros(shape))

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        last = torch.full((1,), tokens.shape[1] - 1, device=tokens.device)
        logits = self.graph.run(_Call(self, input_pos), tokens[0].long(), input_pos.long(), last)
        return logits.to(self.dtype)[None]

    def example(self) -> tuple[tuple[Tensor, ...], Any]:
        return example_inputs(self.context, self.device)

    def _add_plain(self, name: str, matrix: Matrix) -> None:
        # Loaders find the vocabulary by this name.
        is_first_table = matrix.is_looked_up and "embed_tokens" not in self.plain.values()
        owner = "embed_tokens" if is_first_table and matrix.role == "vocabulary" else name
        shape = (*matrix.parts[0].shape[:-2], matrix.outputs, matrix.inputs)
        self.plain[name], rows = owner, partial(_each, matrix, partial(narrowed, dtype=self.dtype))
        self.defer(f"{owner}.weight", shape, self.dtype, rows)

    def _add_quantized(self, name: str, matrix: Matrix, kind: str) -> None:
        owner = self.quantized[name] = f"{name}_quantized" if matrix.is_looked_up else name
        rows, inputs, dtype = matrix.outputs, matrix.inputs, self.dtype
        quantize = to_int4 if kind == "int4" else to_int8
        weights = partial(_each, matrix, lambda it: quantize(it, dtype)[0])
        scales = partial(_each, matrix, lambda it: quantize(it, dtype)[1])
        if kind == "int4":
            self.defer(f"{owner}.weight", (rows, inputs // 2), torch.uint8, weights)
            by_group = (inputs // GROUP, rows, 2)
            self.defer(f"{owner}.scales", by_group, dtype, lambda: _transposed(scales()))
        else:
            self.defer(f"{owner}.weight", (rows, inputs), torch.int8, weights)
            self.defer(f"{owner}.scales", (rows,), dtype, scales)


def _quantization(matrix: Matrix, asked: str | None) -> str | None:
    """torch's own kernels need these sizes, so other matrices keep more bits."""
    if asked and matrix.experts:
        raise ExportError("format 1 cannot quantize experts; use --format 2")
    if not matrix.is_multiplied or matrix.inputs % GROUP:
        return None
    kind = matrix.quantization(asked)
    return "int8" if kind and matrix.outputs % 16 else kind


def _each(matrix: Matrix, convert: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    return map(convert, matrix.rows())


def _transposed(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    yield torch.cat(list(pieces)).transpose(0, 1)


class _Call:
    def __init__(self, model: Format1, positions: Tensor) -> None:
        self.model, self.positions = model, positions
        self.masks: dict[tuple[int, int], Tensor] = {}
        self.filled: Any = model.context
        # On a GPU, reading a position would keep the call out of a CUDA graph. There the mask hides
        # the rest of the cache, and a decoding step does not read what is hidden.
        if not positions.is_cuda:
            # Rounded up, because torch sets size 1 apart.
            self.filled = (positions.max().long() // 16 * 16 + 16).clamp(2, model.context).item()
            torch._check(self.filled >= 2)
            torch._check(self.filled <= model.context)

    def constant(self, name: str) -> Tensor:
        return self.model.get_buffer(name)

    def embedding(self, name: str, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self._plain(name)).float()

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.to(self.model.dtype)
        if owner := self.model.quantized.get(name):
            weight, scales = (self.constant(f"{owner}.{it}") for it in ("weight", "scales"))
            y = product(x.contiguous(), weight, scales)
        else:
            y = functional.linear(x, self._plain(name))
        return y.float() if bias is None else y.float() + bias

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        """Inductor makes this one loop, which reads the chosen matrices where they lie."""
        return torch.sum(self._plain(name)[experts].float() * x[:, None], 2)

    def attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        attention, tokens = self.model.graph.attentions[layer], q.shape[0]
        group, mask = attention.heads // attention.kv_heads, self._mask(attention)
        keys, values = self._remember(layer, "k_cache", k), self._remember(layer, "v_cache", v)
        queries = q.to(keys.dtype).unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]
        is_plain = sinks is None and not attention.soft_cap and k.shape[2] == v.shape[2]
        if is_plain and q.is_cuda:
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=attention.scale
            )
        elif is_plain:
            fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            mixed = fused(queries, keys, values, attn_mask=mask, scale=attention.scale)[0]
        else:
            if sinks is not None:
                sinks = sinks.view(-1, 1, group).expand(-1, tokens, -1).flatten(1)[..., None]
            scores = (queries @ keys.transpose(2, 3)).float() * attention.scale
            mixed = attention.weights(scores, mask, sinks).to(values.dtype) @ values
        by_token: Tensor = mixed[0].unflatten(1, (tokens, group)).transpose(0, 1)
        return by_token.flatten(1, 2).float()

    def _plain(self, name: str) -> Tensor:
        return self.constant(f"{self.model.plain[name]}.weight")

    def _remember(self, layer: int, name: str, new: Tensor) -> Tensor:
        cache = self.constant(f"caches.{layer}.{name}")
        cache[:, :, self.positions] = new.transpose(0, 1).to(cache.dtype)
        return cache.narrow(2, 0, self.filled)

    def _mask(self, attention: Attention) -> Tensor:
        """It has a row for each row of a query. Layers that are alike share one."""
        group = attention.heads // attention.kv_heads
        if (key := (group, attention.window)) not in self.masks:
            rows = self.positions[:, None].expand(-1, group).flatten()
            ages = rows[:, None] - torch.arange(self.filled, device=rows.device)
            self.masks[key] = attention.mask(ages).to(self.model.dtype)
        return self.masks[key]
