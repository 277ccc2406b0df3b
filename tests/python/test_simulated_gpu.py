"""Arrays of another library, on the simulator, whose streams run only when something waits."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy
import pytest

import aotload
from recorded import FIXTURES, ONLY_CUBLAS, Array, assert_close, calls, tensors_in

pytestmark = pytest.mark.skipif("SIMGPU_DRIVER" not in os.environ, reason="needs tests/simgpu/run")

DLPACK_CUDA, NON_BLOCKING = 2, 1


class Header(ctypes.Structure):
    """The start of a `DLManagedTensor`."""

    _fields_ = (("data", c_void_p), ("device_type", c_int), ("device_id", c_int))

    @classmethod
    def of(cls, capsule: Any) -> "Header":
        pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        return cls.from_address(address)


def cuda(name: str, *arguments: Any) -> None:
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def made_by(name: str, *arguments: Any) -> c_void_p:
    cuda(name, byref(handle := c_void_p()), *arguments)
    return handle


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    cuda("cuInit", 0)
    cuda("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", index))
    yield
    cuda("cuCtxPopCurrent_v2", byref(c_void_p()))


class GpuArray:
    """Has a stream of its own, on which its values are still on their way."""

    def __init__(self, like: Array, device: int = 0, offset: int = 0, waits: bool = True) -> None:
        self.like, self.device, self.waits, self.size = like, device, waits, c_size_t(like.nbytes)
        with on_device(device):
            self.stream = made_by("cuStreamCreate", NON_BLOCKING)
            start = made_by("cuMemAlloc_v2", c_size_t(like.nbytes + offset)).value or 0
            self.data = c_void_p(start + offset)
            cuda("cuMemcpyHtoDAsync_v2", self.data, like.ctypes, self.size, self.stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device

    def __dlpack__(self, stream: int | None) -> Any:
        if self.waits and stream:
            with on_device(self.device):
                cuda("cuEventRecord", event := made_by("cuEventCreate", 0), self.stream)
                cuda("cuStreamWaitEvent", c_void_p(stream), event, 0)
        header = Header.of(capsule := self.like.__dlpack__())
        header.data, header.device_type, header.device_id = self.data, *self.__dlpack_device__()
        return capsule

    @classmethod
    def queued_copy(cls, result: aotload.Tensor) -> "GpuArray":
        copy = cls(numpy.zeros(result.shape, result.dtype), result.__dlpack_device__()[1])
        source = c_void_p(Header.of(capsule := result.__dlpack__(stream=copy.stream.value)).data)
        with on_device(copy.device):
            cuda("cuMemcpyDtoDAsync_v2", copy.data, source, copy.size, copy.stream)
        del capsule
        return copy

    def read(self) -> Array:
        values = numpy.empty_like(self.like)
        with on_device(self.device):
            cuda("cuMemcpyDtoHAsync_v2", values.ctypes, self.data, self.size, self.stream)
            cuda("cuStreamSynchronize", self.stream)
        return values


def read(results: Any) -> list[Array]:
    return [GpuArray.queued_copy(result).read() for result in results]


@pytest.mark.parametrize(("device", "offset"), [(0, 0), (1, 0), (0, 4)])
def test_the_model_waits_for_its_inputs_stream(device: int, offset: int) -> None:
    model, (inputs, outputs) = (
        aotload.load(ONLY_CUBLAS, device_index=device),
        next(calls(ONLY_CUBLAS)),
    )
    results = model(*(GpuArray(array, device, offset) for array in inputs))
    assert {result.device for result in results} == {f"cuda:{device}"}
    assert_close(read(results), outputs)


def test_the_simulator_notices_an_input_that_nothing_waited_for() -> None:
    inputs, _ = next(calls(ONLY_CUBLAS))
    results = aotload.load(ONLY_CUBLAS)(*(GpuArray(array, waits=False) for array in inputs))
    assert [numpy.isnan(values).mean() for values in read(results)] == [1] * 4


@pytest.mark.parametrize("then", ["another call", "close"])
def test_a_result_that_another_stream_has_yet_to_read_is_not_reused(then: str) -> None:
    model, (inputs, outputs) = aotload.load(ONLY_CUBLAS), next(calls(ONLY_CUBLAS))
    copies = [GpuArray.queued_copy(result) for result in model(*map(GpuArray, inputs))]
    if then == "close":
        model.close()
    else:
        model(*(GpuArray(-array) for array in inputs))
    assert_close([copy.read() for copy in copies], outputs)


def test_results_outlive_the_model_and_numpys_come_to_the_host() -> None:
    inputs, outputs = next(calls(ONLY_CUBLAS))
    with aotload.load(ONLY_CUBLAS, "cuda:1") as model:
        on_gpu, on_host = model(GpuArray(inputs[0], 1), inputs[1]), model(*inputs)
    assert_close(read(on_gpu), outputs)
    assert_close(on_host, outputs)


def test_an_array_on_another_device_is_refused() -> None:
    inputs, _ = next(calls(ONLY_CUBLAS))
    with pytest.raises(aotload.InputError, match="on cuda:0, and cannot take a tensor on cuda:1"):
        aotload.load(ONLY_CUBLAS)(*(GpuArray(array, 1) for array in inputs))


@pytest.mark.parametrize("user_managed", [False, True])
def test_weights_wait_for_their_streams_too(user_managed: bool) -> None:
    artifact = FIXTURES / "cuda/2.11-weightless.so"
    weights = tensors_in(artifact.with_suffix(".weights.safetensors"))
    model, (inputs, outputs) = aotload.load(artifact), next(calls(artifact))
    on_gpu = {name: GpuArray(array) for name, array in weights.items()}
    model.load_constants(on_gpu, check_full_update=True, user_managed=user_managed)
    assert_close(model(*inputs), outputs)


def test_user_managed_weights_exist_once() -> None:
    artifact = FIXTURES / "cuda/2.11-weightless.so"
    weights = tensors_in(artifact.with_suffix(".weights.safetensors"))
    on_gpu = {name: GpuArray(array) for name, array in weights.items()}
    # The budget has no room for the weights, of which aotload holds no copy.
    model = aotload.load(artifact, device_memory=150_000, reserve=100_000)
    assert model.report.gpu and model.report.gpu.upload_bytes == 0
    model.load_constants(on_gpu, check_full_update=True, user_managed=True)
    inputs, outputs = next(calls(artifact))
    assert_close(model(*inputs), outputs)
    with pytest.raises(aotload.OutOfMemoryError):
        model.load_constants(weights, check_full_update=True)
    assert_close(model(*inputs), outputs)


def test_cuda_graphs_replay_a_call_that_repeats() -> None:
    inputs, outputs = next(calls(ONLY_CUBLAS))
    assert aotload.load(ONLY_CUBLAS).cuda_graphs() is None
    model = aotload.load(ONLY_CUBLAS, cuda_graphs=True)
    assert model.cuda_graphs() == aotload.CudaGraphs(captures=0, launches=0, refusal=None)
    for _ in range(5):
        assert_close(model(*inputs), outputs)
    graphs = model.cuda_graphs()
    assert graphs and (graphs.captures, graphs.refusal) == (1, None) and graphs.launches >= 3


def test_the_report_counts_weights_that_another_model_has_uploaded() -> None:
    artifact = FIXTURES / "cuda/2.11-weightless.so"
    weights = artifact.with_suffix(".weights.safetensors")
    models = [aotload.load(artifact, weights=weights) for _ in range(2)]
    first, second = (model.report.gpu for model in models)
    assert first and second and first.shared_bytes == 0
    assert second.shared_bytes >= 11 * 4099 * 4 > second.resident_bytes


def test_the_memory_options() -> None:
    budget: dict[str, Any] = {"device_memory": "150KB", "reserve": 100_000}
    with pytest.raises(aotload.OutOfMemoryError, match="offload=True keeps"):
        aotload.load(ONLY_CUBLAS, **budget)
    model = aotload.load(
        ONLY_CUBLAS, offload=True, load_mode="mmap", chunk_size="8KiB", readers=3, **budget
    )
    gpu = model.report.gpu
    assert gpu and gpu.name.startswith("Simulated GPU")
    # The small matrices go too, to leave what room there is for a copy of the large one.
    assert (gpu.offloaded_bytes, gpu.reserve_bytes) == (11 * 4099 * 4 + 2304, 100_000)
    assert (gpu.load_mode, gpu.chunk_bytes, gpu.readers) == ("mmap", 8192, 3)
    inputs, outputs = next(calls(ONLY_CUBLAS))
    assert_close(model(*inputs), outputs)
