"""Many small calls as one model, since each export takes seconds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import aotload

#: By name: a function or a module, and then its inputs.
Calls = dict[str, tuple[Any, ...]]


class All(nn.Module):
    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self.functions = {name: it[0] for name, it in calls.items()}
        self.layers = nn.ModuleList(
            it for it in self.functions.values() if isinstance(it, nn.Module)
        )
        self.inputs = ({name: list(it[1:]) for name, it in calls.items()},)

    def forward(self, inputs: dict[str, list[Tensor]]) -> dict[str, Any]:
        return {name: function(*inputs[name]) for name, function in self.functions.items()}


def compiled(module: Any, inputs: Any, package: Path, shapes: Any = None, **options: Any) -> Path:
    options["aot_inductor.compile_wrapper_opt_level"] = "O0"
    with torch.no_grad():
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(package), inductor_configs=options
        )
    return package


def natively(package: Path, inputs: Any) -> Any:
    with aotload.load(package, backend="native") as model:
        return model(*inputs)


def differing(found: dict[str, Any], expected: dict[str, Any], share: float) -> list[str]:
    """The calls with a result that is further from torch's than that share of its largest value."""
    problems = []
    for name, results in expected.items():
        for ours, torchs in zip(tree_leaves(found[name]), tree_leaves(results), strict=True):
            is_inexact = torchs.is_floating_point() or torchs.is_complex()
            largest = torchs.abs().nan_to_num(0, 0).max() if is_inexact and torchs.numel() else 0
            try:
                torch.testing.assert_close(
                    ours, torchs, rtol=0, atol=share * float(largest), equal_nan=True
                )
            except AssertionError as error:
                problems.append(f"{name}: {' '.join(str(error).split())}")
    return problems


def then(layer: nn.Module, finish: Callable[..., Tensor]) -> nn.Module:
    """`finish` gets the layer's result, and any further inputs."""

    class Finished(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = layer

        def forward(self, x: Tensor, *others: Tensor) -> Tensor:
            return finish(self.layer(x), *others)

    return Finished()
