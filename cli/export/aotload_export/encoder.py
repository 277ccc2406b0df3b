"""A package that embeds or ranks texts: transformers' own code, with our linear layers."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .errors import ExportError, summary
from .format2 import Format2
from .graph import Graph, Matrix, Operators
from .rewriting import FEW_OUTPUTS, linear
from .sentences import TextModel

#: Of a padded batch from each text alone, as a share of the largest value or of 1.
TOLERANCE = 1e-4
#: A table of positions that is too short shows in a text of the whole context.
LONGEST_TRIAL = 1024


class Encoder(Format2):
    """Its weights stay in f32 unless they are quantized, as stored embeddings must stay valid."""

    def __init__(
        self, model: TextModel, context: int, quantize: str | None, device: torch.device
    ) -> None:
        vocabulary = len(model.transformer.get_input_embeddings().weight)
        layers, width = _tried(model, vocabulary, context)
        matrices = {
            name: Matrix([it.weight], "exact" if len(it.weight) < FEW_OUTPUTS else "hidden")
            for name, it in layers.items()
        }

        def run(operators: Operators, *inputs: Tensor) -> Any:
            with _multiplying_with(operators, layers):
                return model(*inputs)

        graph = Graph(run, {}, matrices, [], [], vocabulary, {})
        super().__init__(graph, torch.float32, quantize, device)
        for it in layers.values():
            it.weight = nn.Parameter(it.weight.detach(), False)  # `matrices` stay on the host
        self.original, self.context, self.width = model.to(device), context, width

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:  # type: ignore[override]
        inputs = (tokens.long(), mask.long(), types.long())
        return self.graph.run(self.operators(), *inputs).contiguous()

    def example(self) -> tuple[tuple[Tensor, ...], Any]:
        shape = (8, min(48, self.context - 1))
        inputs = (torch.full(shape, it, dtype=torch.int32).to(self.device) for it in (0, 1, 0))
        texts, tokens = torch.export.Dim("texts", min=1), torch.export.Dim("T", max=self.context)
        return tuple(inputs), [{0: texts, 1: tokens}] * 3

    def weight_roles(self) -> dict[str, str]:
        tables = (name for name, it in self.named_modules() if isinstance(it, nn.Embedding))
        roles = dict.fromkeys(self.matrices, "dense") | dict.fromkeys(tables, "table")
        return {f"{name}.weight": role for name, role in roles.items()}


@contextlib.contextmanager
def _multiplying_with(operators: Operators, layers: dict[str, nn.Linear]) -> Iterator[None]:
    def forward(name: str, x: Tensor) -> Tensor:
        return linear(operators, name, x, layers[name].bias)

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(mock.patch.object(layer, "forward", partial(forward, name)))
        yield


@torch.no_grad()
def _tried(model: TextModel, vocabulary: int, context: int) -> tuple[dict[str, nn.Linear], int]:
    """Shows that padding changes nothing. Gives the linear layers in use, and a row's length."""
    if model.pooling and (pooler := getattr(model.transformer, "pooler", None)):
        pooler.forward = lambda *_: None
    lengths = torch.tensor([min(context, LONGEST_TRIAL), 3])
    mask = (torch.arange(int(lengths[0])) < lengths[:, None]).long()
    tokens = torch.randint(vocabulary, mask.shape, generator=torch.Generator().manual_seed(0))
    inputs, used = (tokens * mask, mask, torch.zeros_like(mask)), {}
    layers = {it: name for name, it in model.named_modules() if type(it) is nn.Linear}
    try:
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                note = layer.register_forward_hook(lambda it, *_: used.update({layers[it]: it}))
                hooks.enter_context(note)
            alone = model(*(it[1:, :3] for it in inputs))
        if model.transformer._supports_sdpa:
            model.transformer.set_attn_implementation("sdpa")
        padded = model(*inputs)[1:]
    except Exception as error:  # the model's own code can raise anything
        problem = f"transformers cannot run the model on {int(lengths[0])} tokens"
        raise ExportError(f"{problem}: {summary(error)}") from error
    if not (padded - alone).abs().max() <= TOLERANCE * alone.abs().max().clamp(min=1):
        raise ExportError("the model's result for a text depends on the other texts of its batch")
    return used, alone.shape[1]
