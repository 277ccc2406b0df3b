"""Makes a 16 GB artifact with the shape of Llama 3.1 8B and random weights, in little memory.

torch holds the weights three times over while it writes them. So it compiles the code alone, and
this script appends the weights in torch's own format, which torch's loader accepts.
"""

import argparse
import dataclasses
import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from unittest import mock
from zipfile import ZipFile

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from aotload_export.artifact import compile_llama
from aotload_export.config import LlamaConfig, RopeScaling
from aotload_export.llama import Llama, with_weights
from checksums import Checksums, bytes_of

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
TENTH = dataclasses.replace(LLAMA_8B, layers=3, vocab_size=17920)
CONTEXT = 304  # torchchat's default
PIECE = 1 << 24

Constants = list[tuple[str, Tensor]]


def untouched_model(config: LlamaConfig, device: str) -> Llama:
    """Its matrices are allocated but never written, so they take no host memory."""
    with torch.device("meta"):
        shapes = {name: w.shape for name, w in Llama(config, CONTEXT).state_dict().items()}
    weights = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device)
        if len(shape) == 2
        else torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    return with_weights(config, CONTEXT, weights).to(device)


def compile_code(model: Llama, output: Path) -> Constants:
    """Writes an artifact that expects appended weights, and returns its constants in order."""
    constants: Constants = []
    write_constructor: Any = CppWrapperCpu.codegen_model_constructor

    def constructor_that_loads_weights(wrapper: CppWrapperCpu) -> None:
        graph = V.graph
        names = graph.allocated_constant_name | graph.dynamo_flat_name_to_original_fqn
        for key in graph.constants:
            constants.append((names[key], graph.get_original_value_of_constant(key)))
        with inductor_config.patch({"aot_inductor.package_constants_in_so": True}):
            write_constructor(wrapper)

    options = {
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.force_mmap_weights": True,
    }
    with mock.patch.object(
        CppWrapperCpu, "codegen_model_constructor", constructor_that_loads_weights
    ):
        compile_llama(model, output, math_attention=model.rotary.is_cuda, options=options)
    return constants


@functools.cache
def noise(inputs: int) -> Tensor:
    bound = (3 / inputs) ** 0.5  # keeps the variance of the activations
    return torch.empty(2 * PIECE, dtype=torch.bfloat16).uniform_(-bound, bound)


def pieces(constant: Tensor) -> Iterator[Tensor]:
    """Stretches of one pool of noise, since drawing 16 GB would take minutes."""
    if constant.dim() != 2:
        yield constant.cpu()
        return
    for done in range(0, constant.numel(), PIECE):
        start = int(torch.randint(PIECE, ()))
        yield noise(constant.shape[1])[start : start + min(PIECE, constant.numel() - done)]


def write_library(code: bytes, constants: Constants, target: IO[bytes]) -> Checksums:
    """The code ends in a magic number. A header holds it too, after the size of what it ends."""
    if any(constant.nbytes % 64 for _, constant in constants):
        raise ValueError("torch would pad these constants")
    code, magic = code[:-8], code[-8:]
    size = sum(constant.nbytes for _, constant in constants) + len(magic)
    header, new_header = (struct.pack("<q", it) + magic for it in (len(magic), size))
    target.write(code.replace(header, new_header))
    checksums = Checksums()
    for name, constant in constants:
        for piece in pieces(constant):
            target.write(bytes_of(piece))
            checksums.extend(name, piece)
    target.write(magic)
    return checksums


def write_package(weightless: Path, constants: Constants, target: IO[bytes]) -> Checksums:
    with ZipFile(weightless) as source, ZipFile(target, "w") as package:
        (library,) = (name for name in source.namelist() if name.endswith(".so"))
        for name in source.namelist():
            if name != library:
                package.writestr(name, source.read(name))
        with package.open(library, "w", force_zip64=True) as member:
            return write_library(source.read(library), constants, member)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .so or .pt2 to write")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tenth", action="store_true", help="1.6 GB: fewer layers and tokens")
    arguments = parser.parse_args()
    output = arguments.output
    torch.manual_seed(0)
    weightless, draft = output.with_stem("weightless-part"), output.with_suffix(".partial")
    try:
        model = untouched_model(TENTH if arguments.tenth else LLAMA_8B, arguments.device)
        constants = compile_code(model, weightless)
        with draft.open("wb") as target:
            if output.suffix == ".pt2":
                checksums = write_package(weightless, constants, target)
            else:
                checksums = write_library(weightless.read_bytes(), constants, target)
        checksums.save(output)
        draft.replace(output)
    finally:
        weightless.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
