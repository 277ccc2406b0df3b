"""Packages from PT2E's quantizer for x86. `tests/torch/libraries` runs these."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from calls import All, compiled, differing, natively, then
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


class Residual(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second, self.relu = first, second, nn.ReLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        return self.relu(self.second(x) + x)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_x86_quantizer(is_dynamic: bool, tmp_path: Path) -> None:
    torch.manual_seed(0)
    image, rows = partial(torch.randn, 2, 6, 15, 13), partial(torch.randn, 2, 9, 70)
    calls = {
        "linear": (then(nn.Linear(70, 33), F.gelu), rows()),
        "linear sum": (Residual(nn.Linear(70, 40), nn.Linear(40, 40)), rows()),
    }
    if not is_dynamic:
        pooled = nn.Conv2d(6, 70, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(70, 8, 1)
        calls |= {
            "pooled": (nn.Sequential(*pooled), image()),
            "sum": (Residual(nn.Conv2d(6, 20, 1), nn.Conv2d(20, 20, 3, padding=1)), image()),
            "depthwise": (then(nn.Conv2d(6, 6, 3, padding=1, groups=6), F.hardswish), image()),
            "grouped": (nn.Conv2d(6, 32, 3, padding=2, dilation=2, groups=2), image()),
        }
    module = All(calls).eval()
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    with torch.no_grad():
        observed = torch.export.export(module, module.inputs).module()
        observed = prepare_pt2e(observed, x86.X86InductorQuantizer().set_global(config))
        observed(*module.inputs)
        quantized = convert_pt2e(observed)
        expected = quantized(*module.inputs)
    package = compiled(quantized, module.inputs, tmp_path / "model.pt2", freezing=True)
    assert b"qlinear_pointwise" in package.read_bytes()
    assert is_dynamic or b"qconv2d_pointwise_binary" in package.read_bytes()
    # A sum that lies between two levels may round either way, which later layers spread.
    assert differing(natively(package, module.inputs), expected, 5e-3) == []
