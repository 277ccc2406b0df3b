"""The exporter against transformers, and its refusals."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from aotload_export import export as exporter
from aotload_export import stored
from aotload_export.checkpoint import Checkpoint
from aotload_export.conversion import convert
from aotload_export.eager import Eager
from aotload_export.errors import ExportError
from aotload_export.format2 import Format2, topk_by_ranks
from aotload_export.graph import Graph
from random_checkpoint import save_random_model
from tiny import reference_model, save_tiny_model

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def graph_of(folder: Path) -> Graph:
    return convert(Checkpoint(str(folder)).load())


def assert_gives_logits_of(reference: Any, folder: Path) -> Tensor:
    tokens = torch.randint(50, (24,), generator=torch.Generator().manual_seed(0))
    graph, positions = graph_of(folder), torch.arange(24)
    logits = graph.run(Eager(graph, positions, positions * 0), tokens, positions, positions)
    torch.testing.assert_close(logits, reference(tokens[None]).logits[0], atol=5e-5, rtol=1e-4)
    return logits


def edit_config(folder: Path, **fields: Any) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
        ("llama", {"rope_parameters": LLAMA_3_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 99.0}}),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"num_key_value_heads": 2, "sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}),
    ],
)
def test_the_graph_gives_transformers_logits(
    tmp_path: Path, family: str, fields: dict[str, Any]
) -> None:
    assert_gives_logits_of(save_random_model(tmp_path, family, **fields), tmp_path)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_oss", "deepseek_v3"])
def test_the_graph_has_soft_caps_sinks_experts_and_narrow_values(
    tmp_path: Path, family: str
) -> None:
    save_tiny_model(tmp_path, family)
    assert_gives_logits_of(reference_model(tmp_path), tmp_path)


def test_rope_scaling_beside_rope_parameters_counts(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    plain = assert_gives_logits_of(save_random_model(tmp_path, "qwen3", head_dim=16), tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    edit_config(tmp_path, rope_scaling=yarn)
    assert (assert_gives_logits_of(reference_model(tmp_path), tmp_path) - plain).abs().max() > 0.01
    assert "has both rope_scaling and rope_parameters" in capsys.readouterr().err


@pytest.mark.parametrize("stale", ["model_old.safetensors", "model-00009-of-00009.safetensors"])
def test_a_stale_file_of_weights_is_not_read(tmp_path: Path, stale: str) -> None:
    reference = save_random_model(tmp_path)
    save_file({"model.norm.weight": torch.ones(48)}, tmp_path / stale)
    assert_gives_logits_of(reference, tmp_path)


def test_shards_with_no_index_are_read_unless_two_hold_one_tensor(tmp_path: Path) -> None:
    reference = save_random_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_gives_logits_of(reference, tmp_path)
    shutil.copy(min(tmp_path.glob("model-*")), tmp_path / "model-00009-of-00009.safetensors")
    with pytest.raises(ExportError, match="and in another shard"):
        graph_of(tmp_path)


def test_a_shard_that_the_index_names_must_be_there(tmp_path: Path) -> None:
    save_random_model(tmp_path)
    (lost := max(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(ExportError, match=f"cannot read {lost}"):
        graph_of(tmp_path)


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path: Path) -> None:
    untied = save_random_model(tmp_path, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_gives_logits_of(untied, tmp_path)


def test_a_head_that_repeats_the_table_is_stored_once(tmp_path: Path) -> None:
    save_tiny_model(tmp_path, "llama", tie_word_embeddings=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    weights = {name: it.clone() for name, it in weights.items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)
    matrices = graph_of(tmp_path).matrices
    assert [name for name, it in matrices.items() if it.role == "vocabulary"] == ["embed_tokens"]


def test_a_mistral_with_layer_types_has_a_window_only_where_they_say(tmp_path: Path) -> None:
    everywhere = save_random_model(tmp_path, "mistral", sliding_window=5)
    before = assert_gives_logits_of(everywhere, tmp_path)
    edit_config(tmp_path, layer_types=["full_attention", "sliding_attention"])
    assert (assert_gives_logits_of(reference_model(tmp_path), tmp_path) - before).abs().max() > 0.01
    assert [it.window for it in graph_of(tmp_path).attentions] == [0, 5]


def test_a_repository_s_own_code_is_never_run(tmp_path: Path) -> None:
    reference = save_random_model(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it was run')")
    edit_config(
        tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    assert_gives_logits_of(reference, tmp_path)
    edit_config(tmp_path, model_type="own")
    with pytest.raises(ExportError, match="no architecture 'own', and a repository's own code"):
        graph_of(tmp_path)


QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 1}


@pytest.mark.parametrize("kind", [None, "int8", "int4"])
def test_packed_weights_are_the_same_in_pieces(tmp_path, monkeypatch, kind):
    save_random_model(tmp_path, "qwen2", **QUANTIZABLE)
    module = Format2(graph_of(tmp_path), torch.float32, kind, torch.device("cpu"))

    def packed():
        return [it.flatten() for pieces in module.deferred.values() for it in pieces()]

    whole = packed()
    monkeypatch.setattr(stored, "PIECE_ELEMENTS", 500)
    assert len(packed()) > len(whole) and torch.equal(torch.cat(packed()), torch.cat(whole))


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"model_type": "t5"}, "'t5' has an encoder, and is not a causal language model"),
        ({"model_type": None}, "has no model_type"),
        ({"hidden_act": "unknown"}, "'unknown'"),
        ({"rope_parameters": {"rope_type": "unknown"}}, "'unknown'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"is_causal": False}, "mask is not causal|without a causal mask"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"intermediate_size": 41}, r"is \[48, 40\], and should be \[48, 41\]"),
        ({"num_hidden_layers": "two"}, "wrong value.*num_hidden_layers"),
        ({"vocab_size": -1}, "negative dimension -1"),
        ({"rms_norm_eps": "1e-5"}, "wrong value.*rms_norm_eps"),
        ({"rms_norm_eps": -100.0}, "NaN"),
        ({"tie_word_embeddings": "false"}, "wrong value.*tie_word_embeddings"),
        ({"rope_parameters": "llama3"}, "wrong value"),
        ({"rope_parameters": {"rope_theta": [1]}}, "transformers cannot load|wrong value"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(
    tmp_path: Path, fields: dict[str, Any], phrase: str
) -> None:
    save_random_model(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ExportError, match=phrase):
        graph_of(tmp_path)


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32}
LONGROPE |= {"rope_theta": 99.0, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 99.0}


@pytest.mark.parametrize(
    ("family", "fields", "limit", "cause"),
    [
        ("gpt2", {}, 64, "table of positions"),
        ("gptj", {}, 64, "table of positions"),
        ("llama", {"rope_parameters": DYNAMIC}, 64, "dynamic RoPE"),
        ("llama", {"rope_parameters": LONGROPE}, 32, "longrope RoPE"),
        ("llama4_text", {"moe_layers": []}, 24, "in chunks"),
    ],
)
def test_the_context_ends_where_the_package_would_be_wrong(
    tmp_path: Path, family: str, fields: dict[str, Any], limit: int, cause: str
) -> None:
    save_tiny_model(tmp_path, family, **fields)
    assert_gives_logits_of(reference_model(tmp_path), tmp_path)
    assert exporter._read(Checkpoint(str(tmp_path)), None)[1] == limit
    with pytest.raises(ExportError, match=f"only {limit} tokens: .*{cause}"):
        exporter._read(Checkpoint(str(tmp_path)), limit + 1)


def export(binary: str, folder: Path, *flags: str) -> subprocess.Popen[str]:
    """Of `folder/model`, over an old `folder/model.pt2`."""
    (folder / "model.pt2").write_text("old")
    command = [binary, "export", folder / "model", "-o", folder / "model.pt2", *flags]
    return subprocess.Popen(
        [*command, "--python", sys.executable], stderr=subprocess.PIPE, text=True
    )


def names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def test_the_command_writes_one_package_that_says_what_its_weights_are(tmp_path, binary, aotload):
    save_tiny_model(tmp_path / "model", "mixtral", tie_word_embeddings=True)
    process = export(binary, tmp_path, "--dtype", "fp32", "--max-seq-length", "40")
    log = process.communicate()[1]
    assert (process.returncode, names_in(tmp_path)) == (0, ["model", "model.pt2"]), log
    with ZipFile(tmp_path / "model.pt2") as package:
        (name,) = (it for it in package.namelist() if it.endswith("aotload_manifest.json"))
        manifest = json.loads(package.read(name))
    assert set(manifest["weights"].values()) == {"tied", "dense", "expert"}
    assert manifest["exporter"] >= 1
    prompt = torch.tensor([[3, 1, 4, 1, 5]])
    expected = reference_model(tmp_path / "model")(prompt).logits[0, -1].argmax().item()
    flags = ["--prompt-ids", "3,1,4,1,5", "--temperature", 0, "--max-new-tokens", 1]
    report = aotload("generate", tmp_path / "model.pt2", *flags)
    assert (report["context_length"], report["tokens"]) == (40, [expected])


@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_failed_or_interrupted_export_keeps_the_old_file_and_adds_none(
    tmp_path: Path, binary: str, monkeypatch: pytest.MonkeyPatch, number: signal.Signals | None
) -> None:
    save_random_model(tmp_path / "model")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "model"))
    if number is None:
        (tmp_path / "model/config.json").write_text("{")
    with export(binary, tmp_path) as process:
        if number:
            assert any(line.startswith("2/3") for line in process.stderr)
            process.send_signal(number)
        log = process.stderr.read()
    assert names_in(tmp_path) == ["model", "model.pt2"]
    assert (tmp_path / "model.pt2").read_text() == "old"
    if number != signal.SIGKILL:
        assert process.returncode == 1 and "Traceback" not in log
        assert log.splitlines()[-1].startswith(
            "error: interrupted" if number else "error: cannot read"
        )


@pytest.mark.parametrize("largest", [True, False])
def test_the_gpus_topk_is_torchs(largest):
    x = torch.randn(3, 40, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(topk_by_ranks(x, 7, 1, largest), tuple(x.topk(7, 1, largest)))
    assert topk_by_ranks(torch.zeros(4), 3, largest=largest)[1].tolist() == [0, 1, 2]
    assert topk_by_ranks(torch.full((4,), torch.nan), 3, largest=largest)[1].max() < 4


def test_code_that_calls_what_aotload_lacks_is_refused(binary, monkeypatch):
    monkeypatch.setenv("AOTLOAD_PROGRAM", binary)
    fixtures = Path(__file__).parents[2] / "fixtures/artifacts"
    exporter._check_imports(fixtures / "2.16-format-2.pt2")
    with pytest.raises(ExportError, match=r"the model calls _ZN2at.*which aotload lacks"):
        exporter._check_imports(fixtures / "2.5-linked.so")
