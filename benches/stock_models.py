"""stock_models.py NAME OUTPUT: exports an ordinary model with torch's default settings.

The inputs and eager torch's answer go beside OUTPUT, in a .pt.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

MATMUL_SIZES = (1024, 2048, 2048)
Example = tuple[nn.Module, tuple[Tensor, ...]]


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)[0]


def pretrained(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModel.from_pretrained(name, dtype=dtype)


def text(name: str, batch: int, length: int, dtype: torch.dtype = torch.float32) -> Example:
    ids = torch.randint(1000, 20_000, (batch, length))
    return FirstResult(pretrained(name, dtype)), (ids, torch.ones_like(ids))


def image(name: str) -> Example:
    return FirstResult(pretrained(name, torch.float32)), (torch.randn(1, 3, 224, 224),)


def whisper_encoder() -> Example:
    encoder = pretrained("openai/whisper-tiny", torch.float32).encoder
    return FirstResult(encoder), (torch.randn(1, 80, 3000),)


class Int8Linear(nn.Module):
    """Quantizes each row of its input, as torchao's dynamic int8 recipe does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (width, width), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        scales = x.abs().amax(1, keepdim=True) / 127
        sums = torch._int_mm((x / scales).round().to(torch.int8), self.weight.t())
        return sums * (scales / 2048)


def int8_mlp() -> Example:
    return nn.Sequential(*(Int8Linear(1024) for _ in range(4))), (torch.randn(128, 1024),)


def speech() -> Example:
    model = pretrained("facebook/wav2vec2-base-960h", torch.float32)
    return FirstResult(model), (torch.randn(1, 32_000),)


class Matmul(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.t()


def matmul(dtype: torch.dtype) -> Example:
    rows, depth, columns = MATMUL_SIZES
    weight, x = (torch.randn(lines, depth).to(dtype) for lines in (columns, rows))
    return Matmul(weight), (x,)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES: dict[str, Callable[[], Example]] = {
    "MiniLM-1x16": partial(text, MINILM, 1, 16),
    "MiniLM-8x128": partial(text, MINILM, 8, 128),
    "MiniLM-8x128-bf16": partial(text, MINILM, 8, 128, torch.bfloat16),
    "ResNet-50": partial(image, "microsoft/resnet-50"),
    "whisper-tiny-encoder": whisper_encoder,
    "MLP-int8": int8_mlp,
    "DINOv2-small": partial(image, "facebook/dinov2-small"),
    "wav2vec2-base": speech,
    "matmul-f32": partial(matmul, torch.float32),
    "matmul-bf16": partial(matmul, torch.bfloat16),
}


@torch.no_grad()
def main() -> None:
    name, output = sys.argv[1], Path(sys.argv[2])
    torch.manual_seed(0)
    model, inputs = EXAMPLES[name]()
    torch.save((inputs, model.eval()(*inputs)), output.with_suffix(".pt"))
    program = torch.export.export(model, inputs)
    torch._inductor.aoti_compile_and_package(program, package_path=str(output))


if __name__ == "__main__":
    main()
