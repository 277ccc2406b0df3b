"""A few of the families that tests/families/sweep.py tries, and what the exporter refuses."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from aotload_export.checkpoint import Checkpoint
from aotload_export.conversion import convert
from aotload_export.errors import ExportError
from aotload_export.export import export
from aotload_export.packing import padded
from aotload_export.traffic import bytes_per_token
from batches import logits_in_chunks
from sweep import difference, eager_logits, outcome
from tiny import VOCABULARY, reference_model, save_tiny_model


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_package_gives_transformers_logits_and_the_same_bits_in_any_batch(
    tmp_path: Path, family: str
) -> None:
    verdict, details = outcome(family, tmp_path)
    assert verdict == "matches", details


def test_a_token_reads_only_its_own_experts(tmp_path: Path) -> None:
    save_tiny_model(tmp_path, "mixtral", num_local_experts=4, num_hidden_layers=1)
    checkpoint = Checkpoint(str(tmp_path))
    graph, expected = convert(checkpoint.load()), 0
    for matrix in (it for it in graph.matrices.values() if it.is_multiplied):
        copies = checkpoint.config.num_experts_per_tok if matrix.experts else 1
        expected += copies * padded(torch.empty(matrix.outputs, matrix.inputs)).nbytes
    assert bytes_per_token(graph, torch.float32, None) == expected


def test_an_int4_package_with_experts_is_near(tmp_path: Path) -> None:
    """It has int8 and bf16 matrices too. With every expert chosen, rounding tips no choice."""
    save_tiny_model(tmp_path, "mixtral", num_local_experts=2, num_hidden_layers=1)
    weights = {name: it.clone() for name, it in load_file(tmp_path / "model.safetensors").items()}
    for matrix in (it for it in weights.values() if it.dim() == 2):  # four bits hold these exactly
        matrix.random_(-7, 8)[:, ::32] = -8
        matrix /= 32
    save_file(weights, tmp_path / "model.safetensors")
    export(str(tmp_path), tmp_path / "model.pt2", "cpu", "bf16", None, "int4")
    tokens = torch.randint(VOCABULARY, (20,))
    expected = reference_model(tmp_path)(tokens[None]).logits[0]
    logits = logits_in_chunks(tmp_path / "model.pt2", [tokens], longest_chunk=1)
    assert difference(logits, expected) < 0.05
    assert torch.equal(logits_in_chunks(tmp_path / "model.pt2", [tokens], longest_chunk=20), logits)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        "phi3",
        "smollm3",
        "qwen3_moe",
        "opt",
        "bart",
        "lfm2",
        "llama4_text",
        "mistral3",
        "qwen4_moe_text",
    ],
)
def test_a_graph_gives_transformers_logits(tmp_path: Path, family: str) -> None:
    verdict, details = outcome(family, tmp_path, is_eager=True)
    assert verdict == "matches", details


def test_the_context_ends_where_sparse_attention_may_differ_from_dense(tmp_path: Path) -> None:
    save_tiny_model(tmp_path, "qwen4_text", indexer_budget=12)
    assert convert(Checkpoint(str(tmp_path)).load()).limits == {
        "beyond that, its attention is sparse": 12
    }
    tokens = torch.randint(VOCABULARY, (30,))
    found, expected = (
        eager_logits(tmp_path, [tokens]),
        reference_model(tmp_path)(tokens[None]).logits[0],
    )
    assert difference(found[:12], expected[:12]) < 1e-4 < difference(found, expected)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("bert", "has an encoder"), ("whisper", "has an encoder"), ("bloom", "AttentionInterface")],
)
def test_another_kind_of_model_is_refused_before_its_weights_are_wanted(
    tmp_path: Path, family: str, cause: str
) -> None:
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match=cause):
        export(str(tmp_path), tmp_path / "model.pt2", "cpu", "bf16", None, None)


def test_projections_are_joined_and_a_router_is_not_quantized(tmp_path: Path) -> None:
    save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=16)
    matrices = convert(Checkpoint(str(tmp_path)).load()).matrices.values()
    assert [(it.experts, it.outputs, it.quantization("int4")) for it in matrices] == [
        (None, VOCABULARY, "int8"),
        (None, 96, "int4"),
        (None, 48, "int4"),
        (None, 16, None),
        (16, 40, "int4"),
        (16, 48, "int4"),
        (None, VOCABULARY, "int8"),
    ]


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("deepseek_v4", {}, "layers of the type compressed_sparse_attention"),
        ("minimax", {}, "MiniMaxLightningAttention mixes tokens"),
        ("bloom", {}, "does not use transformers' AttentionInterface"),
        ("falcon", {"alibi": True}, "Falcon"),
        ("doge", {}, "DogeAttention has a mask or a position bias of its own"),
        ("roberta", {}, "differ from transformers' own"),
        ("zamba", {}, "ZambaMambaMixer has a matmul"),
    ],
)
def test_a_family_is_refused_by_name(
    tmp_path: Path, family: str, fields: dict[str, Any], cause: str
) -> None:
    save_tiny_model(tmp_path, family, **fields)
    with pytest.raises(ExportError, match=f"'{family}' is not supported: .*{cause}"):
        convert(Checkpoint(str(tmp_path)).load())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.cumsum(1),
        lambda x: x.roll(1, 1),
        lambda x: x.roll(1),
        lambda x: x[:, torch.zeros_like(x[0, :, 0]).long()],
        lambda x: x.mean(1, keepdim=True).expand_as(x),
        lambda x: x.softmax(1),
        lambda x: x * x.max(),
        lambda x: x * x.shape[1],
        lambda x: x @ x.mT @ x,
        lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)),
    ],
)
def test_tokens_that_meet_outside_attention_are_found_however_faintly(
    tmp_path: Path, mix: Callable[[Tensor], Tensor]
) -> None:
    save_tiny_model(tmp_path, "llama", num_hidden_layers=1)
    model = Checkpoint(str(tmp_path)).load()
    model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1e-9 * mix(inputs[0]))
    with pytest.raises(
        ExportError, match=r"LlamaRMSNorm (mixes|computes with the number of) tokens"
    ):
        convert(model)
