"""The checked-in artifacts, and torch's recorded answers for them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy
import safetensors

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
DEMO = FIXTURES / "demo/stories.pt2"
DYNAMIC = FIXTURES / "artifacts/2.11-f32-appended.pt2"
STRIDED = FIXTURES / "artifacts/2.8-strided.so"
WEIGHTLESS = FIXTURES / "artifacts/2.8-weightless-folded.so"
ONLY_CUBLAS = FIXTURES / "cuda/2.11-only-cublas.so"

DTYPES = {"BF16": ml_dtypes.bfloat16, "BOOL": "?", "F16": "f2", "F32": "f4", "F64": "f8"}
DTYPES |= {"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "U8": "u1"}

Array = numpy.ndarray[Any, Any]


def tensors_in(path: Path) -> dict[str, Array]:
    return {
        name: numpy.frombuffer(it["data"], DTYPES[it["dtype"]]).reshape(it["shape"]).copy()
        for name, it in safetensors.deserialize(path.read_bytes())
    }


def calls(artifact: Path) -> Iterator[tuple[list[Array], list[Array]]]:
    """The inputs and the outputs of each."""
    tensors = tensors_in(artifact.with_suffix(".answers.safetensors"))

    def numbered(prefix: str) -> list[Array]:
        names = (f"{prefix}{index}" for index in itertools.count())
        return [tensors[name] for name in itertools.takewhile(tensors.__contains__, names)]

    for call in range(sum(name.endswith(".out0") for name in tensors)):
        yield numbered(f"call{call}.in"), numbered(f"call{call}.out")


def assert_close(found: Any, expected: list[Array]) -> None:
    """Within the roundings that `tests/end_to_end/against_torch.rs` allows."""
    found = [found] if isinstance(found, numpy.ndarray) else found
    for ours, torchs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (torchs.dtype, torchs.shape)
        allowed = 0.0
        if torchs.dtype.kind not in "biu":
            roundings = 3 if torchs.itemsize == 2 else 12
            largest = numpy.abs(torchs.astype("f8")).max(initial=0)
            allowed = roundings * float(ml_dtypes.finfo(torchs.dtype).eps) * largest
        numpy.testing.assert_allclose(ours.astype("f8"), torchs.astype("f8"), 0, allowed)


def assert_replays(model: Any, artifact: Path) -> None:
    for inputs, outputs in calls(artifact):
        assert_close(model(*inputs), outputs)
