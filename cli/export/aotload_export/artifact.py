"""Compiles a module with stock AOTInductor."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .errors import ExportError
from .llama import Llama


def check_output(output: Path) -> None:
    if output.suffix not in (".so", ".pt2"):
        raise ExportError(f"{output} must end in .so or .pt2")
    if not output.parent.is_dir():
        raise ExportError(f"the folder {output.parent} does not exist")


def compile_module(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Path,
    dynamic_shapes: Any = None,
    options: dict[str, Any] | None = None,
) -> None:
    """Writes a .so or a .pt2, by the suffix of `output`. A .so gets its cubins beside it."""
    check_output(output)
    options = dict(options or {})
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    # Renamed into place, so a process that has the old file loaded keeps its weights.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".export-") as scratch:
        draft = Path(scratch).resolve() / output.name
        if output.suffix == ".pt2":
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(draft), inductor_configs=options
            )
        else:
            options["aot_inductor.output_path"] = str(draft)
            torch._inductor.aot_compile(program.module(), inputs, options=options)
            for cubin in draft.parent.glob("*.cubin"):
                cubin.replace(output.with_name(cubin.name))
        draft.replace(output)


def compile_llama(
    model: Llama,
    output: Path,
    *,
    static: bool = False,
    math_attention: bool = False,
    options: dict[str, Any] | None = None,
) -> None:
    """A static artifact takes one token a call; a dynamic one up to the whole context."""
    # torch specializes on an example of length 1.
    positions = torch.arange(1 if static else min(5, model.context), dtype=torch.int32)
    inputs = tuple(t.to(model.rotary.device, copy=True) for t in (positions[None], positions))
    length = torch.export.Dim("length", min=1, max=model.context)
    shapes = None if static else ({1: length}, {0: length})
    with sdpa_kernel(SDPBackend.MATH) if math_attention else contextlib.nullcontext():
        compile_module(model, inputs, output, shapes, options)
