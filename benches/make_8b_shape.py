"""Makes a 16 GB artifact with the shape of Llama 3.1 8B and random weights, in little memory.

torch holds the weights three times over while it writes them. So it compiles the code alone, and
this script appends the weights in torch's own format, which torch's loader accepts.
"""

import argparse
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from aotload_export.artifact import compile_llama
from aotload_export.config import LlamaConfig, RopeScaling
from aotload_export.llama import Llama, with_weights

LLAMA_8B = LlamaConfig(
    vocab_size=128256,
    dim=4096,
    hidden_dim=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    rope_theta=500000.0,
    rope_scaling=RopeScaling(8.0, 1.0, 4.0, 8192),
)
CONTEXT = 304  # torchchat's default
CONSTANT_ALIGNMENT, PIECE = 64, 1 << 24


def untouched_model() -> Llama:
    """Its matrices are allocated but never written, so they take no memory."""
    with torch.device("meta"):
        shapes = {name: w.shape for name, w in Llama(LLAMA_8B, CONTEXT).state_dict().items()}
    weights = {
        name: (torch.empty if len(shape) == 2 else torch.ones)(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    return with_weights(LLAMA_8B, CONTEXT, weights)


def compile_code(output: Path) -> list[Tensor]:
    """Writes an artifact that expects appended weights, and returns its constants in order."""
    constants: list[Tensor] = []
    write_constructor: Any = CppWrapperCpu.codegen_model_constructor

    def constructor_that_loads_weights(wrapper: CppWrapperCpu) -> None:
        constants.extend(map(V.graph.get_original_value_of_constant, V.graph.constants))
        with inductor_config.patch({"aot_inductor.package_constants_in_so": True}):
            write_constructor(wrapper)

    options = {
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.force_mmap_weights": True,
    }
    with mock.patch.object(
        CppWrapperCpu, "codegen_model_constructor", constructor_that_loads_weights
    ):
        compile_llama(untouched_model(), output, options=options)
    return constants


def pieces(constant: Tensor) -> Iterator[Tensor]:
    if constant.dim() != 2:
        yield constant.flatten()
        return
    bound = (3 / constant.shape[1]) ** 0.5  # keeps the variance of the activations
    for start in range(0, constant.numel(), PIECE):
        count = min(PIECE, constant.numel() - start)
        yield torch.empty(count, dtype=constant.dtype).uniform_(-bound, bound)


def append_weights(library: BinaryIO, constants: list[Tensor]) -> None:
    """The file ends in a magic number. A header holds it too, after the size of what it ends."""
    code = library.read()
    start, magic = len(code) - 8, code[-8:]
    header = code.index(struct.pack("<q", len(magic)) + magic)
    library.seek(start)
    for constant in constants:
        for piece in pieces(constant):
            library.write(piece.view(torch.uint8).numpy().data)
        library.write(bytes(-library.tell() % CONSTANT_ALIGNMENT))
    library.write(magic)
    size = library.tell() - start
    library.seek(header)
    library.write(struct.pack("<q", size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .so to write")
    output = parser.parse_args().output
    torch.manual_seed(0)
    draft = output.with_suffix(".partial.so")
    try:
        constants = compile_code(draft)
        with draft.open("r+b") as library:
            append_weights(library, constants)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
