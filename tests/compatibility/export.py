"""export.py FAMILY VARIANT OUTPUT: exports one row, with torch's answers beside it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file

from answers import Recorder
from families import DECODER, FAMILIES, tokens
from stock_export import compile_module
from weights import BLOB, WEIGHTLESS, save_weights

VARIANTS: dict[str, dict[str, Any]] = {
    "linked": {},
    "appended": {"aot_inductor.force_mmap_weights": True},
    "blob": BLOB,
    "absent": WEIGHTLESS,
    "frozen": {"freezing": True},
    "folded": {"aot_inductor.use_runtime_constant_folding": True},
}


def export_family(family: str, variant: str, output: Path) -> None:
    example, options = FAMILIES[family](), VARIANTS[variant]
    compile_module(example.module, example.inputs, output, example.dynamic_shapes, options)
    recorder = Recorder(output)
    if variant == "absent":
        weights, runner = save_weights(example.module, output), cast(Any, recorder.runner)
        needed = {name: weights[name] for name in runner.get_constant_fqns()}
        runner.load_constants(needed, check_full_update=True)
    for inputs in filter(None, [example.inputs, example.resized]):
        recorder.call(*inputs)
    recorder.save()


def export_static_cache(output: Path) -> None:
    """transformers' own export of a decoder with its cache. Its own `generate` answers."""
    import transformers
    from transformers.integrations.executorch import convert_and_export_with_cache

    library: Any = transformers
    sizes = DECODER | {"use_cache": True, "initializer_range": 0.2, "eos_token_id": None}
    model, prompt = library.LlamaForCausalLM(library.LlamaConfig(**sizes)).eval(), tokens(1)
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=30)[0, prompt.shape[1] :]
    model.generation_config.cache_implementation = "static"
    model.generation_config.cache_config = {"batch_size": 1, "max_cache_len": 64}
    program = convert_and_export_with_cache(model)
    torch._inductor.aoti_compile_and_package(program, package_path=str(output))
    save_file({"prompt": prompt[0], "greedy": greedy}, output.with_suffix(".answers.safetensors"))


def main() -> None:
    family, variant, name = sys.argv[1:]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        if family == "static-cache":
            export_static_cache(Path(name).resolve())
        else:
            export_family(family, variant, Path(name).resolve())


if __name__ == "__main__":
    main()
