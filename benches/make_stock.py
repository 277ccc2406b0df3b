"""make_stock.py MODEL KIND OUTPUT: exports a model as torchchat would with dynamic shapes."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from stock_llama import compile_llama, load_pretrained
from torch_quantization import product, to_int4, to_int8

CONTEXT = 544


class Quantized(nn.Module):
    def __init__(self, weight: Tensor, kind: str) -> None:
        super().__init__()
        packed, scales = (to_int8 if kind == "int8" else to_int4)(weight.float(), weight.dtype)
        self.weight = nn.Buffer(packed)
        self.scales = nn.Buffer(scales if kind == "int8" else scales.transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return product(x[0], self.weight, self.scales)[None]


def main() -> None:
    name, kind, output = sys.argv[1:]
    model = load_pretrained(name, torch.float32 if kind == "f32" else torch.bfloat16, CONTEXT)
    if kind.startswith("int"):
        linears = {path: it for path, it in model.named_modules() if isinstance(it, nn.Linear)}
        for path, module in ({"lm_head": model.embed_tokens} | linears).items():
            owner, _, attribute = path.rpartition(".")
            setattr(model.get_submodule(owner), attribute, Quantized(module.weight, kind))
    with torch.no_grad():
        compile_llama(model, Path(output), static=False, math_attention=True)


if __name__ == "__main__":
    main()
