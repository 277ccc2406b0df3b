"""Traces transformers' own forward pass, on blank weights and for any number of tokens."""

import contextlib
import inspect
import io
import logging
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from .errors import UnsupportedError, summary
from .graph import Attention
from .indexers import dense_attention
from .interfaces import Recorder
from .recurrences import Recurrences
from .stored import Stored

#: How far masks are checked in a model that names no context.
_LONG_CONTEXT = 1 << 17


@dataclass
class Trace:
    graph: fx.Graph
    #: The placeholders that are parameters or buffers, each with its name and its value.
    constants: dict[fx.Node, tuple[str, Tensor]]
    tokens: fx.Node
    positions: fx.Node
    rows: fx.Node
    attentions: list[Attention]
    states: list[int]
    limits: dict[str, int]


def trained_context(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    found = (getattr(config, name, None) for name in names)
    return next((it for it in found if isinstance(it, int) and it > 0), None)


def check_interface(model: Any) -> None:
    """A clearer reason than the one for which its trace would fail."""
    sources = {inspect.getmodule(type(it)) for it in model.modules()}
    names = {name for it in sources if _is_family(it) for name in vars(it)}
    if not names & {"ALL_ATTENTION_FUNCTIONS", "causal_conv1d_fn"}:
        raise UnsupportedError("its attention does not use transformers' AttentionInterface")


def _is_family(source: Any) -> bool:
    return source is not None and source.__name__.startswith("transformers.models.")


class _FlatCall(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        # With a mask, transformers does not look for packed sequences in the positions.
        inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            inputs["position_ids"] = positions[None]
        selections = []

        def select_rows(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            selections.append(arguments[0].index_select(-2, rows))
            return selections[-1]

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(select_rows) if head else contextlib.nullcontext():
            logits: Tensor = self.model(**inputs, use_cache=False, return_dict=True).logits
        if logits.dim() != 3 or logits.shape[0] != 1:
            raise UnsupportedError("it does not give one row of logits for each token")
        return logits[0] if selections else logits[0].index_select(0, rows)


def trace(model: Any) -> Trace:
    check_interface(model)
    recorder, recurrences, dynamic = Recorder(), Recurrences(), torch.export.Dim.DYNAMIC
    inputs = (torch.zeros(3, dtype=torch.int64), torch.arange(3), torch.arange(2))
    with (
        dense_attention(model, recorder),
        recorder.installed(model),
        recurrences.installed(model),
        _fixed_frequencies(model, recorder.limits),
        _blank_matrices(model) as originals,
        _quiet(),
        torch.no_grad(),
    ):
        try:
            program = torch.export.export(
                _FlatCall(model), inputs, dynamic_shapes=[{0: dynamic}] * 3, strict=False
            )
        except UnsupportedError:
            raise
        except Exception as error:  # the model's own code can raise anything
            raise UnsupportedError(_tracing_problem(error)) from error
    if not recorder.attentions and not recurrences.states:
        raise UnsupportedError("its attention does not use transformers' AttentionInterface")
    recorder.check_masks(min(trained_context(model) or _LONG_CONTEXT, 1 << 20))

    *lifted, tokens, positions, rows = program.graph.find_nodes(op="placeholder", sort=False)
    values, constants = program.state_dict | program.constants, {}
    names: dict[int, str] = {}  # tied weights go by their first name
    for node, spec in zip(lifted, program.graph_signature.input_specs, strict=False):
        value: Any = values[str(spec.target)]
        value = originals.get(value.data_ptr(), value)
        name = str(spec.target).removeprefix("model.").removeprefix(f"{model.base_model_prefix}.")
        constants[node] = (names.setdefault(id(value), name), value)
    # Where the code has compared the length with a number, the trace holds only up to there.
    lengths = program.range_constraints[tokens.meta["val"].shape[0].node.expr]
    if lengths.upper < 1 << 31:
        recorder.limits["its code changes course at that length"] = int(lengths.upper)
    layers = (recorder.attentions, recurrences.states)
    return Trace(program.graph, constants, tokens, positions, rows, *layers, recorder.limits)


def _tracing_problem(error: BaseException) -> str:
    """Names the innermost module that was running."""
    owner, traceback = "its code", error.__traceback__
    while traceback:
        module = traceback.tb_frame.f_locals.get("self")
        if isinstance(module, nn.Module) and _is_family(inspect.getmodule(type(module))):
            owner = type(module).__name__
        traceback = traceback.tb_next
    if "DataDependent" in type(error).__name__:
        return f"{owner} branches on the values of its input"
    if "specialized" in str(error):
        return f"{owner} loops over the tokens"
    return f"{owner} cannot be traced for a flat batch ({summary(error)})"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch prints the whole graph when a trace fails."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _blank_matrices(model: Any) -> Iterator[dict[int, Tensor]]:
    """Gives the `Stored` tensors by the addresses of the blanks that replace them."""
    blanks: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for table in (it for each in model.modules() for it in (each._parameters, each._buffers)):
            for name, tensor in list(table.items()):
                if not isinstance(tensor, Stored):
                    continue
                if id(tensor) not in blanks:
                    # Linux grants a read-only mapping of any size.
                    zeros = mmap.mmap(-1, tensor.numel() * 4 + 4, mmap.MAP_PRIVATE, mmap.PROT_READ)
                    blank = torch.frombuffer(zeros, dtype=torch.float32)[:-1].view(tensor.shape)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    blanks[id(tensor)] = nn.Parameter(blank, False) if is_parameter else blank
                    originals[blank.data_ptr()] = tensor
                stack.enter_context(mock.patch.dict(table, {name: blanks[id(tensor)]}))
        yield originals


@contextlib.contextmanager
def _fixed_frequencies(model: Any, limits: dict[str, int]) -> Iterator[None]:
    """Two kinds of RoPE change every token's angles once a sequence is long. We stop before."""

    def fixed(module: Any, kind: str, layer_type: str | None = None) -> str:
        if kind == "longrope":
            fields = module.config.rope_parameters
            limit = fields.get(layer_type, fields)["original_max_position_embeddings"]
        elif "dynamic" in kind:
            limit = module.original_max_seq_len
        else:
            return kind
        cause = f"its {kind} RoPE changes with the sequence's length"
        limits[cause] = min(limit, limits.get(cause, limit))
        return "default"

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            kinds: Any = getattr(module, "rope_type", None)
            if isinstance(kinds, dict):
                kinds = {layer: fixed(module, kind, layer) for layer, kind in kinds.items()}
            elif isinstance(kinds, str):
                kinds = fixed(module, kinds)
            else:
                continue
            stack.enter_context(mock.patch.object(module, "rope_type", kinds))
        yield
