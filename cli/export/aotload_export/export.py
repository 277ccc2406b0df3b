"""An export, from top to bottom."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from unittest import mock
from zipfile import ZipFile

import torch
import torch._inductor
from torch import Tensor

from . import description
from .artifact import Constants, weights_left_out, write_package
from .checkpoint import Checkpoint
from .decoder import Decoder, example_inputs
from .errors import ExportError
from .output import replacing
from .progress import step
from .weights import Source, deferred_pieces

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
USUAL_CONTEXT = 4096


def export(
    model: str, output: Path, device: str, dtype: str, context: int | None, quantize: str | None
) -> None:
    _check_machine(torch.device(device))
    with replacing(output) as target, tempfile.TemporaryDirectory(prefix="aotload-") as scratch:
        print(f"1/3 reading {model}", file=sys.stderr)
        checkpoint = Checkpoint(model)
        files = description.attachments(model, checkpoint)
        if not files.keys() & description.TOKENIZERS:
            print(f"warning: {model} has no tokenizer to put in the package", file=sys.stderr)
        trained = checkpoint.fields.get("max_position_embeddings") or USUAL_CONTEXT
        context = context or min(trained, USUAL_CONTEXT)
        if context > trained:
            print(f"warning: {model} was trained for only {trained} tokens", file=sys.stderr)
        source = Source(checkpoint, DTYPES[dtype], torch.device(device), quantize)
        decoder, code = Decoder(source, context), Path(scratch) / "model.pt2"
        with step(f"2/3 compiling with torch {torch.__version__}, which takes minutes"):
            constants = _compile(decoder, code, description.metadata(model, context, quantize))
        _write(decoder, code, constants, files, target)
    print(f"wrote {output}, with a context of {context} tokens", file=sys.stderr)


def _check_machine(device: torch.device) -> None:
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise ExportError(f"AOTInductor compiles with {compiler}, which is not installed")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ExportError(f"torch {torch.__version__} sees no {device}, and compiles only on one")


def _compile(decoder: Decoder, code: Path, metadata: dict[str, str]) -> Constants:
    inputs, shapes = example_inputs(decoder.context, decoder.rotary.device)
    choices: dict[str, Any] = {
        "aot_inductor.metadata": metadata,
        # The package then runs on any number of threads.
        "cpp.dynamic_threads": True,
        # It would fuse attention into an operator that needs libtorch.
        "pattern_matcher": not decoder.rotary.is_cuda,
    }
    cache = mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(code.parent))
    with torch.no_grad(), cache, weights_left_out() as (options, constants):
        program = torch.export.export(decoder, inputs, dynamic_shapes=shapes, strict=False)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(code), inductor_configs=options | choices
        )
    return constants


def _write(
    decoder: Decoder, code: Path, constants: Constants, files: dict[str, bytes], target: IO[bytes]
) -> None:
    deferred, total, done = deferred_pieces(decoder), sum(it.nbytes for _, it in constants), 0
    # A blank one under another name would be written as it is.
    if lost := deferred.keys() - dict(constants):
        raise ExportError(f"torch {torch.__version__} has renamed or dropped {min(lost)}")

    def fill(name: str, constant: Tensor) -> Iterator[Tensor]:
        nonlocal done
        for piece in deferred[name]() if name in deferred else [constant]:
            yield piece
            done += piece.nbytes

    title = f"3/3 writing {total / 2**20:,.0f} MiB"
    with step(title, lambda: f"{done / total:.0%}, "), ZipFile(code) as weightless:
        write_package(weightless, constants, fill, target, files)
