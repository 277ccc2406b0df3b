"""Makes a stock export with the shape of Llama 3.1 8B and random weights, in little memory."""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

import torch
from torch import Tensor

from aotload_export.artifact import weights_left_out, write_library, write_package
from aotload_export.output import replacing
from checksums import Checksums
from llama_config import LlamaConfig, RopeScaling
from stock_llama import Llama, compile_llama, with_weights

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
QUARTER = dataclasses.replace(LLAMA_8B, layers=8, vocab_size=32064)
CONTEXT = 304  # torchchat's default
PIECE = 1 << 24


def untouched_model(config: LlamaConfig, device: str, context: int = CONTEXT) -> Llama:
    """Its matrices are allocated but never written, so they take no host memory."""
    with torch.device("meta"):
        shapes = {name: w.shape for name, w in Llama(config, context).state_dict().items()}
    weights = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device)
        if len(shape) == 2
        else torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    return with_weights(config, context, weights).to(device)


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


def write_by_torch(config: LlamaConfig, output: Path, device: str, *, static: bool) -> None:
    """As torchchat exports. That takes host memory for two copies of the weights."""
    torch.manual_seed(0)
    model = untouched_model(config, device)
    for matrix in (it for it in model.parameters() if it.dim() == 2):
        for part, piece in zip(matrix.view(-1).split(PIECE), pieces(matrix), strict=True):
            part.copy_(piece)
    # torch appends the weights to the library above 2 GB. A smaller shape must do so too.
    options = {} if config == LLAMA_8B else {"aot_inductor.force_mmap_weights": True}
    compile_llama(model, output, static=static, math_attention=True, options=options)


def write_streaming(
    config: LlamaConfig, output: Path, device: str, *, static: bool, context: int = CONTEXT
) -> None:
    """A static export has math attention, as torchchat's has, and a dynamic one the default."""
    torch.manual_seed(0)
    checksums = Checksums()

    def fill(name: str, constant: Tensor) -> Iterator[Tensor]:
        for piece in pieces(constant):
            checksums.extend(name, piece)
            yield piece

    model = untouched_model(config, device, context)
    with tempfile.TemporaryDirectory() as scratch, replacing(output) as target:
        code = Path(scratch) / output.name
        with weights_left_out() as (options, constants):
            compile_llama(model, code, static=static, math_attention=static, options=options)
        if output.suffix == ".pt2":
            write_package(ZipFile(code), constants, fill, target, {})
        else:
            write_library(code.read_bytes(), constants, fill, target)
        for cubin in code.parent.glob("*.cubin"):
            output.with_name(cubin.name).write_bytes(cubin.read_bytes())
        checksums.save(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .so or .pt2 to write")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tenth", action="store_true", help="1.6 GB: fewer layers and tokens")
    parser.add_argument("--static", action="store_true", help="one token a call")
    arguments = parser.parse_args()
    config = TENTH if arguments.tenth else LLAMA_8B
    write_streaming(config, arguments.output, arguments.device, static=arguments.static)


if __name__ == "__main__":
    main()
