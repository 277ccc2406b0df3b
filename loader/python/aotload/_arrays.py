"""Offers torch's, NumPy's and other libraries' arrays through DLPack, and makes results like them.

torch is never imported here: if the caller has a tensor of it, it has been.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from aotload._native import Tensor

#: DLPack's code for it.
_CUDA = 2
#: NumPy has these from ml_dtypes, and its DLPack passes them only as unsigned integers.
_ADDED_TYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
#: A fork waits for it. In the child, an import that another thread had begun would never end.
_IMPORTING = threading.RLock()
os.register_at_fork(
    before=_IMPORTING.acquire, after_in_parent=_IMPORTING.release, after_in_child=_IMPORTING.release
)


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def _is_torchs(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def offer(array: Any, streams: Mapping[int, int]) -> tuple[Any, str | None]:
    """A capsule, and its elements' type if it hides that. `streams` are ours, by their GPU."""
    if isinstance(array, numpy.ndarray):
        return _offer_numpy(array)
    if _is_torchs(array):
        return _offer_torch(array, streams), None
    if not is_array(array):
        raise TypeError(f"expected a tensor or an array, not {type(array).__name__}")
    kind, index = array.__dlpack_device__()
    return array.__dlpack__(stream=streams.get(index) if kind == _CUDA else None), None


def _offer_torch(tensor: Any, streams: Mapping[int, int]) -> Any:
    # DLPack has no place for a gradient, or for a sign that torch has yet to apply.
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cuda:
        # The method is slower than a whole call of a small model.
        return sys.modules["torch"]._C._to_dlpack(tensor)
    # torch makes our stream wait for its current one, on the device that is current.
    with sys.modules["torch"].cuda.device(tensor.device):
        return tensor.__dlpack__(stream=streams.get(tensor.device.index))


def _offer_numpy(array: "numpy.ndarray[Any, Any]") -> tuple[Any, str | None]:
    dtype = array.dtype
    has_plain_steps = all(step >= 0 and step % dtype.itemsize == 0 for step in array.strides)
    # No artifact tells whether it writes to an input, so one that is read-only is copied too.
    if not (array.flags.writeable and dtype.isnative and has_plain_steps):
        array = array.astype(dtype.newbyteorder("="), order="C")
    if dtype.type.__name__ in _ADDED_TYPES:
        return array.view(f"u{dtype.itemsize}").__dlpack__(), dtype.name
    return array.__dlpack__(), None


def converter(example: object) -> Callable[[Tensor], Any]:
    """What makes a result the same kind of array. With no example, torch's if it is in use."""
    if _is_torchs(example) or (example is None and sys.modules.get("torch")):
        return _to_torch
    if example is None or isinstance(example, numpy.ndarray):
        return _to_numpy
    return lambda tensor: tensor


def _to_torch(tensor: Tensor) -> Any:
    return sys.modules["torch"]._C._from_dlpack(tensor.__dlpack__())


def _to_numpy(tensor: Tensor) -> Any:
    is_added = tensor.dtype in _ADDED_TYPES
    array = numpy.from_dlpack(tensor._on_host(as_bits=is_added))
    if not is_added:
        return array
    with _IMPORTING:
        import ml_dtypes  # only now, since that can take a second

    return array.view(getattr(ml_dtypes, tensor.dtype))
