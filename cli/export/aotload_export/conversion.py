"""From transformers' model to a `Graph` that has been shown to give the same logits."""

from typing import Any

import torch
from torch import Tensor

from .eager import Eager
from .errors import ExportError, UnsupportedError, summary, unsupported
from .graph import Graph
from .rewriting import rewrite
from .tracing import check_interface, trace, trained_context

#: Sums in another order differ by about a thousandth of this.
TOLERANCE = 1e-3
#: Rounding can tip a router's choice between two experts, but not time after time.
ATTEMPTS = 3
LENGTH = 8


def check_kind(skeleton: Any) -> None:
    try:
        check_interface(skeleton)
    except UnsupportedError as cause:
        raise unsupported(skeleton.config.model_type, cause) from cause


def convert(model: Any) -> Graph:
    try:
        graph = rewrite(trace(model), trained_context(model))
        _verify(model, graph)
    except UnsupportedError as cause:
        raise unsupported(model.config.model_type, cause) from cause
    return graph


@torch.no_grad()
def _verify(model: Any, graph: Graph) -> None:
    """transformers gets two sequences side by side, and the graph their tokens shuffled."""
    length, generator = min([LENGTH, *graph.limits.values()]), torch.Generator().manual_seed(0)
    known = min(graph.vocabulary, len(model.get_input_embeddings().weight))
    for _ in range(ATTEMPTS):
        tokens = torch.randint(known, (2, length), generator=generator)
        order = torch.randperm(2 * length, generator=generator)
        expected = _reference(model, tokens).flatten(0, 1)
        operators = Eager(graph, order % length, order // length)
        try:
            found = graph.run(operators, tokens.flatten()[order], order % length, order.argsort())
        except (IndexError, RuntimeError) as error:
            raise UnsupportedError(f"it fails on a flat batch ({summary(error)})") from error
        # A model may rule tokens out with a huge negative logit.
        expected, found = (it.clamp(min=-1e4) for it in (expected, found))
        spread = (expected - expected.median(1, keepdim=True).values).abs().median()
        if (found - expected).square().mean(1).sqrt().max() <= TOLERANCE * spread:
            return
    raise UnsupportedError("its logits on a flat batch differ from transformers' own")


def _reference(model: Any, tokens: Tensor) -> Tensor:
    try:
        mask = torch.ones_like(tokens)
        logits: Tensor = model(
            input_ids=tokens, attention_mask=mask, use_cache=False, return_dict=True
        ).logits
    except Exception as error:  # the model's own code can raise anything
        raise ExportError(f"transformers cannot run the model: {summary(error)}") from error
    if logits.isnan().any():
        raise ExportError("the model gives NaN in transformers; check its weights and config.json")
    return logits
