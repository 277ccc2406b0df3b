"""The operators that come through the proxy executor, and their kin, beside eager torch.

The exports assert the strides of each result, so these are checked too.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from calls import All, Calls, compiled, differing, natively
from torch import linalg
from torch.nn.attention.flex_attention import flex_attention

import aotload

aten = torch.ops.aten


def eigh(matrix, side="L"):
    """A vector's phase is free, so this gives what does not depend on it."""
    values, vectors = linalg.eigh(matrix, side)
    return values, vectors.abs(), vectors * values[..., None, :] @ vectors.mH


def svd(matrix, is_full):
    left, values, right = linalg.svd(matrix, is_full)
    count = values.shape[-1]
    product = left[..., :count] * values[..., None, :] @ right[..., :count, :]
    return values, product, left @ left.mH, right.mH @ right


def linear_algebra(dtype) -> Calls:
    draw = partial(torch.randn, dtype=dtype)
    square, large, wide = draw(2, 3, 5, 5), draw(70, 70), draw(2, 4, 7)
    positive = square @ square.mH + torch.eye(5)
    singular = torch.tensor([[[0, 0], [0, 0]], [[1, 2], [2, 4]], [[0, 1], [1, 0]]], dtype=dtype)
    return {
        "det": (aten._linalg_det, square),
        "det of a view": (lambda it: aten._linalg_det(it.mT), square),
        "singular": (
            lambda it: (linalg.det(it), linalg.slogdet(it), linalg.inv_ex(it).info),
            singular,
        ),
        "slogdet": (linalg.slogdet, large),
        "lu": (lambda it: (linalg.lu_factor(it), linalg.lu_factor(it.mT)), wide),
        "inv": (linalg.inv, large),
        "solve": (linalg.solve_ex, square, draw(3, 5, 2)),
        "solve one matrix": (linalg.solve_ex, draw(5, 5), draw(4, 5, 2)),
        "solve for vectors": (linalg.solve, square, draw(2, 3, 5)),
        "solve on the right": (partial(linalg.solve, left=False), square, draw(2, 5)),
        "cholesky": (lambda it: (linalg.cholesky(it), linalg.cholesky(it, upper=True)), positive),
        "not positive": (lambda it: linalg.cholesky_ex(it).info, singular),
        "cholesky_solve": (torch.cholesky_solve, draw(5, 2), linalg.cholesky(positive)),
        "cholesky_inverse": (
            partial(torch.cholesky_inverse, upper=True),
            linalg.cholesky(positive).mH.clone(),
        ),
        "eigh": (lambda it: (eigh(it), eigh(it, "U"), linalg.eigvalsh(it)), square + 0),
        "svd": (lambda it: (svd(it, True), svd(it.mT, False), linalg.svdvals(it)), wide),
        "qr": (
            lambda it: (linalg.qr(it), linalg.qr(it.mT, "complete"), linalg.qr(it.mT, "r")),
            wide,
        ),
        "empty": (
            lambda it: (linalg.det(it), linalg.inv(it), linalg.qr(it), linalg.svd(it)),
            draw(2, 0, 0),
        ),
    }


def triangular() -> Calls:
    matrix = torch.randn(2, 4, 4) + 4 * torch.eye(4)
    return {
        f"triangular {upper} {left}": (
            partial(linalg.solve_triangular, upper=upper, left=left, unitriangular=upper == left),
            matrix,
            torch.randn(4, 4),
        )
        for upper in (False, True)
        for left in (False, True)
    }


def assigned(target, source):
    target = target.clone()
    target[:, 1:3], target[0] = source[:, :2], source[2]
    return target


def complex_numbers() -> Calls:
    x, y = torch.randn(2, 3, 4, 5, dtype=torch.cfloat)
    names = [
        "neg",
        "exp",
        "log",
        "sqrt",
        "reciprocal",
        "sin",
        "cos",
        "sinh",
        "cosh",
        "tanh",
        "sum",
        "mean",
        "prod",
    ]
    return {name: (getattr(torch, name), x.transpose(0, 2)) for name in names} | {
        "large tanh": (torch.tanh, 500 * x),
        "irfft": (
            lambda it: (torch.fft.irfft(it, 7, 0), torch.fft.irfftn(it), torch.fft.hfft2(it.mT)),
            x,
        ),
        "zeros": (lambda it: (torch.zeros(8, dtype=it.dtype), torch.full_like(it, 1.5)), x),
        "arithmetic": (
            lambda x, y: (x / y, torch.sub(x, y, alpha=2), x / y.real, x.conj() * y),
            x,
            y,
        ),
        "compared": (lambda x, y: (x == x[0], x != y, torch.where(x.real > 0, x, y)), x, y),
        "reduced": (lambda it: (it.sum((0, 2), True), it.mean(-1), it.prod(1)), x),
        "reshaped": (
            lambda it: (
                it.reshape(6, -1).exp(),
                it.mT.reshape(3, 20),
                it[:, ::2].reshape(3, 1, 2, 5).exp(),
            ),
            x,
        ),
        "views": (
            lambda it: (
                it[:, None, 2].expand(-1, 2, -1).exp(),
                it.diagonal(-1, 2, 0).exp(),
                it.flip(0, 2),
            ),
            x,
        ),
        "converted": (
            lambda it: (it.to(torch.cdouble), it.real.to(it.dtype), it.mT.contiguous()),
            x,
        ),
        "padded": (lambda it: (F.pad(it, (2, -1, -1, 1), value=3), torch.fft.fft2(it, (6, 3))), x),
        "gathered": (lambda it: F.pad(it, (1, 2), "replicate"), x),
        "made": (lambda it: (torch.complex(it.imag, it.real), torch.fft.ihfftn(it.real)), x),
        "powers": (lambda it: (it**2, it**-1, it**0.3), x),
        "istft": (partial(torch.istft, n_fft=6, hop_length=2), x),
        "assigned": (assigned, x, y),
        "einsum": (partial(torch.einsum, "bij,bkj->bik"), x, y),
    }


