"""`load`, which takes the arguments of torch's loaders and aotload's own."""

import contextlib
import importlib.util
import io
import os
import pathlib
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Literal

from aotload import _native, _sources
from aotload._errors import Error
from aotload._loader import Path, paths_in
from aotload._model import Model
from aotload._options import named


def load(
    path: Path | bytes | IO[bytes],
    device: object = None,
    device_index: int = -1,
    *,
    model_name: str | None = None,
    weights: Path | Iterable[Path] | None = None,
    threads: int | None = None,
    exporter_cores: int | None = None,
    seed: int | None = None,
    check_inputs: bool = True,
    trust_inputs: bool = False,
    allow_small_sizes: bool = False,
    backend: Literal["native", "libtorch"] | None = None,
    libtorch: Path | None = None,
    op_libraries: Path | Iterable[Path] | None = None,
    memory: int | str | None = None,
    device_memory: int | str | None = None,
    reserve: int | str | None = None,
    offload: bool = False,
    cuda_graphs: bool = False,
    profile: bool = False,
    load_mode: Literal["mmap", "read", "direct"] | None = None,
    chunk_size: int | str | None = None,
    readers: int | None = None,
    run_single_threaded: bool = False,
    num_runners: int = 1,
    use_stream_affinity: bool = False,
) -> Model:
    """Loads an AOTInductor artifact. That is native code, so load only what you trust.

    >>> load("fixtures/demo/stories.pt2", threads=1).report.backend
    'native'

    A size is a number of bytes, or a text such as "512MiB" or "24GB".

    Args:
        path: A .pt2, its unzipped folder or a .so. Bytes or an open file go to a temporary file.
        device: "cpu", "cuda", "cuda:N" or a torch.device. By default, what it was compiled for.
        device_index: The GPU, if `device` names none. By default torch's current one, or the first.
        model_name: One of a package's models. By default its only one, or the one called "model".
        weights: safetensors files, or folders of them, to take constants from by name.
        threads: How many compute on the CPU. By default, one for each physical core.
        exporter_cores: Those of the exporting machine, for a bare .so from torch 2.12 on.
        seed: Makes the random operators repeatable. By default they follow `torch.manual_seed`.
        check_inputs: Whether a call is an error unless its types and sizes are known to work.
        trust_inputs: Runs a call that the export tells too little to check.
        allow_small_sizes: Tries sizes below a dimension's recorded range, as it does 0 and 1.
        backend: Who supplies the operators. By default aotload, if it has them all.
        libtorch: Where that is, should it be needed. By default, in this Python's torch.
        op_libraries: Libraries that register custom operators with libtorch.
        memory: The most host memory for the model. Weights that do not fit are read from storage.
            By default, what is available.
        device_memory: The most that the model may allocate on its GPU.
        reserve: What the weights must leave for working memory, there or of `memory`.
        offload: Whether weights that do not fit the GPU stay in host memory or in storage.
        cuda_graphs: Whether a call on a GPU that repeats with the same shapes becomes one launch.
        profile: Whether each operator and kernel is timed, for `Model.take_profile`.
        load_mode: How weights are read on their way to a GPU. By default, it depends on the cache.
        chunk_size: The most that goes to a GPU in one copy.
        readers: How many threads read weights for a GPU.
        run_single_threaded: For torch's sake. It has no effect.
        num_runners: How many calls can run side by side, on one copy of the weights.
        use_stream_affinity: For torch's sake. It has no effect.

    Raises:
        OSError: The file cannot be read.
        InputError: An argument is wrong.
        OutOfMemoryError: The weights do not fit.
        Error: The file is no artifact, or cannot run on this machine.
    """
    # `aoti_load_package` takes `run_single_threaded` in this place.
    device = None if device is None or isinstance(device, bool) else str(device)
    gpu_index = device_index if device_index >= 0 else _torchs_current_gpu()
    if device == "cuda" and gpu_index is not None:
        device = f"cuda:{gpu_index}"
    checkpoints = paths_in(weights)
    options = named(
        device=device,
        model=model_name,
        weights=checkpoints,
        defer_weights=not checkpoints,  # as under torch, they may follow the load
        threads=threads,
        exporter_cores=exporter_cores,
        runners=num_runners,
        seed=seed,
        check_inputs=check_inputs,
        trust_inputs=trust_inputs,
        allow_small_sizes=allow_small_sizes,
        backend=backend,
        libtorch=libtorch or own_torch(),
        op_library=paths_in(op_libraries),
        memory=memory,
        device_memory=device_memory,
        reserve=reserve,
        offload=offload,
        cuda_graphs=cuda_graphs,
        load_mode=load_mode,
        chunk_size=chunk_size,
        readers=readers,
    )
    with _on_disk(path) as file:
        default_gpu = None if device else gpu_index
        try:
            native = _native.Model(file, options, default_gpu, profile)
        except Error:
            if not _sources.holds_only_sources(pathlib.Path(file)):
                raise
            with _sources.compiled(pathlib.Path(file), model_name, _torch_folder()) as folder:
                native = _native.Model(folder, options, default_gpu, profile)
    model = Model(
        native, is_seeded=seed is not None, trusts_inputs=trust_inputs or not check_inputs
    )
    report = model.report
    if report.kernel_threads < report.threads:
        problem = f"is known to have room for only {report.kernel_threads} threads in its kernels"
        warnings.warn(f"{file} {problem}; see exporter_cores", RuntimeWarning, stacklevel=2)
    return model


def _torchs_current_gpu() -> int | None:
    cuda = sys.modules.get("torch.cuda")
    return cuda.current_device() if cuda and cuda.is_initialized() else None


def own_torch() -> str | None:
    """A process can hold one libtorch, so it must be the one that `import torch` would load."""
    if "torch" in sys.modules or os.environ.get("AOTLOAD_LIBTORCH"):
        return None
    return _torch_folder()


def _torch_folder() -> str | None:
    spec = importlib.util.find_spec("torch")
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


@contextlib.contextmanager
def _on_disk(path: Path | bytes | IO[bytes]) -> Iterator[Path]:
    if isinstance(path, (str, os.PathLike)):
        yield path
        return
    if isinstance(path, (bytes, bytearray, memoryview)):
        path = io.BytesIO(path)
    if not hasattr(path, "read") or isinstance(path, io.TextIOBase):
        raise TypeError(
            f"path must be a path, bytes or an open binary file, not {type(path).__name__}"
        )
    # The model keeps its mapping after the name has gone.
    with tempfile.NamedTemporaryFile(prefix="aotload-") as copy:
        if path.seekable():
            path.seek(0)
        shutil.copyfileobj(path, copy)
        copy.flush()
        yield copy.name
