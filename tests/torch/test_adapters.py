"""LoRA adapters that peft wrote, against transformers with peft."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from test_exporter import assert_gives_logits_of, graph_of

from aotload_export.errors import ExportError
from tiny import reference_model, save_tiny_model

DEMO = Path(__file__).resolve().parents[2] / "fixtures/demo"
TIED = {"tie_word_embeddings": True}


def trained(folder, config, family="llama", **fields):
    """Saves a model in `base` and an adapter in `adapter`."""
    save_tiny_model(folder / "base", family, **fields)
    model = peft.get_peft_model(reference_model(folder / "base"), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder / "adapter")
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 30}}),
        ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {}, {"fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_an_adapter_alone_is_merged_into_the_model_that_it_names(
    tmp_path, family, fields, settings
):
    model = trained(tmp_path, peft.LoraConfig(**settings), family, **fields)
    assert_gives_logits_of(model, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_another_kind_is_refused_by_name(tmp_path, config, cause):
    trained(tmp_path, config)
    with pytest.raises(ExportError, match=cause):
        graph_of(tmp_path / "adapter")


def test_a_package_has_its_adapter_and_its_generation_config_and_no_folder_of_ours(
    tmp_path, binary, aotload
):
    trained(tmp_path, peft.LoraConfig(lora_alpha=32), vocab_size=768)
    base, prompt = tmp_path / "base", [0, 70, 80, 90]
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    shutil.copy(DEMO / "tokenizer.json", base)

    def generated(**settings):
        (base / "generation_config.json").write_text(json.dumps(settings))
        model = reference_model(base)
        return model.generate(torch.tensor([prompt]), max_new_tokens=40, **settings)[0, 4:].tolist()

    # Each setting changes what those before it give.
    settings, tokens = {"eos_token_id": 1}, generated()
    for name, value in [
        ("begin_suppress_tokens", lambda tokens: tokens[:1]),
        ("suppress_tokens", lambda tokens: tokens[2:3]),
        ("bad_words_ids", lambda tokens: [tokens[4:6]]),
        ("sequence_bias", lambda tokens: [[[tokens[8], tokens[6]], 50.0]]),
        ("no_repeat_ngram_size", lambda _: 1),
    ]:
        settings[name], before = value(tokens), tokens
        tokens = generated(**settings)
        assert tokens != before, name
    stop = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json")).decode(tokens[30:32])
    (base / "generation_config.json").write_text(json.dumps(settings | {"stop_strings": stop}))

    package = tmp_path / "model.pt2"
    flags = ["--dtype", "fp32", "--python", sys.executable]
    subprocess.run([binary, "export", base, "-o", package, *flags], check=True)
    flags = ["--prompt-ids", "0,70,80,90", "--tokenizer-path", base, "--max-new-tokens", 40]
    ours = aotload("generate", package, *flags)
    assert ours["tokens"] == tokens[:32]
    for folder in (Path.home(), sys.prefix, tmp_path):
        assert f"{folder}/".encode() not in package.read_bytes()
