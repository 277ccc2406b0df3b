"""Turns a trace into a `Graph`: each use of a matrix becomes one of our operators."""

from typing import Any

import torch
from torch import Tensor, fx

from .errors import UnsupportedError
from .graph import Graph, Matrix, Operators
from .independence import check_independence, kind_of, owner_of
from .interfaces import ATTENTION, EXPERT_LINEAR
from .recurrences import CAUSAL_CONVOLUTION, SCAN
from .simplification import (
    avoid_complex_numbers,
    compute_once,
    count_by_positions,
    drop_no_ops,
    streamline_rotations,
)
from .stored import Stored, coding_of, loaded
from .tracing import Trace

aten = torch.ops.aten

_TRANSPOSES = {aten.t, aten.numpy_T, aten.mT, aten.transpose}
_VIEWS = _TRANSPOSES | {aten.slice, aten.select, aten.reshape, aten.permute}
_MATMULS = {aten.linear, aten.addmm, aten.matmul, aten.mm, aten.bmm, aten.baddbmm, aten.einsum}
_CHOICES = {aten.topk, aten.sort, aten.argsort, aten.argmax, aten.max}
_LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather}
#: A constant that is no `Matrix` is held in memory, in f32.
_LARGEST_CONSTANT = 1 << 25
#: A matrix with fewer outputs is a gate.
FEW_OUTPUTS = 16
_FEW_TERMS = 8


def rewrite(trace: Trace, trained_context: int | None) -> Graph:
    drop_no_ops(trace)
    count_by_positions(trace)
    check_independence(trace)
    limits = dict(trace.limits)
    if trained_context and any(kind_of(it) in _LOOKUPS for it in _of_positions_alone(trace)):
        limits["its table of positions ends there"] = trained_context
    vocabulary = trace.graph.output_node().all_input_nodes[0].meta["val"].shape[1]
    rewriter = _Rewriter(trace, vocabulary)
    rewriter.run()
    avoid_complex_numbers(trace.graph)
    streamline_rotations(trace.graph)
    compute_once(trace.graph)
    module = fx.GraphModule(torch.nn.Module(), trace.graph)
    return Graph(
        lambda *inputs: module.forward(*inputs)[0],
        rewriter.constants,
        rewriter.matrices,
        trace.attentions,
        trace.states,
        vocabulary,
        limits,
    )


def _of_positions_alone(trace: Trace) -> set[fx.Node]:
    def reached(start: fx.Node) -> set[fx.Node]:
        found = {start}
        for node in trace.graph.nodes:
            if isinstance(node.meta.get("val"), Tensor) and found.intersection(
                node.all_input_nodes
            ):
                found.add(node)
        return found

    return reached(trace.positions) - reached(trace.tokens)


