"""Refuses a trace in which tokens meet outside our operators, since a batch mixes sequences."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from .errors import UnsupportedError
from .interfaces import ATTENTION
from .recurrences import CAUSAL_CONVOLUTION, SCAN
from .tracing import Trace

aten = torch.ops.aten

#: They name dimensions, and move no value from one token to another.
_RESHAPES = {aten.unsqueeze, aten.squeeze, aten.permute, aten.flatten, aten.unflatten, aten.stack}
#: They work along dimensions that no argument names.
_MIXERS = {aten.conv1d, aten.conv2d, aten.convolution, aten.avg_pool1d, aten.max_pool1d}
_MIXERS |= {aten.scaled_dot_product_attention, aten.as_strided, aten.unfold, aten.tril, aten.triu}


def owner_of(node: fx.Node) -> str:
    """The class of the innermost module of the family's own that made a node."""
    classes = [str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values()]
    own = [it for it in classes if it.startswith("transformers.models.")]
    return own[-1].rpartition(".")[2] if own else "its code"


def kind_of(node: Any) -> Any:
    """Its operator, whatever the overload."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def check_independence(trace: Trace) -> None:
    counts = {it.meta["val"].shape[0].node.expr for it in (trace.tokens, trace.rows)}
    for node in trace.graph.nodes:
        if node.op != "call_function" or node.target in (ATTENTION, CAUSAL_CONVOLUTION, SCAN):
            continue
        if kind_of(node) is aten.index_select and node.args[2] is trace.rows:
            continue
        if problem := _problem(node, counts):
            name = getattr(kind_of(node) or node.target, "__name__", node.name)
            raise UnsupportedError(f"{owner_of(node)} {problem} ({name})")


def _problem(node: fx.Node, counts: set[Any]) -> str | None:
    mixes = "mixes tokens outside attention"
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "has control flow of its own"
    inputs = [it.meta.get("val") for it in node.all_input_nodes]
    has_tokens = any(_token_sizes(it) for it in tree_leaves(inputs))
    for value in tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            if not value.node.expr.free_symbols <= counts:
                return "has sizes that depend on the values of its input"
        elif isinstance(value, Tensor):
            sizes = _token_sizes(value)
            if any(not it.free_symbols <= counts for it in sizes):
                return "has sizes that depend on the values of its input"
            is_whole_rows = all(any((it / n).is_Integer for n in counts) for it in sizes)
            if len(sizes) > 1 or not is_whole_rows or (has_tokens and not sizes and _reads(node)):
                return mixes
    if has_tokens and (kind_of(node) in _MIXERS or _works_along_tokens(node)):
        return mixes
    if _uses_count_as_value(node):
        return "computes with the number of tokens"
    return None


def _token_sizes(value: Any) -> list[Any]:
    sizes: Any = value.shape if isinstance(value, Tensor) else ()
    symbolic = (it.node.expr for it in sizes if isinstance(it, torch.SymInt))
    return [it for it in symbolic if it.free_symbols]


def _reads(node: fx.Node) -> bool:
    """As opposed to taking only its input's type."""
    return kind_of(node) not in (aten.type_as, aten.new_zeros, aten.new_ones, aten.new_full)


def _arguments(node: fx.Node) -> dict[str, Any]:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return {}
    defaults = {it.name: it.default_value for it in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _works_along_tokens(node: fx.Node) -> bool:
    arguments = _arguments(node)
    dims = tree_leaves(arguments.get("dim", arguments.get("dims")))
    if kind_of(node) in (aten.pad, aten.constant_pad_nd):
        dims = [-1 - at // 2 for at, size in enumerate(arguments["pad"]) if size]
    elif kind_of(node) is aten.index:
        dims = [at for at, index in enumerate(arguments["indices"]) if index is not None]
    elif kind_of(node) is aten.roll and not dims:
        return True
    if kind_of(node) in _RESHAPES or not isinstance(node.meta.get("val"), Tensor | tuple | list):
        return False
    if kind_of(node) is aten.slice and not arguments["start"] and arguments["step"] == 1:
        return False  # its size has been checked, so it keeps every token
    first = tree_leaves(node.args[0])[0]
    shape = getattr(first.meta.get("val"), "shape", ()) if isinstance(first, fx.Node) else ()
    return any(isinstance(it, int) and isinstance(shape[it], torch.SymInt) for it in dims if shape)


def _uses_count_as_value(node: fx.Node) -> bool:
    arguments = _arguments(node)
    values = (arguments.get(name) for name in ("other", "fill_value", "value", "min", "max", "s"))
    return any(
        isinstance(it, fx.Node) and isinstance(it.meta.get("val"), torch.SymInt | torch.SymFloat)
        for it in values
    )
