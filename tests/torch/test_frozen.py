"""Exports with `freezing`, whose weights oneDNN has packed."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from calls import All, Calls, compiled, differing, natively, then
from torch import nn

import aotload

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": partial(F.leaky_relu, negative_slope=0.2),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu by tanh": partial(F.gelu, approximate="tanh"),
}


def layers() -> Calls:
    def image(channels: int = 20) -> torch.Tensor:
        return 5 * torch.randn(2, channels, 13, 11)

    return {name: (then(nn.Conv2d(20, 24, 1), it), image()) for name, it in ACTIVATIONS.items()} | {
        "first": (nn.Conv2d(3, 70, (7, 3), (2, 1), (3, 0), (1, 2), bias=False), image(3)),
        "deep": (nn.Conv2d(75, 130, 3, padding=1), image(75)),
        "grouped": (nn.Conv2d(20, 36, 3, groups=2), image()),
        "depthwise": (then(nn.Conv2d(20, 20, 3, padding=1, groups=20), F.relu), image()),
        "volume": (nn.Conv3d(5, 16, 2, padding=1), torch.randn(1, 5, 4, 5, 6)),
        "transposed": (then(nn.ConvTranspose2d(20, 24, 3, 2, 1, 1), F.relu), image()),
        "transposed in groups": (nn.ConvTranspose2d(20, 8, (2, 3), (2, 1), groups=2), image()),
        "in place": (
            then(nn.Conv2d(20, 20, 1), lambda x, y: F.relu(x + y.sin())),
            image(),
            image(),
        ),
        "subtracted": (then(nn.Conv2d(20, 20, 1), torch.sub), image(), image()),
        "linear": (then(nn.Linear(70, 33), F.gelu), torch.randn(2, 9, 70)),
        "linear added": (
            then(nn.Linear(70, 33), torch.add),
            torch.randn(2, 9, 70),
            torch.randn(2, 9, 33),
        ),
        "one row": (then(nn.Linear(300, 100, bias=False), F.relu), torch.randn(1, 300)),
    }


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_its_layers_give_eager_torchs_results(dtype, share: float, tmp_path: Path) -> None:
    torch.manual_seed(0)
    module = All({name: (it[0], *(x.to(dtype) for x in it[1:])) for name, it in layers().items()})
    package = compiled(
        module.to(dtype).eval(), module.inputs, tmp_path / "model.pt2", freezing=True
    )
    with torch.no_grad():
        assert differing(natively(package, module.inputs), module(*module.inputs), share) == []


def test_with_dynamic_sizes(tmp_path: Path) -> None:
    convolutions = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2), nn.Tanh()
    module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(100, 20), nn.GELU()).eval()
    shapes = ({0: torch.export.Dim("batch")},)
    package = compiled(
        module, (torch.randn(4, 1, 6, 6),), tmp_path / "model.pt2", shapes, freezing=True
    )
    for images in (torch.randn(1, 1, 6, 6), torch.randn(9, 1, 6, 6)):
        torch.testing.assert_close(natively(package, (images,)), module(images).detach())


def test_a_layout_that_cannot_be_proved_goes_to_libtorch(tmp_path: Path, monkeypatch) -> None:
    describe = torch.ops.mkldnn._get_mkldnn_serialized_md

    def with_a_flag_that_means_nothing(tensor):
        description = describe(tensor)
        description[643] = 0x40
        return description

    with_a_flag_that_means_nothing.default = describe.default
    monkeypatch.setattr(
        torch.ops.mkldnn, "_get_mkldnn_serialized_md", with_a_flag_that_means_nothing
    )
    module, inputs = nn.Conv2d(20, 24, 3).eval(), (torch.randn(1, 20, 5, 5),)
    package = compiled(module, inputs, tmp_path / "model.pt2", freezing=True)
    with pytest.raises(aotload.Error, match="a layout that only oneDNN knows"):
        aotload.load(package, backend="native")
    assert aotload.load(package).report.backend == "libtorch"
