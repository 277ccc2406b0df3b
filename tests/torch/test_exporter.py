"""The exporter's model against transformers, and its refusals."""

import json
import subprocess
import sys

import pytest
import torch
import torch._inductor.codecache  # torch 2.10 uses it in a load without importing it
import transformers

from aotload_export.checkpoint import load_pretrained
from aotload_export.errors import ExportError

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save_random_llama(folder, **fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes, **fields)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
        {"rope_parameters": LLAMA_3_ROPE},
    ],
)
def test_prefill_and_decode_give_transformers_logits(tmp_path, fields):
    reference = save_random_llama(tmp_path, **fields)
    model = load_pretrained(str(tmp_path), torch.float32, context=32)
    tokens = torch.randint(50, (1, 24))
    steps = [slice(0, 20), *(slice(at, at + 1) for at in range(20, 24))]
    logits = torch.cat([model(tokens[:, step], torch.arange(24)[step]) for step in steps], dim=1)
    torch.testing.assert_close(logits, reference(tokens).logits, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"model_type": "gpt2"}, "'gpt2', not 'llama'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_hidden_layers": 3}, "do not fit"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, fields, phrase):
    save_random_llama(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ExportError, match=phrase):
        load_pretrained(str(tmp_path), torch.float32, context=32)


def export(*arguments):
    command = [sys.executable, "-m", "aotload_export", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_writes_one_package_that_torch_runs(tmp_path):
    reference = save_random_llama(tmp_path / "model")
    output = tmp_path / "model.pt2"
    result = export(tmp_path / "model", "-o", output, "--dtype", "fp32", "--max-seq-length", 16)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.pt2"]
    tokens = torch.randint(50, (1, 7))
    runner = torch._inductor.aoti_load_package(str(output))
    logits = runner(tokens.int(), torch.arange(7, dtype=torch.int32))
    torch.testing.assert_close(logits, reference(tokens).logits, atol=2e-5, rtol=1e-4)


def test_a_failed_export_gives_one_error_and_keeps_the_old_file(tmp_path):
    output = tmp_path / "model.pt2"
    output.write_text("old")
    result = export(tmp_path, "-o", output)
    assert (result.returncode, output.read_text()) == (1, "old")
    assert result.stderr.splitlines()[-1].startswith("error: cannot read")
    assert "Traceback" not in result.stderr
