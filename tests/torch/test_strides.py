"""The native operators lay their results out as torch's fake tensors do, also with sizes of 1.

The compiled code counts on those strides. A recent export asserts them, and in any export the
kernel that reads a result would get wrong values.
"""

import os
import random
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import aotload
from case import Case
from verdict import difference, export

SAMPLES = int(os.environ.get("STRIDES_SAMPLES", "4"))
aten = torch.ops.aten


class Draw:
    """Sizes, half of which are 1, and tensors whose dimensions lie in any order."""

    def __init__(self, seed):
        self.chance = random.Random(seed)

    def sizes(self, rank):
        return [self.chance.choice([1, 1, 2, 3]) for _ in range(rank)]

    def tensor(self, *sizes, dtype=torch.float32):
        order = self.chance.sample(range(len(sizes)), len(sizes))
        made = torch.randn([sizes[at] for at in order], dtype=dtype)
        return made.permute([order.index(at) for at in range(len(sizes))])

    def any(self, rank=3, dtype=torch.float32):
        return self.tensor(*self.sizes(rank), dtype=dtype)


def convolution(rank, is_transposed=False):
    def sample(draw):
        batch, groups, seen, made, *rest = draw.sizes(4 + 2 * rank)
        channels = (groups * seen, made) if is_transposed else (groups * made, seen)
        name = f"conv{'_transpose' * is_transposed}{rank}d"
        options = {"groups": groups, "padding": int(not is_transposed)}
        image = draw.tensor(batch, groups * seen, *rest[:rank])
        return (
            lambda x, w: getattr(F, name)(x, w, **options),
            image,
            draw.tensor(*channels, *rest[rank:]),
        )

    return sample


def attention(draw):
    batch, heads, queries, keys = draw.sizes(4)
    q, k, v = (draw.tensor(batch, heads, it, 4) for it in (queries, keys, keys))
    return F.scaled_dot_product_attention, q, k, v


def pair(function, dtype=torch.float32):
    def sample(draw):
        sizes = draw.sizes(3)
        return function, draw.tensor(*sizes, dtype=dtype), draw.tensor(*sizes, dtype=dtype)

    return sample


def single(function, rank=3, dtype=torch.float32):
    return lambda draw: (function, draw.any(rank, dtype))


def products(draw):
    batch, rows, inner, columns = draw.sizes(4)
    left, right = draw.tensor(batch, rows, inner), draw.tensor(batch, inner, columns)
    return (
        lambda a, b: (a @ b, torch.addbmm(a[0, 0, 0], a, b), torch.cdist(a, b.mT, 3)),
        left,
        right,
    )


def lstm(draw):
    batch, steps, width = draw.sizes(3)
    states = [draw.tensor(1, batch, 2) for _ in range(2)]
    weights = [torch.randn(8, width), torch.randn(8, 2), torch.randn(8), torch.randn(8)]

    def run(x, h, c, *weights):
        return torch.lstm(x, (h, c), weights, True, 1, 0.0, False, False, False)

    return run, draw.tensor(steps, batch, width), *states, *weights


def first(x):
    return torch.zeros(x.shape[0], dtype=torch.int64)


def bags(table):
    rows = torch.arange(table.shape[0])
    return [F.embedding_bag(rows, table, rows, mode=it) for it in ("sum", "max")]


FAMILIES = {
    "convolutions": [convolution(*it) for it in [(1,), (1,), (1,), (2,), (3,), (1, 1), (2, 1)]],
    "images and sequences": [
        attention,
        lstm,
        products,
        single(lambda x: F.avg_pool2d(x, 7, 1, 3), 4),
        single(lambda x: F.adaptive_avg_pool2d(x.repeat(1, 1, 11, 11), (2, 2)), 4),
        single(bags, 2),
    ],
    "order and scans": [
        single(lambda x: (x.topk(1, 1), x.sort(1), x.sort(dim=0, stable=True), x.kthvalue(1, 1))),
        single(lambda x: (x.cumsum(1), x.cumprod(0), x.cummax(1), x.cummin(2), x.logcumsumexp(1))),
        single(lambda x: (x.median(), x.histc(3), torch.bucketize(x, torch.arange(3.0)))),
        single(lambda x: torch.searchsorted(torch.arange(3.0), x)),
    ],
    "indexing": [
        single(lambda x: ((x > 0).nonzero(), x.masked_select(x > 0), x[x[:, 0, 0] > 0])),
        pair(lambda x, y: x.masked_scatter(x > 0, y)),
        pair(lambda x, y: x.index_reduce(0, first(x), y, "amax")),
        pair(lambda x, y: x.scatter_reduce(1, (y > 9).long(), y, "prod")),
        pair(lambda x, y: x.index_put([first(x)], y, True)),
    ],
    "complex numbers": [
        single(lambda x: (torch.fft.rfft(x, dim=1), torch.fft.rfft2(x))),
        single(lambda x: (torch.fft.fft(x, dim=0), torch.fft.ifft2(x)), dtype=torch.complex64),
        single(lambda x: (x.abs(), x.angle(), x * 2), dtype=torch.complex64),
        pair(lambda x, y: (x * y, torch.cat([x, y], 1)), torch.complex64),
        pair(torch.polar),
    ],
    "random numbers": [
        single(lambda x: (aten.uniform(x) < 2, aten.normal_functional(x).isfinite())),
        single(lambda x: aten.exponential(x) >= 0),
    ],
}


def assert_agrees(samples, package):
    def function(*tensors):
        given = iter(tensors)
        results = [run(*(next(given) for _ in inputs)) for run, *inputs in samples]
        parts = (
            torch.view_as_real(it) if it.is_complex() else it for it in pytree.tree_leaves(results)
        )
        return [it.float() + 1 for it in parts]

    inputs = tuple(tensor for _, *tensors in samples for tensor in tensors)
    export(Case(function, [lambda: inputs]), package)
    model = aotload.load(package, backend="native")
    assert difference(model(*inputs), function(*inputs)) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_layouts(family, tmp_path: Path) -> None:
    torch.manual_seed(0)
    draw = Draw(family + os.environ.get("STRIDES_SEED", ""))
    samples = [sample(draw) for sample in FAMILIES[family] for _ in range(SAMPLES)]
    assert_agrees(samples, tmp_path / "model.pt2")


def test_a_signal_with_one_channel_that_was_transposed(tmp_path: Path) -> None:
    sample = lambda x, w: F.conv1d(x.transpose(1, 2), w), torch.randn(2, 9, 1), torch.randn(4, 1, 3)
    assert_agrees([sample], tmp_path / "model.pt2")
