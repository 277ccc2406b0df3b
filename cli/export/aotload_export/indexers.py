"""Sparse attention, in which an indexer chooses a token's keys. In a short text it chooses all."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from .errors import UnsupportedError, summary
from .interfaces import Recorder

#: The functions that indexers end in. Each takes its `budget` of keys.
_SELECTORS = {"select_indexer_tokens", "select_compression_indices"}


@contextlib.contextmanager
def dense_attention(model: Any, recorder: Recorder) -> Iterator[None]:
    """Leaves the indexers out of the trace, and limits the context to where that is right."""
    indexers = [it for it in model.modules() if _SELECTORS & _names_in(it)]
    sources = {inspect.getmodule(type(it)) for it in indexers}
    with contextlib.ExitStack() as stack:
        if indexers:
            budget, results = _observe(model, indexers, sources)
            recorder.limits["beyond that, its attention is sparse"] = budget
            for indexer, result in results.items():
                blank = tree_map_only(torch.Tensor, lambda _: "all keys", result)
                stack.enter_context(mock.patch.object(indexer, "forward", return_value=blank))
        for source in sources:
            masks = {
                "create_compression_mask": lambda *_, **__: None,
                "build_attention_mask_from_topk": lambda *_, **__: recorder.causal_mask(),
            }
            stack.enter_context(mock.patch.multiple(source, create=True, **masks))  # type: ignore[call-overload]
        yield


def _names_in(module: Any) -> set[str]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def _observe(model: Any, indexers: list[Any], sources: set[Any]) -> tuple[int, dict[Any, Any]]:
    """The least budget, and what each indexer returns, in a run of a few tokens."""
    results: dict[Any, Any] = {}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for indexer in indexers:
            stack.enter_context(
                indexer.register_forward_hook(lambda it, _, result: results.update({it: result}))
            )
        selectors = [(it, name) for it in sources for name in _SELECTORS & vars(it).keys()]
        spies = [
            stack.enter_context(mock.patch.object(it, name, wraps=vars(it)[name]))
            for it, name in selectors
        ]
        try:
            model(input_ids=torch.zeros(1, 8, dtype=torch.int64), use_cache=False)
        except Exception as error:  # the model's own code can raise anything
            raise UnsupportedError(f"its indexer fails ({summary(error)})") from error
    budgets = []
    for (source, name), spy in zip(selectors, spies, strict=True):
        for call in spy.call_args_list:
            given = inspect.signature(vars(source)[name]).bind(*call.args, **call.kwargs).arguments
            # Keys may be chosen in whole groups.
            budgets.append(given["budget"] - given["budget"] % given.get("group_size", 1))
    if not budgets:
        raise UnsupportedError("its indexer chooses no keys")
    return min(budgets), results
