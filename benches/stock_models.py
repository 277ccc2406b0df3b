"""stock_models.py NAME OUTPUT: exports an ordinary model with torch's default settings.

OUTPUT is a .pt2 or an .onnx. The inputs and eager torch's answer go beside it, in a .pt.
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


def image(name: str, dtype: torch.dtype = torch.float32) -> Example:
    return FirstResult(pretrained(name, dtype)), (torch.randn(1, 3, 224, 224, dtype=dtype),)


def whisper_encoder() -> Example:
    encoder = pretrained("openai/whisper-tiny", torch.float32).encoder
    return FirstResult(encoder), (torch.randn(1, 80, 3000),)


def mobilenet() -> Example:
    """Its weights are random, so its norms learn their statistics first, or all values vanish."""
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config())
    model.train()(torch.randn(8, 3, 224, 224))
    return FirstResult(model), (torch.randn(1, 3, 224, 224),)


def f64_mlp() -> Example:
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.SiLU())]
    return nn.Sequential(*layers).double(), (torch.randn(256, 512).double(),)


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


def decoder() -> Example:
    model = pretrained("distilbert/distilgpt2", torch.float32)
    model.config.use_cache = False
    return FirstResult(model), (torch.randint(1000, 20_000, (1, 256)),)


class Matmul(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)

    def forward(self, x: Tensor) -> Tensor:
        return (torch.mm if x.is_floating_point() else torch._int_mm)(x, self.weight.t())


def matmul(dtype: torch.dtype) -> Example:
    rows, depth, columns = MATMUL_SIZES
    weight, x = (torch.randn(lines, depth).mul(30).to(dtype) for lines in (columns, rows))
    return Matmul(weight), (x,)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES: dict[str, Callable[[], Example]] = {
    "MiniLM-1x16": partial(text, MINILM, 1, 16),
    "MiniLM-8x128": partial(text, MINILM, 8, 128),
    "MiniLM-8x128-bf16": partial(text, MINILM, 8, 128, torch.bfloat16),
    "ResNet-50": partial(image, "microsoft/resnet-50"),
    "ResNet-50-bf16": partial(image, "microsoft/resnet-50", torch.bfloat16),
    "MobileNetV2": mobilenet,
    "ViT-base": partial(image, "google/vit-base-patch16-224"),
    "whisper-tiny-encoder": whisper_encoder,
    "MLP-f64": f64_mlp,
    "MLP-int8": int8_mlp,
    "distilgpt2-1x256": decoder,
    "DINOv2-small": partial(image, "facebook/dinov2-small"),
    "wav2vec2-base": speech,
    "matmul-f32": partial(matmul, torch.float32),
    "matmul-bf16": partial(matmul, torch.bfloat16),
    "matmul-f64": partial(matmul, torch.float64),
    "matmul-int8": partial(matmul, torch.int8),
}


@torch.no_grad()
def main() -> None:
    name, output = sys.argv[1], Path(sys.argv[2])
    torch.manual_seed(0)
    model, inputs = EXAMPLES[name]()
    torch.save((inputs, model.eval()(*inputs)), output.with_suffix(".pt"))
    if output.suffix == ".onnx":
        torch.onnx.export(model, inputs, output)
    else:
        program = torch.export.export(model, inputs)
        torch._inductor.aoti_compile_and_package(program, package_path=str(output))


if __name__ == "__main__":
    main()
