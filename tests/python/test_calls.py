"""Calls on NumPy arrays, and on those of a library that aotload does not know."""

import doctest
import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import pytest

import aotload
from recorded import (
    DEMO,
    DYNAMIC,
    FIXTURES,
    ROOT,
    STRIDED,
    Array,
    assert_close,
    assert_replays,
    calls,
)

NATIVE = [
    "2.6-bf16.pt2",
    "2.6-f32-static.so",
    "2.8-f16-appended.so",
    "2.8-strided.so",
    "2.11-f32-appended.pt2",
    "2.11-operators.so",
    "2.11-scalars.so",
    "2.16-blob.pt2",
]


class Unknown:
    """An array that has DLPack and nothing else."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __dlpack__(self, stream: None) -> Any:
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()


def test_these_tests_have_no_torch() -> None:
    assert importlib.util.find_spec("torch") is None


@pytest.mark.parametrize("artifact", [DEMO, *(FIXTURES / "artifacts" / it for it in NATIVE)])
def test_results_are_torchs(artifact: Path) -> None:
    needs_trust = artifact.name.startswith("2.6") or artifact == STRIDED
    assert_replays(aotload.load(artifact, "cpu", trust_inputs=needs_trust), artifact)


def test_an_empty_batch_needs_no_option() -> None:
    artifact = FIXTURES / "artifacts/2.11-orders.so"
    assert_replays(aotload.load(artifact), artifact)


def test_an_input_is_used_in_place() -> None:
    (pixels, gapped, counter), outputs = next(calls(STRIDED))
    counter, expected = numpy.asfortranarray(counter), counter + 1
    assert_close(aotload.load(STRIDED, trust_inputs=True)(pixels, gapped, counter), outputs)
    assert (counter == expected).all()


def test_a_result_is_the_models_own_memory_until_the_last_view_goes() -> None:
    model, (inputs, _) = aotload.load(DYNAMIC), next(calls(DYNAMIC))
    logits = model(*inputs)
    size, row = logits.nbytes, logits[0, -1]
    del logits
    assert model.working_memory().held_bytes == size
    del row
    assert model.working_memory().held_bytes == 0 < model.working_memory().peak_bytes


def test_a_call_keeps_no_input() -> None:
    model, ((tokens, positions), _) = aotload.load(DYNAMIC), next(calls(DYNAMIC))
    references = sys.getrefcount(tokens)
    model(tokens, positions)
    with pytest.raises(aotload.InputError):
        model(tokens, tokens)
    assert sys.getrefcount(tokens) == references


def test_awkward_arrays_are_copied_and_left_as_they_are() -> None:
    inputs, outputs = next(calls(STRIDED))

    def in_records(array: Array) -> Array:
        records = numpy.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
        records["value"] = array
        return records["value"]

    for awkward in [
        lambda it: numpy.frombuffer(it.tobytes(), it.dtype).reshape(it.shape),
        lambda it: it[::-1].copy()[::-1],
        lambda it: it.astype(">f4"),
        in_records,
    ]:
        given = [awkward(array) for array in inputs]
        assert_close(aotload.load(STRIDED, trust_inputs=True)(*given), outputs)
        assert (given[2] == inputs[2]).all()


def test_another_library_gets_dlpack_tensors() -> None:
    inputs, outputs = next(calls(DYNAMIC))
    logits = aotload.load(DYNAMIC)(*map(Unknown, inputs))
    assert isinstance(logits, aotload.Tensor)
    assert (logits.dtype, logits.shape, logits.device) == ("float32", (1, 21, 96), "cpu")
    one, other = numpy.from_dlpack(logits), numpy.from_dlpack(logits)
    assert numpy.shares_memory(one, other)
    assert_close(one, outputs)


def test_other_threads_run_during_a_call() -> None:
    model = aotload.load(DEMO, threads=1)
    inputs = [Unknown(numpy.ones((1, 256), "i4")), Unknown(numpy.arange(256, dtype="i4"))]
    gate, has_run, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: has_run.append(gate.wait()))
    other.start()
    # From here on, this thread keeps the GIL unless it gives it up.
    sys.setswitchinterval(1000)
    try:
        gate.set()
        assert any(model(*inputs) and has_run for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_take_turns_with_one_model() -> None:
    model, (inputs, outputs) = aotload.load(DYNAMIC), next(calls(DYNAMIC))
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda _: model(*inputs), range(40)):
            assert_close(logits, outputs)


def test_the_flat_interface_is_torchs() -> None:
    loader, (inputs, outputs) = aotload.load(DYNAMIC).loader, next(calls(DYNAMIC))
    assert_close(loader.run(inputs), outputs)
    assert_close(loader.boxed_run(inputs), outputs)
    assert inputs == []


@pytest.mark.parametrize("name", ["aotload", "aotload._load", "aotload._model"])
def test_the_examples_in_the_docstrings_run(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(ROOT)
    outcome = doctest.testmod(sys.modules[name], extraglobs={"model": aotload.load(DEMO)})
    assert outcome.attempted > outcome.failed == 0
