"""The work that calls aotload's Python package, in a process that never imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy

import aotload
from child import call_one_of
from driver import Card
from recorded import Array, calls, tensors_in


def deviation(found: Array, expected: Array) -> float:
    """The largest difference, in epsilons of the largest expected value."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return numpy.inf
    wide = expected.astype("f8")
    difference = numpy.abs(found.astype("f8") - wide).max() / numpy.abs(wide).max()
    return float(numpy.nan_to_num(difference / float(ml_dtypes.finfo(found.dtype).eps), nan=1e30))


def deviations(model: Any, artifact: Path, judge: Callable[..., Any] | None = None) -> Any:
    """The worst for each type of output, from the recorded answers or else from `judge`'s."""
    worst: dict[str, float] = {}
    for inputs, recorded in calls(artifact):
        outputs = model(*inputs)
        outputs = [outputs] if isinstance(outputs, numpy.ndarray) else outputs
        for found, expected in zip(outputs, judge(*inputs) if judge else recorded, strict=True):
            name = expected.dtype.name
            worst[name] = max(worst.get(name, 0.0), deviation(found, expected))
    return {"backend": model.report.backend, "epsilons": worst}


def replay(artifact: str, backend: Any = "native") -> Any:
    weights = Path(artifact).with_suffix(".weights.safetensors")
    with aotload.load(artifact, backend=backend, trust_inputs=True) as model:
        if weights.exists():
            model.load_constants(tensors_in(weights), check_full_update=True)
        return deviations(model, Path(artifact))


def one_token(model: Any, token: int) -> Array:
    logits: Array = model(numpy.array([[token]], "i4"), numpy.array([0], "i4"))
    return logits


def errors_after_a_bad_token(artifact: str) -> list[str]:
    """Of that call, and of a good one after it."""
    model, errors = aotload.load(artifact), []
    for token in (1 << 20, 1):
        try:
            one_token(model, token)
        except aotload.Error as error:
            errors.append(str(error))
    return errors


def load_twice(artifact: str) -> Any:
    """What each load took from the card and what stayed after it, and whether they agree."""
    card = Card()
    idle, loaded, left, logits = card.free_bytes(), [], [], []
    for _ in range(2):
        with aotload.load(artifact) as model:
            logits.append(one_token(model, 1).tobytes())
            loaded.append(idle - card.free_bytes())
        left.append(idle - card.free_bytes())
    return {"loaded_bytes": loaded, "left_bytes": left, "agree": logits[0] == logits[1]}


if __name__ == "__main__":
    call_one_of(replay, errors_after_a_bad_token, load_twice)
