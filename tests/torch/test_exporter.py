"""The exporter against transformers, and its refusals."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch._inductor.codecache  # torch 2.10 uses it in a load without importing it
from torch import Tensor

from aotload_export import checkpoint
from aotload_export.decoder import Decoder
from aotload_export.errors import ExportError
from aotload_export.weights import Source, deferred_pieces
from random_checkpoint import save_random_model

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def decoder_of(folder: Path, quantize: str | None = None) -> Decoder:
    """With its blank tensors filled in."""
    source = Source(
        checkpoint.Checkpoint(str(folder)), torch.float32, torch.device("cpu"), quantize
    )
    model = Decoder(source, context=40)
    for name, pieces in deferred_pieces(model).items():
        model.get_buffer(name).view(-1).copy_(torch.cat([it.flatten() for it in pieces()]))
    return model


def last_logits(run: Callable[..., Tensor], tokens: Tensor) -> tuple[Tensor, list[int]]:
    """Of a prompt in two chunks and then of single tokens, and where each of those ends."""
    ends, positions = [9, 20, 21, 22, 23, 24], torch.arange(24, dtype=torch.int32)
    steps = [slice(*it) for it in zip([0, *ends], ends, strict=False)]
    logits = [run(tokens[:, step].int(), positions[step].clone()) for step in steps]
    return torch.cat(logits, dim=1), [end - 1 for end in ends]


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
def test_prefill_and_decode_give_transformers_logits(
    tmp_path: Path, family: str, fields: dict[str, Any]
) -> None:
    reference, tokens = save_random_model(tmp_path, family, **fields), torch.randint(50, (1, 24))
    logits, places = last_logits(decoder_of(tmp_path), tokens)
    torch.testing.assert_close(logits, reference(tokens).logits[:, places], atol=2e-5, rtol=1e-4)


QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 1}


@pytest.mark.parametrize(("kind", "allowed"), [("int8", 0.02), ("int4", 0.25)])
def test_quantized_weights_are_near_and_the_same_in_pieces(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, kind: str, allowed: float
) -> None:
    reference = save_random_model(tmp_path, "qwen2", **QUANTIZABLE)
    tokens = torch.randint(50, (1, 24))
    logits, places = last_logits(decoder_of(tmp_path, kind), tokens)
    expected = reference(tokens).logits[:, places]
    assert allowed / 20 < (logits - expected).norm() / expected.norm() < allowed
    monkeypatch.setattr(checkpoint, "PIECE_ELEMENTS", 500)
    assert torch.equal(last_logits(decoder_of(tmp_path, kind), tokens)[0], logits)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"intermediate_size": 41}, r"is \[40, 48\], and should be \[41, 48\]"),
        ({"num_hidden_layers": "two"}, "wrong value"),
        ({"vocab_size": -1}, "vocab_size is -1"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps is '1e-5'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"rope_parameters": "llama3"}, "rope_parameters is 'llama3'"),
        ({"rope_parameters": {"rope_theta": [1]}}, r"rope_theta is \[1\]"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(
    tmp_path: Path, fields: dict[str, Any], phrase: str
) -> None:
    save_random_model(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ExportError, match=phrase):
        decoder_of(tmp_path)


def export(binary: str, folder: Path, *flags: str) -> subprocess.Popen[str]:
    """Of `folder/model`, over an old `folder/model.pt2`."""
    (folder / "model.pt2").write_text("old")
    command = [binary, "export", folder / "model", "-o", folder / "model.pt2", *flags]
    return subprocess.Popen(
        [*command, "--python", sys.executable], stderr=subprocess.PIPE, text=True
    )


def names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def test_the_command_writes_one_package_that_torch_and_aotload_run(
    tmp_path: Path, binary: str, aotload: Callable[..., Any]
) -> None:
    """With int4, a package also has int8 and plain weights."""
    save_random_model(tmp_path / "model", "qwen2", **QUANTIZABLE)
    process = export(
        binary, tmp_path, "--dtype", "fp32", "--quantize", "int4", "--max-seq-length", "40"
    )
    log = process.communicate()[1]
    assert (process.returncode, names_in(tmp_path)) == (0, ["model", "model.pt2"]), log
    tokens, eager = torch.randint(50, (1, 24)), decoder_of(tmp_path / "model", "int4")
    runner = torch._inductor.aoti_load_package(str(tmp_path / "model.pt2"))
    logits, places = last_logits(runner, tokens)
    torch.testing.assert_close(logits, last_logits(eager, tokens)[0], atol=1e-4, rtol=1e-4)
    for place, expected in zip(places, logits[0].argmax(-1).tolist(), strict=True):
        prompt = ",".join(map(str, tokens[0, : place + 1].tolist()))
        flags = ["--prompt-ids", prompt, "--temperature", 0, "--max-new-tokens", 1]
        report = aotload("generate", tmp_path / "model.pt2", *flags)
        assert (report["backend"], report["tokens"]) == ("native", [expected])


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
