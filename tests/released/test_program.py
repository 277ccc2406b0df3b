"""A program written against release 6802ef4. It is never edited."""

import inspect
from pathlib import Path

import numpy
import pytest

import aotload

FIXTURES = Path(__file__).parents[2] / "fixtures"
LOAD_REPORT = """backend libtorch device threads checks_inputs seconds step_seconds weight_bytes
inflated_bytes misaligned_weight_bytes paged_bytes peak_host_bytes peak_host_private_bytes
peak_device_bytes gpu"""
OPTIONS = """path device device_index model_name weights threads check_inputs backend libtorch
op_libraries device_memory reserve offload load_mode chunk_size readers run_single_threaded
num_runners use_stream_affinity"""
GPU_REPORT = """name cuda_version cublas_version resident_bytes offloaded_bytes reserve_bytes
free_memory_change_bytes load_mode upload_bytes upload_seconds readers chunk_bytes pinned_bytes"""


def test_it_loads_and_runs() -> None:
    inputs = [numpy.int32([[0, 48, 79]]), numpy.int32([0, 1, 2])]
    with aotload.load(FIXTURES / "demo/stories.pt2", "cpu", threads=2) as model:
        assert isinstance(model, aotload.Model) and isinstance(model.loader, aotload.Loader)
        model.read_ahead()
        logits = model(*inputs)
        assert logits.shape == (1, 3, 768)
        assert (model.loader.run(inputs)[0] == logits).all()
        assert (model.loader.boxed_run(list(inputs))[0] == logits).all()
        assert model.get_metadata()["AOTI_DEVICE_KEY"] == "cpu"
        assert len(model.get_call_spec()) == 2
        memory = model.working_memory()
        assert isinstance(memory, aotload.WorkingMemory)
        assert 0 < memory.held_bytes <= memory.peak_bytes
        with pytest.raises(aotload.InputError):
            model(numpy.float32([[0, 1]]), numpy.int32([0, 1]))
    with pytest.raises(aotload.Error):
        model(*inputs)
    assert isinstance(model.report, aotload.LoadReport) and model.report.threads == 2
    assert set(LOAD_REPORT.split()) <= set(vars(model.report))
    assert set(OPTIONS.split()) <= set(inspect.signature(aotload.load).parameters)
    assert issubclass(aotload.OutOfMemoryError, aotload.Error)
    assert isinstance(aotload.__version__, str) and hasattr(aotload.Tensor, "__dlpack__")


def test_it_replaces_constants() -> None:
    weights = FIXTURES / "artifacts/2.16-blob.weights.safetensors"
    model = aotload.load(FIXTURES / "artifacts/2.16-blob.pt2", weights=weights)
    assert "k_cache" in model.get_constant_fqns()
    twos = numpy.full((3, 9), 2, numpy.float32)
    model.load_constants({"k_cache": twos}, check_full_update=False, user_managed=True)
    model.loader.load_constants({"k_cache": twos * 2}, False, False)
    assert (numpy.asarray(model.get_constant("k_cache")) == 4).all()
    model.replace_weights([weights])
    model.close()


def test_it_reports_on_a_gpu() -> None:
    with aotload.load(FIXTURES / "cuda/2.11-only-cublas.so", device_index=1) as model:
        assert isinstance(model.report.gpu, aotload.GpuReport) and model.report.device == "cuda:1"
        assert set(GPU_REPORT.split()) <= set(vars(model.report.gpu))
