"""What a load chose and cost. A field means what it does in the command's JSON."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    """The GPU's part of a load."""

    name: str
    cuda_version: str
    cublas_version: str | None
    resident_bytes: int
    """The weights and buffers in the device's own memory."""
    offloaded_bytes: int
    """The weights in pinned host memory."""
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
    pinned_by: tuple[str, ...] = ()
    """The driver's calls that pinned host memory: cuMemHostRegister, or else cuMemHostAlloc."""


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load chose, and what it cost. The host's peaks are of the whole process."""

    backend: str
    libtorch: str | None
    """The folder of the libtorch that supplies the operators, if that is the backend."""
    device: str
    threads: int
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
    """By how much mapped weights exceed the available memory. Each call reads that again."""
    peak_host_bytes: int
    """`VmHWM`, since the process began."""
    peak_host_private_bytes: int
    """The most of `RssAnon + RssShmem` during the load."""
    peak_device_bytes: int
    gpu: GpuReport | None


def report_from(fields: dict[str, Any]) -> LoadReport:
    if gpu := fields["gpu"]:
        fields["gpu"] = GpuReport(**gpu | {"pinned_by": tuple(gpu["pinned_by"])})
    fields["step_seconds"] = dict(fields["step_seconds"])
    return LoadReport(**fields)


@dataclass(frozen=True)
class WorkingMemory:
    """The tensors that a model's calls allocate."""

    held_bytes: int
    """Those that are alive: results that you keep, and folded constants."""
    peak_bytes: int
