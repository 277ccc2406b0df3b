"""What a load chose and cost. A field means what it does in the command's JSON."""

import json
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    """The GPU's part of a load."""

    name: str
    cuda_version: str
    cublas_version: str | None
    resident_bytes: int
    """The weights and buffers in the device's own memory."""
    shared_bytes: int
    """The weights that another model had put there from the same checkpoint. They come on top."""
    offloaded_bytes: int
    """The weights in pinned host memory."""
    mapped_bytes: int
    """The weights that stay in the mapping of their file, in host memory or in storage."""
    reserve_bytes: int
    free_memory_change_bytes: int
    """The fall in the driver's free memory, which also counts cuBLAS and other programs."""
    load_mode: str
    upload_bytes: int
    upload_seconds: float
    readers: int
    chunk_bytes: int
    pinned_bytes: int
    """The ring that the weights went through, which is gone by now."""
    pinned_by: tuple[str, ...]
    """The driver's calls that pinned host memory: cuMemHostRegister, or else cuMemHostAlloc."""


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load chose, and what it cost. The host's peaks are of the whole process."""

    backend: str
    libtorch: str | None
    """The folder of the libtorch that supplies the operators, if that is the backend."""
    device: str
    threads: int
    kernel_threads: int
    """How many of them the artifact's own kernels have room for."""
    runners: int
    """How many calls can run side by side."""
    checks_inputs: bool
    """Whether that was asked for, and the artifact is new enough to tell what it takes."""
    seconds: float
    """On the CPU a load reads no weights: the first call does."""
    step_seconds: dict[str, float]
    weight_bytes: int
    inflated_bytes: int
    """What a compressed package has put in the temporary folder."""
    misaligned_weight_bytes: int
    paged_bytes: int
    """The mapped weights that do not fit in memory, and are read from storage when needed."""
    call_read_bytes: int
    """How much of them a call is expected to read, or a token of a language model."""
    peak_host_bytes: int
    """`VmHWM`, since the process began."""
    peak_host_private_bytes: int
    """The most of `RssAnon + RssShmem` during the load."""
    peak_device_bytes: int
    gpu: GpuReport | None


def report_from(text: str) -> LoadReport:
    fields = json.loads(text)
    if gpu := fields["gpu"]:
        fields["gpu"] = GpuReport(**gpu | {"pinned_by": tuple(gpu["pinned_by"])})
    return LoadReport(**fields)


@dataclass(frozen=True)
class WorkingMemory:
    """The tensors that a model's calls allocate."""

    held_bytes: int
    """Those that are alive: results that you keep, and folded constants."""
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class CudaGraphs:
    """What CUDA graphs have done for a model."""

    captures: int
    launches: int
    """How many of its calls were one launch of a graph."""
    refusal: str | None
    """Why the latest call that could not be captured was not."""


@dataclass(frozen=True)
class Input:
    """One tensor that a model takes. An export from before torch 2.7 tells only the name."""

    name: str
    """Its keyword, or the keys that lead to it, such as "past.0". Otherwise its position."""
    dtype: str | None = None
    """PyTorch's name, such as "bfloat16"."""
    shape: tuple[int | range, ...] | None = None
    """A dynamic size is the range that it was exported for. Sizes 0 and 1 usually work too."""


def input_from(name: str, kind: tuple[str, list[tuple[int, int]]] | None) -> Input:
    if kind is None:
        return Input(name)
    dtype, bounds = kind
    sizes = (least if least == most else range(least, most + 1) for least, most in bounds)
    return Input(name, dtype, tuple(sizes))
