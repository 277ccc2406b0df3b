"""torch's own CUDA tensors, streams and allocator, on the simulator. Needs tests/simgpu/run.

It has a process to itself, since the stand-ins must be loaded before torch. torch's kernels
cannot run, so tensors are only copied whole.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import aotload
from fake_h100 import libraries

# The simulator comes first, and the fake H100 answers what is left.
assert "torch" not in sys.modules
ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
libraries.load()
# The simulator is cuBLAS too, but torch brings NVIDIA's under that name.
os.environ["AOTLOAD_CUBLAS"] = "libcuda.so.1"
sys.path.append(str(Path(__file__).parents[1] / "python"))

import torch  # noqa: E402

from recorded import FIXTURES, ONLY_CUBLAS, Array, assert_close, calls, tensors_in  # noqa: E402

StreamOn = Callable[[int], torch.cuda.Stream]
INPUTS, OUTPUTS = next(calls(ONLY_CUBLAS))


@pytest.fixture(params=[torch.cuda.default_stream, torch.cuda.Stream], ids=["default", "side"])
def stream_on(request: pytest.FixtureRequest) -> Any:
    return request.param


def on_its_way(array: Array, device: int = 0) -> torch.Tensor:
    """Is NaN until the current stream has run, even in memory that torch had cached."""
    values = torch.from_numpy(array)
    return torch.full_like(values, torch.nan).to(device).copy_(values, non_blocking=True)


def read(tensors: list[torch.Tensor]) -> list[Array]:
    return [tensor.cpu().numpy() for tensor in tensors]


@pytest.mark.parametrize("device", [0, 1])
def test_the_model_waits_for_the_current_stream_of_its_own_device(
    stream_on: StreamOn, device: int
) -> None:
    model = aotload.load(ONLY_CUBLAS, device_index=device)
    with torch.cuda.stream(stream_on(device)):
        inputs = [on_its_way(array, device) for array in INPUTS]
        torch.cuda.set_device(1 - device)
        results = model(*inputs)
        assert torch.cuda.current_device() == 1 - device
        assert {result.device for result in results} == {torch.device("cuda", device)}
        assert_close(read(results), OUTPUTS)


@pytest.mark.parametrize("then", ["another call", "close"])
def test_a_result_that_torch_has_yet_to_read_is_not_reused(stream_on: StreamOn, then: str) -> None:
    model = aotload.load(ONLY_CUBLAS)
    with torch.cuda.stream(stream_on(0)):
        copies = [result.clone() for result in model(*map(on_its_way, INPUTS))]
    if then == "close":
        model.close()
    else:
        model(*(-array for array in INPUTS))
    torch.cuda.synchronize()
    assert_close(read(copies), OUTPUTS)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_model_goes_to_torchs_current_device(device: str | None) -> None:
    with torch.cuda.device(1):
        model = aotload.load(ONLY_CUBLAS, device)
    assert model(*(on_its_way(array, 1) for array in INPUTS))[0].device.index == 1


def test_results_outlive_the_model() -> None:
    with aotload.load(ONLY_CUBLAS) as model:
        results = model(*map(on_its_way, INPUTS))
    assert_close(read(results), OUTPUTS)


def test_a_tensor_on_another_device_is_refused() -> None:
    with pytest.raises(aotload.InputError, match="on cuda:0, and cannot take a tensor on cuda:1"):
        aotload.load(ONLY_CUBLAS)(*(on_its_way(array, 1) for array in INPUTS))


@pytest.mark.parametrize("user_managed", [False, True])
def test_weights_wait_for_their_stream_too(stream_on: StreamOn, user_managed: bool) -> None:
    artifact = FIXTURES / "cuda/2.11-weightless.so"
    weights = tensors_in(artifact.with_suffix(".weights.safetensors"))
    model, (inputs, outputs) = aotload.load(artifact), next(calls(artifact))
    with torch.cuda.stream(stream_on(0)):
        on_gpu = {name: on_its_way(array) for name, array in weights.items()}
        model.load_constants(on_gpu, check_full_update=True, user_managed=user_managed)
    del on_gpu
    assert_close(model(*inputs), outputs)
