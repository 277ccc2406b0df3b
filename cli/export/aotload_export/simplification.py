"""Tidies a trace, so that its matrices can be found and its rotations compile to little code."""

from typing import Any

import torch
from torch import Tensor, fx

from .errors import UnsupportedError
from .independence import kind_of, owner_of
from .tracing import Trace

aten = torch.ops.aten

_CASTS = {aten.to, aten.type_as, aten.contiguous, aten.detach, aten.detach_, aten.alias}


def drop_no_ops(trace: Trace) -> None:
    for node in list(trace.graph.nodes):
        kind = kind_of(node)
        if kind and kind.__name__.startswith(("_assert", "sym_constrain")):
            trace.graph.erase_node(node)
        elif (
            kind is aten.dropout or (kind in _CASTS and _keeps_type(node)) or _is_whole_slice(node)
        ):
            node.replace_all_uses_with(node.args[0])
            trace.graph.erase_node(node)
        elif kind is aten.cat and len(node.args[0]) == 1:
            node.replace_all_uses_with(node.args[0][0])
            trace.graph.erase_node(node)
        elif kind is aten.view and not isinstance(node.args[1], torch.dtype):
            node.target = aten.reshape.default  # joining projections changes strides
    trace.graph.eliminate_dead_code()


def _is_whole_slice(node: Any) -> bool:
    """As in `x[-len(x):]`."""
    if kind_of(node) is not aten.slice or len(node.all_input_nodes) < 2:
        return False
    return str(node.meta["val"].shape) == str(node.args[0].meta["val"].shape)


def _keeps_type(node: Any) -> bool:
    is_copy = node.kwargs.get("copy") or any(it is True for it in node.args[1:])
    return node.meta["val"].dtype == node.args[0].meta["val"].dtype and not is_copy


def count_by_positions(trace: Trace) -> None:
    """A model with no cache numbers its tokens from 0, and means their positions."""
    count = str(trace.tokens.meta["val"].shape[0])
    for node in list(trace.graph.nodes):
        value = node.meta.get("val")
        if kind_of(node) is not aten.arange or not isinstance(value.shape[0], torch.SymInt):
            continue
        start = node.args[0] if len(node.args) > 1 else 0
        if str(value.shape[0]) != count or not isinstance(start, int) or node.args[2:] > (1,):
            raise UnsupportedError(f"{owner_of(node)} mixes tokens outside attention (arange)")
        with trace.graph.inserting_before(node):
            positions = trace.graph.call_function(_shifted, (trace.positions, start, value.dtype))
        positions.meta = node.meta
        node.replace_all_uses_with(positions)
        trace.graph.erase_node(node)


def _shifted(positions: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    return (positions + start).to(dtype)


def avoid_complex_numbers(graph: fx.Graph) -> None:
    """Inductor leaves them to libtorch. Each becomes a last dimension of two."""
    for node in list(graph.nodes):
        kind, operands = kind_of(node), [it for it in node.all_input_nodes if _is_complex(it)]
        if not operands and not _is_complex(node):
            continue
        if kind in (aten.view_as_complex, aten.view_as_real):
            node.target = aten.alias.default
        elif kind is aten.polar:
            node.target = _polar
        elif kind is aten.mul and len(operands) == 2:
            node.target = _complex_product
        elif kind in (aten.unsqueeze, aten.slice) and isinstance(dim := (*node.args, 0)[1], int):
            node.args = (node.args[0], dim % node.meta["val"].dim(), *node.args[2:])
        elif kind is not aten.mul or not isinstance(node.args[1], int | float):
            raise UnsupportedError(f"{owner_of(node)} computes with complex numbers ({node.name})")


def _is_complex(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_complex()


def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([length * angle.cos(), length * angle.sin()], dim=-1)


def _complex_product(left: Tensor, right: Tensor) -> Tensor:
    (a, b), (c, d) = left.unbind(-1), right.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], dim=-1)


def streamline_rotations(graph: fx.Graph) -> None:
    """Inductor would copy both halves of every head."""
    tables: dict[Any, fx.Node] = {}  # layers share them, which leaves less to compile
    for node in list(graph.nodes):
        if operands := _rotation_operands(node):
            x, *angles = operands
            key = tuple(
                (it.target, it.args) if kind_of(it) is aten.unsqueeze else it for it in angles
            )
            if key not in tables:
                with graph.inserting_before(node):
                    tables[key] = graph.call_function(_by_halves, tuple(angles))
            node.target, node.args = _rotate, (x, tables[key])
    graph.eliminate_dead_code()


def compute_once(graph: fx.Graph) -> None:
    """Inductor would take each cosine, and add up the residuals, again in each layer."""
    for node in list(graph.nodes):
        users = list(node.users)
        is_residual = kind_of(node) is aten.add and len(node.all_input_nodes) > 1 and len(users) > 1
        if is_residual or kind_of(node) in (aten.cos, aten.sin):
            with graph.inserting_after(node):
                once = graph.call_function(_in_memory, (node,))
            for user in users:
                user.replace_input_with(node, once)


def _rotation_operands(node: Any) -> tuple[fx.Node, ...] | None:
    """x, cos and sin, if it is x * cos + cat(-x[..., half:], x[..., :half]) * sin."""
    if kind_of(node) is not aten.add or node.kwargs:
        return None
    if [kind_of(it) for it in node.args] != [aten.mul, aten.mul]:
        return None
    (x, cos), (turned, sin) = (it.args for it in node.args)
    if kind_of(turned) is not aten.cat or turned.args[1:] != (-1,) or len(turned.args[0]) != 2:
        return None
    negated, low = turned.args[0]
    values = [getattr(it, "meta", {}).get("val") for it in (x, cos, sin)]
    if kind_of(negated) is not aten.neg or not all(isinstance(it, Tensor) for it in values):
        return None
    width = x.meta["val"].shape[-1]
    if width % 2 or any(it.shape[-1:] != (width,) for it in values):  # type: ignore[union-attr]
        return None
    halves = [_last_slice(it, x) for it in (low, negated.args[0])]
    return (x, cos, sin) if halves == [range(width // 2), range(width // 2, width)] else None


def _last_slice(node: Any, x: fx.Node) -> range | None:
    shape = x.meta["val"].shape
    if kind_of(node) is aten.slice and node.args[:2] == (x, len(shape) - 1) and node.args[3:]:
        return range(shape[-1])[slice(*node.args[2:])]
    return None


def _by_halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    signs = torch.arange(-1, 2, 2, device=sin.device)[:, None]
    return cos.unflatten(-1, (2, -1)), sin.unflatten(-1, (2, -1)) * signs


def _rotate(x: Tensor, table: tuple[Tensor, Tensor]) -> Tensor:
    x = x.unflatten(-1, (2, -1))
    return (x * table[0] + x.flip(-2) * table[1]).flatten(-2)


def _in_memory(x: Tensor) -> Tensor:
    """Inductor stores a value that is read by its strides."""
    return x.as_strided(x.shape, x.stride())
