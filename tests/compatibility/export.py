"""export.py FAMILY VARIANT OUTPUT: exports one row, with torch's answers beside it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import torch

from answers import Recorder
from aotload_export.artifact import compile_module
from families import FAMILIES
from weights import BLOB, WEIGHTLESS, save_weights

VARIANTS: dict[str, dict[str, Any]] = {
    "linked": {},
    "appended": {"aot_inductor.force_mmap_weights": True},
    "blob": BLOB,
    "absent": WEIGHTLESS,
    "frozen": {"freezing": True},
    "folded": {"aot_inductor.use_runtime_constant_folding": True},
}


def main() -> None:
    family, variant, name = sys.argv[1:]
    output = Path(name).resolve()
    torch.manual_seed(0)
    example = FAMILIES[family]()
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        options = VARIANTS[variant]
        compile_module(example.module, example.inputs, output, example.dynamic_shapes, options)
        recorder = Recorder(output)
        if variant == "absent":
            weights, runner = save_weights(example.module, output), cast(Any, recorder.runner)
            needed = {name: weights[name] for name in runner.get_constant_fqns()}
            runner.load_constants(needed, check_full_update=True)
        for inputs in filter(None, [example.inputs, example.resized]):
            recorder.call(*inputs)
        recorder.save()


if __name__ == "__main__":
    main()
