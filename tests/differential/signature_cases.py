"""Odd signatures: repeated, aliased, changed, empty, permuted and related tensors, in each type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.testing import make_tensor

from case import Case, Inputs

Make = Callable[..., Tensor]
DTYPES = (
    """float32 float64 bfloat16 float16 int64 int32 int16 int8 uint8 bool complex64 complex128"""
)


def shaped(make: Make, *calls: list[tuple[int, ...]]) -> list[Callable[[], Inputs]]:
    return [partial(lambda shapes: tuple(make(*it) for it in shapes), shapes) for shapes in calls]


def repeated(make: Make) -> Case:
    def function(x: Tensor) -> tuple[Any, ...]:
        y = x * x
        return y, x, y, None, y[1:], x, y

    return Case(function, shaped(make, [(3, 5)]))


def permuted(make: Make) -> Case:
    calls: list[Callable[[], Inputs]] = [
        lambda: (make(3, 4, 5).transpose(0, 1),),
        lambda: (make(4, 3, 5),),
        lambda: (make(7, 2, 6).permute(2, 0, 1),),
        lambda: (make(5, 5, 10)[..., ::2],),
        lambda: (make(1, 3, 4).expand(6, 3, 4),),
    ]
    return Case(lambda x: x.sum(0), calls, (dict.fromkeys(range(3), Dim.DYNAMIC),))


def channels_last(make: Make) -> Case:
    def image(*sizes: int) -> Inputs:
        return (make(*sizes).contiguous(memory_format=torch.channels_last),)

    calls = [lambda: image(2, 3, 4, 5), lambda: image(3, 3, 6, 2), *shaped(make, [(2, 3, 7, 4)])]
    return Case(lambda x: x.flip(3) + x, calls, (dict.fromkeys([0, 2, 3], Dim.DYNAMIC),))


def with_gaps(make: Make) -> Case:
    calls = [lambda: (make(4, 9)[:, :6],), lambda: (make(5, 12)[:, 1:4],), *shaped(make, [(3, 7)])]
    return Case(lambda x: x + x.flip(0), calls, (dict.fromkeys(range(2), Dim.DYNAMIC),))


def multiples(make: Make) -> Case:
    size = {0: 4 * Dim("k", max=1 << 30)}
    outside = shaped(make, [(18,), (18,)], [(4_000_000,), (8,)], [(8,), (12,)])
    calls = shaped(make, [(16,), (16,)], [(40,), (40,)], [(4,), (4,)])
    return Case(lambda x, y: x + y, calls, (size, size), outside)


def one_longer(make: Make) -> Case:
    d = Dim("d")
    calls = shaped(make, [(3, 5), (4, 5)], [(1, 5), (2, 5)], [(0, 5), (1, 5)])
    outside = shaped(make, [(3, 5), (3, 5)], [(1, 5), (9, 5)], [(900_000, 5), (4, 5)])
    return Case(lambda x, y: (x + y[1:], y * y), calls, ({0: d}, {0: d + 1}), outside)


def equal(make: Make) -> Case:
    sizes = {0: Dim("batch"), 1: Dim("length")}
    calls = shaped(make, [(3, 4)] * 2, [(1, 9)] * 2, [(5, 1)] * 2, [(0, 4)] * 2)
    outside = shaped(make, [(64, 256), (2, 2)], [(1, 4), (1, 5)], [(3, 4), (0, 4)])
    return Case(lambda x, y: (x * y).sum(1), calls, (sizes, sizes), outside)


def changed(make: Make) -> Case:
    def function(x: Tensor, y: Tensor) -> Tensor:
        x.add_(x)
        return y * y

    def aliased() -> Inputs:
        x = make(4, 4)
        return x, x.t()

    def strided() -> Inputs:
        return make(4, 8)[:, ::2], make(4, 4).t()

    def aliased_and_strided() -> Inputs:
        x = make(4, 8)[:, ::2]
        return x, x.t()

    return Case(
        function, [*shaped(make, [(4, 4)] * 2), strided], None, [aliased, aliased_and_strided]
    )


def read_twice(make: Make) -> Case:
    def same() -> Inputs:
        x = make(4, 4)
        return x, x.t()

    return Case(lambda x, y: x * y + y, [*shaped(make, [(4, 4)] * 2), same])


def empty(make: Make) -> Case:
    shapes: list[tuple[int, ...]] = [(0, 3), (), (2, 3)]
    return Case(lambda x, y, z: (x * y, x.sum(0), torch.cat([x, z]), y), shaped(make, shapes))


def mistyped(make: Make) -> Case:
    others = [torch.int8, torch.float32, torch.int64, torch.complex64]
    outside = [partial(lambda it: (torch.ones(3, 4, dtype=it),) * 2, it) for it in others]
    ranks = shaped(make, [(3, 4, 2)] * 2, [(3,)] * 2)
    return Case(lambda x, y: x + y, shaped(make, [(3, 4)] * 2), None, [*outside, *ranks])


def numbers(make: Make) -> Case:
    def function(x: Tensor, y: Tensor) -> tuple[Any, ...]:
        return x.shape[0] * 2, x * y.item()

    return Case(function, shaped(make, [(3,), ()], [(7,), ()]), ({0: Dim.DYNAMIC}, None))


def unread(make: Make) -> Case:
    sizes = ({0: Dim("read")}, {0: Dim("unread")})
    return Case(lambda x, y: x * x, shaped(make, [(3, 2), (5, 2)], [(4, 2), (9, 2)]), sizes)


def late(make: Make) -> Case:
    """The second input is permuted, and is first used after other kernels have run."""

    def inputs(rows: int, is_permuted: bool) -> Inputs:
        return make(6, 6), make(3, rows, 2).transpose(0, 1) if is_permuted else make(rows, 3, 2)

    calls = [partial(inputs, 4, True), partial(inputs, 5, True), partial(inputs, 5, False)]
    shapes = (None, dict.fromkeys(range(3), Dim.DYNAMIC))
    return Case(lambda x, y: y.flip(0) * x.cumsum(0)[-1, -1], [*calls], shapes)


def of_rows(name: str, function: Callable[[Tensor], Any], dynamic: int = 0) -> Any:
    """A kind with one dynamic size, of which the compiler takes it that there are two at least."""

    def kind(make: Make) -> Case:
        return Case(function, shaped(make, [(5, 3, 4)]), ({dynamic: Dim("rows")},))

    kind.__name__ = name
    return kind


def two_of_three(make: Make) -> Case:
    pair, other = {0: Dim("pair")}, {0: Dim("other")}
    outside = shaped(make, [(4000,), (2,), (2,)], [(2,), (4000,), (4000,)], [(6,), (6,), (9,)])
    calls = shaped(make, [(5,)] * 3)
    return Case(lambda a, b, c: (a + b, c * c), calls, (pair, pair, other), outside)


def changed_first(make: Make) -> Case:
    """The sizes of the last input are asserted after the first has been written."""

    def function(x: Tensor, y: Tensor) -> Tensor:
        return x.add_(x).sort().values + y[1:]

    d = Dim("d")
    outside = shaped(make, [(4,), (9,)])
    return Case(function, shaped(make, [(4,), (5,)]), ({0: d}, {0: d + 1}), outside)


KINDS = [repeated, permuted, channels_last, with_gaps, multiples, one_longer, equal, changed]
KINDS += [read_twice, empty, mistyped, numbers, unread, late, two_of_three, changed_first]
KINDS += [
    of_rows("second_row", lambda x: x[1] * x[0]),
    of_rows("first_two", lambda x: x[:2].sum(0)),
    of_rows("last_two", lambda x: x[-2:].sum(0)),
    of_rows("last_column", lambda x: x[:, -1] * x[:, 0], 1),
    of_rows("one_element", lambda x: x[0, 1] * x[1, 0], 1),
    of_rows("after_a_scan", lambda x: x.sort(0).values[1] * x[0]),
]


def signature_cases() -> dict[str, Callable[[], Case]]:
    def maker(dtype: str) -> Make:
        return lambda *sizes: make_tensor(sizes, dtype=getattr(torch, dtype), device="cpu")

    pairs = [(kind, dtype) for dtype in DTYPES.split() for kind in KINDS]
    return {f"{kind.__name__}-{dtype}": partial(kind, maker(dtype)) for kind, dtype in pairs}