def images_and_counts() -> Calls:
    image, labels = torch.randn(2, 3, 41, 37), torch.randint(-3, 6, (4, 7))
    pixels = torch.randint(256, image.shape, dtype=torch.uint8)
    resize = partial(F.interpolate, antialias=True)
    calls: Calls = {}
    for mode in ("bilinear", "bicubic"):
        calls |= {
            f"{mode} down": (partial(resize, size=(9, 37), mode=mode), image),
            f"{mode} up": (
                partial(resize, scale_factor=1.7, mode=mode),
                image.contiguous(memory_format=torch.channels_last),
            ),
            f"{mode} corners": (
                partial(resize, size=(1, 50), mode=mode, align_corners=True),
                image,
            ),
            f"{mode} bytes": (partial(resize, size=(16, 45), mode=mode), pixels),
        }
    gaps = torch.randn(5, 6).masked_fill(torch.ones(5, 6).tril().bool(), torch.nan)
    return calls | {
        "medians": (lambda it: (it.median(0), it.nanmedian(1, True), it[0, -1].median(0)), gaps),
        "tied medians": (lambda it: (it.median(0), it.median(1)), labels // 3),
        "adaptive max": (
            partial(F.adaptive_max_pool2d, output_size=(2, 3), return_indices=True),
            image,
        ),
        "adaptive max 3d": (
            partial(F.adaptive_max_pool3d, output_size=(2, 2, 3), return_indices=True),
            image,
        ),
        "adaptive average 3d": (partial(F.adaptive_avg_pool3d, output_size=(2, 3, 4)), image),
        "average 3d": (
            partial(F.avg_pool3d, kernel_size=(3, 9, 9), padding=(1, 2, 0), ceil_mode=True),
            image,
        ),
        "unique": (partial(torch.unique, return_inverse=True, return_counts=True), labels),
        "unique floats": (torch.unique, torch.tensor([2, -0.0, torch.nan, 0, 2, torch.nan])),
        "runs": (
            partial(torch.unique_consecutive, return_inverse=True, return_counts=True),
            labels // 4,
        ),
        "bincount": (partial(torch.bincount, minlength=9), labels.flatten().abs()),
        "weighted": (torch.bincount, labels.flatten().abs(), torch.randn(28)),
    }


GROUPS = {
    "real matrices": lambda: linear_algebra(torch.float64) | triangular() | images_and_counts(),
    "complex numbers": lambda: linear_algebra(torch.cfloat) | complex_numbers(),
}


@pytest.mark.parametrize("group", GROUPS)
def test_they_give_eager_torchs_results(group: str, tmp_path: Path) -> None:
    torch.manual_seed(0)
    calls = {name: (it[0], *(x.clone() for x in it[1:])) for name, it in GROUPS[group]().items()}
    module = All(calls)
    found = natively(compiled(module, module.inputs, tmp_path / "model.pt2"), module.inputs)
    assert differing(found, module(*module.inputs), 1e-4) == []


def test_samples_follow_their_weights_and_bad_values_are_errors(tmp_path: Path) -> None:
    weights = torch.tensor([0.1, 0, 0.6, 0.3]).repeat(4000, 1)
    module = All(
        {
            "drawn": (
                lambda it: (torch.multinomial(it, 3), torch.multinomial(it, 2, True)),
                weights,
            ),
            "inverse": (linalg.inv, torch.eye(2)),
        }
    )
    with aotload.load(
        compiled(module, module.inputs, tmp_path / "model.pt2"), backend="native"
    ) as model:
        torch.manual_seed(0)
        distinct, repeated = model(*module.inputs)["drawn"]
        assert (distinct.sort().values == torch.tensor([0, 2, 3])).all()
        for drawn in (distinct[:, 0], repeated[:, 1]):
            torch.testing.assert_close(drawn.bincount() / 4000, weights[0], rtol=0.15, atol=0)
        torch.manual_seed(0)
        assert model(*module.inputs)["drawn"][0].equal(distinct)
        with pytest.raises(aotload.Error, match="row 0 is no distribution"):
            model({"drawn": [-weights], "inverse": [torch.eye(2)]})
        with pytest.raises(aotload.Error, match="matrix 0 is singular"):
            model({"drawn": [weights], "inverse": [torch.zeros(2, 2)]})


def test_flex_attention_keeps_to_its_exporters_threads_and_marks_are_ignored(
    tmp_path: Path,
) -> None:
    attend = partial(flex_attention, score_mod=lambda score, b, h, q, k: score + (q - k) / 100)
    module = All(
        {
            str(it): (attend, *torch.randn(3, 2, 4, 130, 16).to(it))
            for it in (torch.float32, torch.bfloat16)
        }
    )
    options = {"cpp.threads": 2, "cpp.enable_kernel_profile": True}
    package = compiled(module, module.inputs, tmp_path / "model.pt2", **options)
    with pytest.warns(RuntimeWarning, match="room for only 2 threads"):
        model = aotload.load(package, backend="native", threads=8)
    found, expected = model(*module.inputs), module(*module.inputs)
    assert differing(found, expected, 2e-2) == []
    assert differing(found, {"torch.float32": expected["torch.float32"]}, 1e-5) == []
