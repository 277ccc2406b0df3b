"""The rounding to int4: of one matrix, and of a model."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor

from aotload_export import calibration
from aotload_export.checkpoint import Checkpoint
from aotload_export.conversion import convert
from aotload_export.eager import Eager
from aotload_export.errors import ExportError
from aotload_export.graph import Graph, Matrix, Operators
from aotload_export.packing import packed_shape, padded, round_to_nearest
from aotload_export.rounding import Rounder
from tiny import save_tiny_model


@pytest.fixture(autouse=True)
def seeded_and_short(monkeypatch: pytest.MonkeyPatch) -> None:
    torch.manual_seed(0)
    monkeypatch.setattr(calibration, "TOKENS", 512)
    monkeypatch.setattr(calibration, "SEQUENCE_TOKENS", 32)


def values(integers: Tensor, scales: Tensor) -> Tensor:
    return integers * scales.float().repeat_interleave(32, 1)


def nearest(rows: Tensor) -> Tensor:
    return values(*round_to_nearest(padded(rows), "int4"))[: len(rows), : rows.shape[1]]


def fitted(rows: Tensor, x: Tensor) -> Tensor:
    integers, scales, _ = Rounder(x, torch.ones(len(x))).round(rows, torch.zeros(len(x), len(rows)))
    assert integers.min() >= -8 and integers.max() <= 7
    return values(integers, scales)


def loss(rounded: Tensor, rows: Tensor, x: Tensor) -> float:
    return float((x @ (rounded - rows).T).square().sum())


def correlated(tokens: int, width: int) -> Tensor:
    return torch.randn(tokens, 12) @ torch.randn(12, width) + torch.randn(tokens, width) / 2


@pytest.mark.parametrize("first_token", [1, 1e4])
def test_inputs_that_it_has_not_seen_lose_far_less(first_token: float) -> None:
    rows, (seen, unseen) = torch.randn(48, 128), correlated(400, 128).chunk(2)
    seen[0] *= first_token
    assert loss(fitted(rows, seen), rows, unseen) < 0.25 * loss(nearest(rows), rows, unseen)


def test_earlier_errors_are_made_up_for_and_the_rest_is_returned() -> None:
    rows, x = torch.randn(48, 128), correlated(200, 128)
    wanted = 1.2 * x @ rows.T
    errors = wanted - x @ rows.T
    integers, scales, left = Rounder(x, torch.ones(len(x))).round(rows, errors)
    torch.testing.assert_close(left, wanted - x @ values(integers, scales).T, atol=1e-3, rtol=0)
    assert left.norm() < 0.4 * errors.norm()


def test_an_emphasized_token_loses_least() -> None:
    rows, x, emphasis = torch.randn(48, 128), torch.randn(200, 128), torch.ones(200)
    emphasis[0] = 8
    *_, errors = Rounder(x, emphasis).round(rows, torch.zeros(200, 48))
    assert errors[0].norm() < 0.6 * errors[1:].norm(dim=1).min()


@pytest.mark.parametrize(
    "inputs",
    [
        pytest.param(lambda: torch.zeros(0, 64), id="no tokens"),
        pytest.param(lambda: torch.zeros(9, 64), id="zeros"),
        pytest.param(lambda: torch.randn(1, 64), id="one token"),
        pytest.param(lambda: torch.ones(300, 64), id="all alike"),
        pytest.param(lambda: torch.randn(300, 64) * (torch.arange(64) < 32), id="dead columns"),
        pytest.param(lambda: torch.randn(300, 64) * 1e-30, id="tiny"),
        pytest.param(lambda: torch.randn(300, 64) * 1e12, id="huge"),
    ],
)
def test_inputs_that_tell_little_do_little_harm(inputs: Callable[[], Tensor]) -> None:
    rows = torch.randn(48, 64)
    rows[3], rows[4] = 0, 1e-12
    rounded = fitted(rows, inputs())
    assert not rounded[3:5].any()
    assert (rounded - rows).norm() < 1.15 * (nearest(rows) - rows).norm()


def test_weights_that_fit_exactly_are_kept() -> None:
    integers = torch.randint(-8, 8, (16, 64))
    integers[:, ::32] = -8
    rows = values(integers, torch.tensor([0.25, -0.5]).expand(16, 2))
    assert torch.equal(fitted(rows, correlated(50, 64)), rows)


def unpacked(packed: Tensor, matrix: Matrix) -> Tensor:
    blocks = packed.view(-1, *packed_shape(matrix.outputs, matrix.inputs, "int4"))
    assert len(blocks) == (matrix.experts or 1)
    scales = blocks[..., :32].contiguous().view(torch.float16).transpose(2, 3)
    pairs = blocks[..., 32:].unflatten(3, (4, 16, 4))
    nibbles = torch.cat([pairs & 15, pairs >> 4], dim=5).permute(0, 1, 4, 2, 3, 5).flatten(4)
    weights = ((nibbles - 8.0) * scales[..., None]).flatten(3).flatten(1, 2)
    weights = weights[:, : matrix.outputs, : matrix.inputs]
    return weights if matrix.experts else weights[0]


def calibrated(graph: Graph) -> dict[str, Tensor]:
    rounded = calibration.calibrate(graph, None, io.BytesIO(), "rounding")
    return {
        name: unpacked(torch.cat([*it()]), graph.matrices[name]) for name, it in rounded.items()
    }


def logits(graph: Graph, weights: dict[str, Tensor]) -> Tensor:
    matrices = graph.matrices | {name: Matrix([it]) for name, it in weights.items()}
    places = torch.arange(256)
    tokens = torch.randint(graph.vocabulary, [256], generator=torch.Generator().manual_seed(1))
    operators = Eager(replace(graph, matrices=matrices), places % 32, places // 32)
    return graph.run(operators, tokens, places % 32, places)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_a_model_loses_less_and_gets_the_same_weights_each_time(
    tmp_path: Path, family: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(calibration, "BATCH_ROWS", 64)
    monkeypatch.setattr(calibration, "PIECE_ELEMENTS", 1000)
    save_tiny_model(tmp_path, family)
    graph = convert(Checkpoint(str(tmp_path)).load())
    weights, again = calibrated(graph), calibrated(graph)
    assert weights.keys() == {name for name, it in graph.matrices.items() if it.role == "hidden"}
    assert all(torch.equal(it, again[name]) for name, it in weights.items())
    plain = {
        name: nearest(torch.cat([*graph.matrices[name].rows()])).reshape(it.shape)
        for name, it in weights.items()
    }
    ours, usual = (
        (logits(graph, it) - logits(graph, {})).square().sum() for it in (weights, plain)
    )
    assert ours < 0.8 * usual


def graph_of(layers: Callable[[Operators, Tensor], Tensor], **weights: Tensor) -> Graph:
    def run(operators: Operators, tokens: Tensor, _: Tensor, rows: Tensor) -> Tensor:
        return layers(operators, operators.embedding("table", tokens))[rows]

    matrices = {name: Matrix([it]) for name, it in weights.items()}
    table = Matrix([torch.randn(32, 32)], "vocabulary", is_looked_up=True)
    return Graph(run, {}, matrices | {"table": table}, [], [], 32, {})


def test_an_expert_that_gets_no_token_is_rounded_too() -> None:
    def layers(operators: Operators, x: Tensor) -> Tensor:
        return operators.expert_linear("experts", x, (x[:, 0] > 0).long() * 2)

    experts = torch.randn(3, 32, 32)
    rounded = calibrated(graph_of(layers, experts=experts))["experts"]
    assert (rounded[1] - experts[1]).norm() < (nearest(experts[1]) - experts[1]).norm()


def test_a_matrix_without_one_input_in_the_tokens_order_is_left_out() -> None:
    def layers(operators: Operators, x: Tensor) -> Tensor:
        x = operators.linear("looped", operators.linear("looped", x, None), None)
        streams = operators.linear("by_stream", torch.cat([x, -x / 2]), None)
        return operators.linear("plain", streams.view(2, -1, 32).sum(0), None)

    weights = {name: torch.randn(32, 32) for name in ("looped", "by_stream", "plain")}
    assert calibrated(graph_of(layers, **weights)).keys() == {"plain"}


@pytest.mark.parametrize("weight", [1e7, torch.inf, torch.nan])
def test_a_weight_that_has_no_scale_is_refused(weight: float) -> None:
    rows = torch.randn(32, 32)
    rows[5, 7] = weight
    graph = graph_of(lambda operators, x: operators.linear("layer", x, None), layer=rows)
    with pytest.raises(ExportError, match="layer has a weight"):
        calibrated(graph)


def test_each_sequence_of_the_text_starts_as_the_tokenizer_would(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    words = {"?": 0, "<s>": 1, "The": 2, "ferry": 3, "was": 4, "an": 99}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = '{"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}'
    (tmp_path / "tokenizer_config.json").write_text(settings)
    found = calibration._sequences(tmp_path, vocabulary=10, most=2, length=3)
    assert found.tolist() == [[1, 2, 3], [1, 4, 0]]
    assert "warning" not in capsys.readouterr().err

    (tmp_path / "tokenizer.json").write_text("{")
    assert calibration._sequences(tmp_path, vocabulary=10, most=2, length=3).shape == (2, 3)
    warnings = capsys.readouterr().err
    assert "cannot use the tokenizer" in warnings and "random tokens" in warnings