class _Rewriter:
    def __init__(self, trace: Trace, vocabulary: int) -> None:
        self.trace, self.graph, self.vocabulary = trace, trace.graph, vocabulary
        self.known = dict(trace.constants)
        self.constants: dict[str, Tensor] = {}
        self.matrices: dict[str, Matrix] = {}
        self._names: dict[tuple[str, ...], str] = {}
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            self.operators = self.graph.placeholder("operators")

    def run(self) -> None:
        self._fold_views()
        self._put_matrices_last()
        routers = self._routers()
        for node in list(self.graph.nodes):
            if node._erased:  # it has joined an earlier projection
                continue
            with self.graph.inserting_before(node):
                if self._as_linear(node):
                    group = [node] if node in routers else self._siblings(node, routers)
                    self._linear(group, is_exact=node in routers)
                else:
                    self._other(node)
        self.graph.eliminate_dead_code()
        self._bind_constants()
        self._follow_device()

    def _fold_views(self) -> None:
        """A view of a matrix is a matrix too, and its name says which view."""
        for node in self.graph.nodes:
            kind, (source, *others) = kind_of(node), node.all_input_nodes or [None]
            if source not in self.known:
                continue
            name, value = self.known[source]
            if kind and node.target._schema.is_mutable:
                raise UnsupportedError(f"{owner_of(node)} changes {name} as it runs")
            if kind in _VIEWS and not others and isinstance(value, Stored):
                view = node.target(value, *node.args[1:], **node.kwargs)
                is_transpose = kind in _TRANSPOSES and value.dim() == 2
                self.known[node] = (_flipped(name) if is_transpose else f"{name}_{node.name}", view)

    def _put_matrices_last(self) -> None:
        """`W @ x` becomes `linear(x.mT, W).mT`."""
        call = self.graph.call_function
        for node in self.graph.find_nodes(op="call_function", target=aten.matmul.default):
            weight, x = node.args
            if weight in self.known and isinstance(self.known[weight][1], Stored):
                with self.graph.inserting_before(node):
                    y = call(aten.linear.default, (call(aten.mT.default, (x,)), weight))
                    self._replace(node, call(aten.mT.default, (y,)))

    def _evaluated(self, node: fx.Node) -> tuple[str, Tensor]:
        """The value of a node that depends on one constant alone, and that constant's name."""
        if node in self.known:
            return self.known[node][0], loaded(self.known[node][1])
        if not node.all_input_nodes:
            return node.name, node.target(*node.args, **node.kwargs)  # type: ignore[operator]
        if len(node.all_input_nodes) > 1:
            raise UnsupportedError(f"{owner_of(node)} computes the weights of its convolution")
        name, value = self._evaluated(node.all_input_nodes[0])
        return name, node.target(value, *node.args[1:], **node.kwargs)  # type: ignore[operator]

    def _as_linear(self, node: Any) -> tuple[fx.Node, str, Tensor, Any] | None:
        """Its input, its matrix's name and [outputs, inputs], and its bias."""
        kind, padded = kind_of(node), [*node.args, node.kwargs.get("bias")]
        if kind in (aten.linear, aten.matmul, aten.mm):
            x, weight, bias = padded[:3]
        elif kind is aten.addmm and not node.kwargs:
            bias, x, weight = node.args
        else:
            return None
        if weight not in self.known or (bias is not None and bias not in self.known):
            return None
        name, value = self.known[weight]
        if value.dim() != 2:
            return None
        return (x, name, value, bias) if kind is aten.linear else (x, _flipped(name), value.T, bias)

    def _routers(self) -> set[fx.Node]:
        """The linear layers that choose experts, and the gates."""
        found, choosing = set(), set()
        for node in reversed(self.graph.nodes):
            is_choosing = kind_of(node) in _CHOICES or any(it in choosing for it in node.users)
            if layer := self._as_linear(node):
                if is_choosing or len(layer[2]) < FEW_OUTPUTS:
                    found.add(node)
            elif is_choosing and isinstance(node.meta.get("val"), Tensor | tuple | list):
                choosing.add(node)
        return found

    def _siblings(self, node: fx.Node, routers: set[fx.Node]) -> list[fx.Node]:
        """The projections of its input, which one call computes faster."""
        x, _, own, _ = self._as_linear(node)  # type: ignore[misc]
        if any(kind_of(it) and it.target._schema.is_mutable for it in x.users):  # type: ignore[union-attr]
            return [node]
        linears = ((it, self._as_linear(it)) for it in sorted(x.users) if it not in routers)
        return [
            it
            for it, layer in linears
            if layer and layer[0] is x and coding_of(layer[2]) == coding_of(own)
        ]

    def _linear(self, group: list[fx.Node], is_exact: bool) -> None:
        inputs, names, parts, biases = zip(*filter(None, map(self._as_linear, group)), strict=True)
        name = self._matrix(names, list(parts), is_exact)
        self.matrices[name].is_multiplied = True
        bias = None
        if any(biases):
            values = [
                loaded(self.known[it][1]) if it else torch.zeros(len(part))
                for it, part in zip(biases, parts, strict=True)
            ]
            sources = tuple(self.known[it][0] if it else "" for it in biases)
            bias = self._constant(self._name(sources, f"{name}.bias"), torch.cat(values))
        joined = self.graph.call_function(linear, (self.operators, name, inputs[0], bias))
        start = 0
        for node, part in zip(group, parts, strict=True):
            with self.graph.inserting_before(node):
                own = self.graph.call_function(aten.narrow.default, (joined, -1, start, len(part)))
            self._replace(node, own)
            start += len(part)

    def _other(self, node: Any) -> None:
        kind, args, call = kind_of(node), node.args, self.graph.call_method
        if node.target is ATTENTION:
            self._replace(node, call("attention", (self.operators, args[4], *args[:4])))
        elif node.target is SCAN:
            self._replace(node, call("scan", (self.operators, args[5], *args[:5])))
        elif node.target is CAUSAL_CONVOLUTION:
            source, taps = self._evaluated(args[1])
            weight = self._constant(self._name(("taps", source), f"{source}_taps"), taps)
            self._replace(
                node, call("causal_convolution", (self.operators, args[2], args[0], weight))
            )
        elif node.target is EXPERT_LINEAR and args[1] in self.known:
            source, value = self.known[args[1]]
            name = self._matrix((source,), [value], is_exact=False)
            self.matrices[name].is_multiplied = True
            self._replace(node, call("expert_linear", (self.operators, name, args[0], args[2])))
        elif kind is aten.embedding and args[0] in self.known:
            source, value = self.known[args[0]]
            name = self._matrix((source,), [value], is_exact=len(value) < self.vocabulary)
            self.matrices[name].is_looked_up = True
            arguments = (self.operators, name, args[1])
            self._replace(node, self.graph.call_function(_embedding, arguments))
        elif kind in (aten.matmul, aten.bmm) and _is_short_sum(node):
            node.target = _short_matmul
        elif kind in _MATMULS or node.target is EXPERT_LINEAR:
            problem = "has a matmul that is neither a linear layer nor attention"
            raise UnsupportedError(f"{owner_of(node)} {problem}")

    def _replace(self, node: fx.Node, new: fx.Node) -> None:
        new.meta = node.meta
        node.replace_all_uses_with(new)
        self.graph.erase_node(node)

    def _name(self, sources: tuple[str, ...], wanted: str) -> str:
        """The same for the same sources, and else one that is free."""
        if sources not in self._names:
            while wanted in self._names.values():
                wanted += "_"
            self._names[sources] = wanted
        return self._names[sources]

    def _matrix(self, sources: tuple[str, ...], parts: list[Tensor], is_exact: bool) -> str:
        first, *others = (it.removesuffix("_t").removesuffix(".weight") for it in sources)
        joined = "_".join([first, *(it.rpartition(".")[2] for it in others)])
        name = self._name(("matrix", *sources), joined)
        matrix = self.matrices.setdefault(name, Matrix(parts))
        self._name(("packed", name), f"{name}.weight")  # so that no constant takes it
        if is_exact:
            matrix.role = "exact"
        elif matrix.outputs >= self.vocabulary and not others and self._is_outermost(sources[0]):
            matrix.role = "vocabulary"
        return name

    def _is_outermost(self, name: str) -> bool:
        """As opposed to being in one of a list of layers."""
        return not any(it.isdigit() for it in name.split("."))

    def _constant(self, name: str, value: Tensor) -> fx.Node:
        if name not in self.constants:
            # A copy, because torch writes out the whole storage behind each tensor.
            copy = loaded(value).detach().clone(memory_format=torch.contiguous_format)
            self.constants[name] = copy
        return self.graph.call_method("constant", (self.operators, name))

    def _bind_constants(self) -> None:
        for node, (name, value) in reversed(self.known.items()):
            if node.users:
                if value.numel() > _LARGEST_CONSTANT:
                    user = owner_of(next(iter(node.users)))
                    raise UnsupportedError(f"{user} uses {name} as neither a matrix nor a table")
                with self.graph.inserting_before(min(node.users)):
                    node.replace_all_uses_with(self._constant(self._name((name,), name), value))
            if not node._erased:
                self.graph.erase_node(node)

    def _follow_device(self) -> None:
        """The trace was made on the CPU."""
        with self.graph.inserting_after(self.trace.rows):
            device = self.graph.call_function(getattr, (self.trace.tokens, "device"))

        def moved(arguments: Any) -> Any:
            return fx.node.map_aggregate(
                arguments, lambda it: device if isinstance(it, torch.device) else it
            )

        for node in self.graph.nodes:
            node.args, node.kwargs = moved(node.args), moved(node.kwargs)


def _flipped(name: str) -> str:
    return name.removesuffix("_t") if name.endswith("_t") else f"{name}_t"


def _is_short_sum(node: Any) -> bool:
    """Such as the outer product of positions and frequencies."""
    left, right = (it.meta["val"] for it in node.args)
    terms = left.shape[-1]
    return min(left.dim(), right.dim()) > 1 and isinstance(terms, int) and terms <= _FEW_TERMS


def _short_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Unlike a library's matmul, it adds in one order for every batch."""
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def linear(operators: Operators, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
    y = operators.linear(name, x.reshape(-1, x.shape[-1]), bias)
    return y.view(*x.shape[:-1], y.shape[1])


def _embedding(operators: Operators, name: str, indices: Tensor) -> Tensor:
    rows = operators.embedding(name, indices.flatten())
    return rows.view(*indices.shape, rows.shape[1])
