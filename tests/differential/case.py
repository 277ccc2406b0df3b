"""One small model, and the calls on which aotload must agree with eager torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

Inputs = tuple[Tensor, ...]


@dataclass
class Case:
    function: Callable[..., Any]
    #: Each makes fresh inputs, since a model may change them. The first is exported.
    calls: list[Callable[[], Inputs]]
    dynamic_shapes: tuple[Any, ...] | None = None
    #: Inputs that the export rules out. Each must give an error, or else eager's answer.
    outside: list[Callable[[], Inputs]] = field(default_factory=list)


class Wrapper(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)
