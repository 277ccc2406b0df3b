"""Exports a tiny model for the engine's tests, with transformers' tokens for three prompts."""

import argparse
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from aotload_export.export import export
from tiny import reference_model, save_tiny_model

VOCABULARY, CONTEXT = 768, 1024
FIELDS = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "indexer_budget": CONTEXT}


def make(output: Path, device: str) -> None:
    """The file is named after the model's family."""
    output.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder), output.stem, **FIELDS)
        export(folder, output, device, "fp32", CONTEXT, None)
        model, answers = reference_model(folder), {}
        for number, length in enumerate((21, 3, 70)):
            tokens = torch.randint(VOCABULARY, (1, length))
            greedy = model.generate(tokens, do_sample=False, max_new_tokens=5, eos_token_id=None)
            answers[f"prompt{number}"] = tokens[0].int()
            answers[f"greedy{number}"] = greedy[0, length:].int()
    save_file(answers, output.with_suffix(".answers.safetensors"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("output", type=Path, help="FAMILY.pt2")
    make(**vars(parser.parse_args()))
