"""Results that repeat, and inputs that are permuted, related, complex, aliased or empty."""

import zipfile
from pathlib import Path
from typing import Any

import numpy
import pytest

import aotload
from recorded import DYNAMIC, FIXTURES, Array

PACKAGE = FIXTURES / "artifacts/2.16-signatures.pt2"


def counting(*shape: int) -> Array:
    return numpy.arange(numpy.prod(shape), dtype="f4").reshape(shape)


def keywords(**changes: Any) -> dict[str, Any]:
    usual = {"permuted": counting(3, 4, 5).swapaxes(0, 1), "fours": [counting(8)] * 2}
    usual |= {"short": counting(3, 5), "long": counting(4, 5)}
    return usual | {"pairs": numpy.complex64([1 + 2j, 3 - 4j])} | changes


def assert_right(model: aotload.Model, **changes: Any) -> None:
    changed, given = counting(4, 4), keywords(**changes)
    expected = dict.fromkeys(["squares", "again"], counting(4, 4) ** 2)
    expected |= {"summed": given["permuted"].sum(0), "added": sum(given["fours"])}
    expected |= {"shifted": given["short"] + given["long"][1:], "doubled": 2 * given["pairs"]}
    numpy.testing.assert_equal(model(changed, counting(4, 4), **given), expected)
    numpy.testing.assert_equal(changed, counting(4, 4) + 1)


@pytest.fixture(scope="module")
def package() -> aotload.Model:
    return aotload.load(PACKAGE)


@pytest.fixture(scope="module")
def library(tmp_path_factory: pytest.TempPathFactory) -> aotload.Model:
    """The same code, without the source that tells about its inputs."""
    path: Path = tmp_path_factory.mktemp("bare") / "model.so"
    with zipfile.ZipFile(PACKAGE) as archive:
        path.write_bytes(archive.read(next(it for it in archive.namelist() if it.endswith(".so"))))
    return aotload.load(path, threads=2)


@pytest.fixture(params=["package", "library"])
def model(request: pytest.FixtureRequest) -> Any:
    return request.getfixturevalue(request.param)


def test_the_exported_layout_gives_the_right_values(model: aotload.Model) -> None:
    assert_right(model)
    assert_right(model, permuted=counting(2, 7, 12).swapaxes(0, 1)[..., ::1])


def test_a_package_takes_any_layout(package: aotload.Model) -> None:
    for permuted in (counting(4, 3, 5), counting(5, 2, 6).T, counting(4, 6, 8)[:, ::2, 1:]):
        assert_right(package, permuted=permuted)


def test_a_bare_library_refuses_another_order_and_names_the_stride(library: aotload.Model) -> None:
    with pytest.raises(aotload.InputError, match=r"stride 5 in dimension 0.* as input permuted"):
        assert_right(library, permuted=counting(4, 3, 5))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"fours": [counting(18)] * 2}, "size 16 in dimension 0, .* as input fours.0"),
        ({"fours": [counting(4_000_000), counting(8)]}, "size 4000000 .* as input fours.1"),
        ({"long": counting(3, 5)}, "size 4 in dimension 0, .* as input long"),
        ({"long": counting(0, 5)}, "as input long"),
        ({"pairs": numpy.int8([1, 2])}, r"takes complex64 \[2\] as input pairs"),
    ],
)
def test_what_does_not_fit_is_refused(
    model: aotload.Model, changes: dict[str, Any], phrase: str
) -> None:
    changed = counting(4, 4)
    with pytest.raises(aotload.InputError, match=phrase):
        model(changed, counting(4, 4), **keywords(**changes))
    numpy.testing.assert_equal(changed, counting(4, 4))
    assert_right(model)


def test_sizes_0_and_1_work_and_are_still_compared(package: aotload.Model) -> None:
    for rows in (0, 1):
        sizes = {"short": counting(rows, 5), "long": counting(rows + 1, 5)}
        assert_right(package, fours=[counting(4 * rows)] * 2, **sizes)
        with pytest.raises(aotload.InputError, match="as input long"):
            package(counting(4, 4), counting(4, 4), **keywords(**sizes | {"long": counting(7, 5)}))
    with pytest.raises(aotload.InputError, match=r"as input fours\.1"):
        package(counting(4, 4), counting(4, 4), **keywords(fours=[counting(8), counting(0)]))


def test_an_older_package_compares_the_sizes_that_must_be_equal() -> None:
    with pytest.raises(aotload.InputError, match=r"size 9 in dimension 0, .* as input 1"):
        aotload.load(DYNAMIC)(numpy.zeros((1, 9), "i4"), numpy.int32([0, 1]))


def test_a_write_to_an_input_that_another_shares_is_refused(model: aotload.Model) -> None:
    for changed in (counting(4, 4), counting(4, 8)[:, ::2]):
        before = changed.copy()
        for alias in (changed.T, changed):
            with pytest.raises(aotload.InputError, match=r"writes to input 0.*pass a copy"):
                model(changed, alias, **keywords())
            numpy.testing.assert_equal(changed, before)
    both = counting(4, 8)
    results = model(both[:, :4], both[:, 4:], **keywords())
    numpy.testing.assert_equal(both, counting(4, 8) + ([1] * 4 + [0] * 4))
    numpy.testing.assert_equal(results["squares"], both[:, 4:] ** 2)


def test_inputs_have_names_types_and_shapes(package: aotload.Model) -> None:
    names = ["0", "1", "permuted", "fours.0", "fours.1", "short", "long", "pairs"]
    assert [it.name for it in package.inputs] == names
    assert package.inputs[3] == aotload.Input("fours.0", "float32", (range(8, 2**32 + 1),))
    assert package.inputs[7] == aotload.Input("pairs", "complex64", (2,))


def test_a_list_for_a_tensor_is_called_that() -> None:
    with pytest.raises(aotload.InputError, match="argument 1 is of type list"):
        aotload.load(DYNAMIC)(numpy.int32([[1, 2]]), [0, 1])


def test_an_older_library_takes_only_sizes_that_are_sure_to_agree() -> None:
    model = aotload.load(FIXTURES / "artifacts/2.8-f16-appended.so")
    model(numpy.zeros((1, 2), "i4"), numpy.int32([0, 1]))
    with pytest.raises(
        aotload.InputError, match=r"must equal dimension 0 of input 1.*trust_inputs"
    ):
        model(numpy.zeros((1, 9), "i4"), numpy.int32([0, 1]))


def test_an_artifact_without_checks_needs_trust_and_its_source_tells_the_types() -> None:
    old, inputs = FIXTURES / "artifacts/2.6-bf16.pt2", (numpy.int32([[1, 2]]), numpy.int32([0, 1]))
    with pytest.raises(aotload.InputError, match=r"what types and shapes.*trust_inputs=True"):
        aotload.load(old)(*inputs)
    model = aotload.load(old, trust_inputs=True)
    model(*inputs)
    with pytest.raises(aotload.InputError, match="takes int32 as input 0, not int64"):
        model(numpy.array([[1, 2]]), numpy.array([0, 1]))


@pytest.mark.parametrize("check_inputs", [True, False])
def test_an_order_that_cannot_be_known_is_not_guessed(check_inputs: bool) -> None:
    old = FIXTURES / "artifacts/2.6-weightless.so"
    model = aotload.load(
        old, weights=old.with_suffix(".weights.safetensors"), check_inputs=check_inputs
    )
    with pytest.raises(aotload.InputError, match="does not tell whether input 0"):
        model(counting(16, 3).T)
