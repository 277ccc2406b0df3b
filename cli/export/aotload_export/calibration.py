"""Rounds a model to int4 in one run over a built-in text, each matrix as the run reaches it.

The batch holds the text twice. The first copy meets the unrounded matrices and the second the
rounded ones, so each matrix can also make up for the errors of those before it.
"""

import pkgutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import functional

from .eager import Eager
from .errors import ExportError, summary, warn
from .format2 import Pieces
from .graph import BLOCK_ROWS, Graph, Matrix
from .packing import GROUP, pack_integers, padded
from .progress import step
from .rounding import Rounder
from .stored import PIECE_ELEMENTS, loaded

#: Twice as many tokens take twice the time, and lose no less.
TOKENS, SEQUENCE_TOKENS = 2048, 512
#: Every token attends to its sequence's first, whose errors therefore count many times.
FIRST_EMPHASIS = 8.0
#: The most elements in one copy's activation, for which wide models get fewer tokens.
ACTIVATION_ELEMENTS = 1 << 25
#: Each column takes a few calls of torch, which cost less when it is long.
BATCH_ROWS, BATCH_ELEMENTS = 4096, 1 << 24


@torch.no_grad()
def calibrate(
    graph: Graph, tokenizer: Path | None, spool: IO[bytes], title: str
) -> dict[str, Pieces]:
    """Packed matrices by name, which lie in `spool`. Those left out have no one input to fit."""
    survey = _Survey(graph)
    count = min(TOKENS, ACTIVATION_ELEMENTS // survey.widest)
    length = min([SEQUENCE_TOKENS, *graph.limits.values()])
    tokens = _sequences(tokenizer, survey.vocabulary, max(count // length, 1), length)
    rounding = _Rounding(graph, tokens, survey, spool)
    with step(title, lambda: f"{rounding.done / max(rounding.total, 1):.0%}, "):
        rounding.run()
    return {name: partial(_read, spool, span) for name, span in rounding.spans.items()}


def _sequences(tokenizer: Path | None, vocabulary: int, most: int, length: int) -> Tensor:
    """[at most `most`, `length`]."""
    start, text = _tokenize(tokenizer) if tokenizer else ([], [])
    start, text = ([it for it in ids if it < vocabulary] for ids in (start, text))
    own = length - len(start)
    if not 0 < own <= len(text):
        warn(
            "with no tokenizer that fits the model, int4 is fitted to random tokens and loses more"
        )
        generator = torch.Generator().manual_seed(0)
        return torch.randint(vocabulary, (most, length), generator=generator)
    ends = range(own, len(text) + 1, own)[:most]
    return torch.tensor([start + text[end - own : end] for end in ends])


def _tokenize(folder: Path) -> tuple[list[int], list[int]]:
    """What the model wants at the start of a sequence, and the built-in text."""
    import transformers  # it takes seconds, unless a model has been loaded

    library: Any = transformers
    # The exporter may be running from a zip.
    if not (data := pkgutil.get_data(__name__, "calibration.txt")):
        raise ExportError("the exporter lacks its calibration.txt")
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        start = [it for it in tokenizer.encode("a")[:1] if it == tokenizer.bos_token_id]
        return start, tokenizer.encode(data.decode(), add_special_tokens=False)
    except Exception as error:  # each kind of tokenizer has its own errors
        warn(f"transformers cannot use the tokenizer in {folder}: {summary(error)}")
        return [], []


def _read(spool: IO[bytes], span: range) -> Iterator[Tensor]:
    for start in span[::PIECE_ELEMENTS]:
        spool.seek(start)
        piece = bytearray(spool.read(min(PIECE_ELEMENTS, span.stop - start)))
        yield torch.frombuffer(piece, dtype=torch.uint8)


class _Twice(Eager):
    """The operators for a batch of two copies of `tokens`, which is [sequences, length]."""

    def __init__(self, graph: Graph, tokens: Tensor) -> None:
        self.tokens = tokens.flatten().repeat(2)
        places, length = torch.arange(len(self.tokens)), tokens.shape[1]
        super().__init__(graph, places % length, places // length)

    def run(self) -> None:
        self.graph.run(self, self.tokens, self.positions, torch.tensor([0]))


class _Survey(_Twice):
    """Finds how each matrix is used, from a run of a few tokens that multiplies nothing."""

    def __init__(self, graph: Graph) -> None:
        length = min([3, *graph.limits.values()])
        super().__init__(graph, torch.arange(length).flip(0)[None])
        #: The tokens that have an embedding.
        self.vocabulary = graph.vocabulary
        self.uses: Counter[str] = Counter()
        #: Matrices that are used once, on the first copy's rows and then the second's.
        self.paired: set[str] = set()
        #: The most elements that a token has in an input or an output.
        self.widest = 1
        self.run()

    def embedding(self, name: str, indices: Tensor) -> Tensor:
        if indices.equal(self.tokens):
            self.vocabulary = min(self.vocabulary, self.graph.matrices[name].outputs)
        return super().embedding(name, indices)

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        matrix, half = self.graph.matrices[name], len(x) // 2
        self.uses[name] += 1
        self.paired.discard(name)
        if len(x) % len(self.tokens) == 0:
            width = max(matrix.inputs, matrix.outputs) * len(x) // len(self.tokens)
            self.widest = max(self.widest, width)
            if self.uses[name] == 1 and x[:half].allclose(x[half:], rtol=1e-3, atol=1e-3):
                self.paired.add(name)
        # Any mild function of a row will do, if no two matrices have the same.
        columns = torch.arange(matrix.outputs)
        return (x[:, columns % matrix.inputs].tanh() / 8 + columns + self.uses.total()).sin()

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        return self.linear(name, x, None)


class _Rounding(_Twice):
    def __init__(self, graph: Graph, tokens: Tensor, survey: _Survey, spool: IO[bytes]) -> None:
        super().__init__(graph, tokens)
        self.paired, self.spool = survey.paired, spool
        self.chosen = {
            name: it
            for name, it in graph.matrices.items()
            if name in self.paired
            and it.quantization("int4") == "int4"
            and not (it.is_looked_up or it.kept_coding("int4"))
        }
        #: Where each rounded matrix lies in the spool.
        self.spans: dict[str, range] = {}
        self.done = 0
        self.total = sum((it.experts or 1) * it.outputs * it.inputs for it in self.chosen.values())

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        if name in self.chosen:
            y = self._round(name, self.chosen[name], x, self._emphasis(x))
            return y if bias is None else y.add_(bias)
        if name in self.paired and self.graph.matrices[name].role == "exact":
            # Both copies must choose the same experts, or their rows could not be compared.
            return super().linear(name, x[: len(x) // 2], bias).repeat(2, 1)
        return super().linear(name, x, bias)

    def expert_linear(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        if name not in self.chosen:
            return super().expert_linear(name, x, experts)
        matrix, experts = self.chosen[name], experts[: len(x) // 2].repeat(2)
        y, emphasis = x.new_empty(len(x), matrix.outputs), self._emphasis(x)
        for at, expert in enumerate(matrix.each_expert()):
            own = experts == at
            y[own] = self._round(name, expert, x[own], emphasis[own])
        return y

    def _emphasis(self, x: Tensor) -> Tensor:
        """Of each row. A token may have several."""
        positions = self.positions.repeat_interleave(len(x) // len(self.positions))
        return torch.where(positions == 0, FIRST_EMPHASIS, 1.0)

    def _round(self, name: str, matrix: Matrix, x: Tensor, emphasis: Tensor) -> Tensor:
        """Adds it to the spool, and gives the outputs of both copies."""
        if not x.norm().isfinite():
            raise ExportError(
                f"the inputs of {name} overflow or are NaN; check the model's weights"
            )
        half, y = len(x) // 2, x.new_empty(len(x), matrix.outputs)
        exact, drifted = x[:half], x[half:]
        rounder, drift = Rounder(_in_whole_groups(drifted), emphasis[half:]), exact - drifted
        start, column = self.spans[name].start if name in self.spans else self.spool.tell(), 0
        for rows in _batches(matrix):
            whole = rows if len(rows) % BLOCK_ROWS == rows.shape[1] % GROUP == 0 else padded(rows)
            integers, scales, errors = rounder.round(whole, drift @ whole[:, : matrix.inputs].T)
            if not (scales.isfinite().all() and errors.isfinite().all()):
                raise ExportError(f"{name} has a weight that is NaN, or too large for int4")
            self.spool.write(pack_integers(integers, scales, "int4").numpy().data)
            own, wanted = slice(column, column + len(rows)), exact @ rows.T
            y[:half, own] = wanted
            y[half:, own] = wanted.sub_(errors[:, : len(rows)])
            column, self.done = own.stop, self.done + rows.numel()
        self.spans[name] = range(start, self.spool.tell())
        return y


def _in_whole_groups(x: Tensor) -> Tensor:
    missing = -x.shape[1] % GROUP
    return functional.pad(x, (0, missing)) if missing else x


def _batches(matrix: Matrix) -> Iterator[Tensor]:
    """Its rows in f32, in whole blocks but for the last."""
    blocks = min(BATCH_ROWS, BATCH_ELEMENTS // matrix.inputs) // BLOCK_ROWS
    count, joined = max(blocks, 1) * BLOCK_ROWS, torch.cat(matrix.parts)
    return (loaded(joined[start : start + count]) for start in range(0, len(joined), count))
