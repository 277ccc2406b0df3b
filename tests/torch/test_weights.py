"""How the exporter reads a checkpoint's matrices, and how it lays them out for format 2."""

from collections.abc import Callable
from itertools import product

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from aotload_export import packing, stored
from aotload_export.errors import ExportError
from aotload_export.format2 import narrowed


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1)[1],
        lambda a, b: torch.stack([a, b], dim=1).permute(2, 0, 1).contiguous()[-1],
        lambda a, b: torch.cat([a, b], dim=-1).T.chunk(3)[1].to(torch.float32),
        lambda a, b: a.view(2, 3, 10).transpose(0, 1).reshape(6, 10)[1:-1],
    ],
)
def test_rearranging_reads_nothing_and_then_a_piece_at_a_time(
    monkeypatch: pytest.MonkeyPatch, rearrange: Callable[[Tensor, Tensor], Tensor]
) -> None:
    monkeypatch.setattr(stored, "PIECE_ELEMENTS", 20)
    plain = torch.arange(120).bfloat16().view(2, 6, 10)
    result = rearrange(*map(stored.stored, plain))
    assert isinstance(result, stored.Stored)
    pieces = list(stored.pieces(result))
    assert max(it.numel() for it in pieces) <= 20
    assert torch.equal(torch.cat(pieces), rearrange(*plain.float()))


def test_one_expert_s_rows_are_read_from_its_own_tensor_alone() -> None:
    reads = []

    def expert(number: int) -> Tensor:
        return stored.Stored((6, 10), lambda it: reads.append((number, it)) or torch.ones(2, 10))

    gates, ups = (torch.stack([expert(it) for it in numbers]) for numbers in ((0, 1), (2, 3)))
    stored.loaded(torch.cat([gates, ups], dim=1)[1][7:9])
    assert reads == [(3, [slice(1, 3), slice(0, 10)])]


def test_a_linear_layer_and_a_table_are_never_read_whole(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(stored, "PIECE_ELEMENTS", 20)
    plain, x, sizes = torch.arange(60.0).view(6, 10), torch.ones(1, 3, 10), []

    def read(block: stored.Block) -> Tensor:
        sizes.append(plain[tuple(block)].numel())
        return plain[tuple(block)]

    matrix = stored.Stored(plain.shape, read)
    for bias in (None, torch.ones(6)):
        assert torch.equal(functional.linear(x, matrix, bias), functional.linear(x, plain, bias))
    assert torch.equal(functional.embedding(torch.tensor([4, 1]), matrix), plain[[4, 1]])
    assert torch.equal(matrix, stored.stored(plain))
    assert max(sizes) == 20


@pytest.mark.parametrize(("dtype", "run"), [(torch.bfloat16, 2), (torch.float16, 1)])
def test_floats_lie_in_panels(dtype: torch.dtype, run: int) -> None:
    rows = packing.padded(torch.randn(17, 33, generator=torch.Generator().manual_seed(0)).to(dtype))
    packed = packing.pack_floats(rows)
    assert packed.shape == packing.packed_shape(17, 33, dtype) == (2, 64 // run, 16, run)
    for output, place in product(range(32), range(64)):
        assert packed[output // 16, place // run, output % 16, place % run] == rows[output, place]


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_integers_lie_in_blocks_after_their_scales(kind: str) -> None:
    generator, largest = torch.Generator().manual_seed(0), 127 if kind == "int8" else 7
    integers = torch.randint(-largest, largest + 1, (32, 64), generator=generator).char()
    scales = torch.randn(32, 2, generator=generator).half()
    packed = packing.pack_integers(integers, scales, kind)
    assert packed.shape == packing.packed_shape(17, 33, kind)
    for output, place in product(range(32), range(64)):
        block, lane, at = packed[output // 16, place // 32], output % 16, place % 32
        assert block[:32].view(torch.float16)[lane] == scales[output, place // 32]
        if kind == "int8":
            found = int(block[32:].view(torch.int8).view(8, 16, 4)[at // 4, lane, at % 4])
        else:
            found = (int(block[32:].view(4, 16, 4)[at // 8, lane, at % 4]) >> (at & 4) & 15) - 8
        assert found == integers[output, place]


def test_a_weight_that_fp16_cannot_hold_is_refused() -> None:
    with pytest.raises(ExportError, match="too large for fp16"):
        narrowed(torch.tensor([[1e5]]), torch.float16)
