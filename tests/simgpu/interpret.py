"""interpret.py KERNELS MEMORY: runs Inductor's kernels in Triton's interpreter, for the simulator.

MEMORY is the file that holds the devices' memory. Each line of stdin is a launch, and is answered
with a line: `done`, or `assert` and its message.
"""

import ctypes
import dataclasses
import json
import math
import mmap
import os
import runpy
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # must come before Triton is imported

import numpy as np
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice
from triton.runtime import interpreter

SCALARS = {"i1": "?", "i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
PRELUDE = """import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""


def elementwise(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: tl.tensor(
        interpreter.TensorHandle(function(x.handle.data), x.handle.dtype), x.type
    )


def reduction(function: Callable[..., Any]) -> Callable[[Any, int], Any]:
    to_tensor = interpreter.ReduceScanOpInterface(None, None).to_tensor
    return lambda x, axis: to_tensor(function(x.handle.data, axis=axis), x.dtype)


def convert_float(data: Any, source: Any, target: Any, _rounding: Any) -> Any:
    """Between f32 and bf16. The interpreter's own version truncates, where a GPU rounds."""
    if (source, target) == (tl.bfloat16, tl.float32):
        return data.astype(np.uint32) << 16
    if (source, target) != (tl.float32, tl.bfloat16):
        raise NotImplementedError(f"converting {source} to {target}")
    bits = np.ascontiguousarray(data).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(data), 0x7FC0, rounded).astype(np.uint16)


def mend_interpreter() -> None:
    interpreter._convert_float = convert_float
    # libdevice is LLVM bitcode, which the interpreter cannot call.
    libdevice.exp, libdevice.tanh = elementwise(np.exp), elementwise(np.tanh)
    libdevice.erf = elementwise(lambda x: np.vectorize(math.erf)(x).astype(x.dtype))
    libdevice.rsqrt = elementwise(lambda x: 1 / np.sqrt(x))
    libdevice.log1p = elementwise(np.log1p)
    libdevice.isnan = lambda x: x != x
    # Left alone, these make one Python call for each element.
    triton_helpers.max2, triton_helpers.any = reduction(np.max), reduction(np.any)
    triton_helpers.fmax2 = reduction(np.fmax.reduce)  # 2.16's, which an older torch lacks

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        """A scalar is an array of one element, which NumPy 2.4 does not take as an index."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
    # `debug` turns on device asserts, which are Inductor's bounds checks.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    # Pointers are host addresses already, so there is nothing to copy in or out.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def arguments(kernel: dict[str, Any], raw: list[int], shift: int) -> dict[str, Any]:
    """`raw` has the bits of each argument, and `shift` turns a device address into ours."""
    values = dict(kernel["constants"])
    passed = [(name, kind) for name, kind in kernel["signature"].items() if name not in values]
    # The wrapper may add scratch pointers at the end.
    for (name, kind), bits in zip(passed, raw[: len(passed)], strict=True):
        if kind.startswith("*"):
            if bits % 16 and name not in kernel.get("unaligned", []):
                raise ValueError(f"{name} is misaligned")
            pointer, address = tl.str_to_ty(kind, None), np.array([bits + shift], np.uint64)
            values[name] = tl.tensor(interpreter.TensorHandle(address, pointer), pointer)
        else:
            (values[name],) = struct.unpack_from(SCALARS[kind], struct.pack("Q", bits))
    return values


def failed_assert(error: BaseException | None) -> AssertionError | None:
    while error is not None and not isinstance(error, AssertionError):
        error = error.__cause__
    return error


def serve(kernels: dict[str, Any], functions: dict[str, Any], memory_start: int) -> None:
    for line in sys.stdin:
        launch = json.loads(line)
        name, shift = launch["name"], memory_start - launch["memory_start"]
        answer = "done"
        try:
            with np.errstate(all="ignore"):  # lanes that are masked off compute junk
                values = arguments(kernels[name], launch["arguments"], shift)
                functions[name][tuple(launch["grid"])](**values)
        except Exception as error:
            if (assertion := failed_assert(error)) is None:
                raise
            answer = f"assert {assertion!r}"
        print(answer, flush=True)


def main() -> None:
    kernels = json.loads(Path(sys.argv[1]).read_text())
    with Path(sys.argv[2]).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    mend_interpreter()
    # Triton reads a kernel's source with `inspect`, so it must be in a file.
    with tempfile.NamedTemporaryFile("w", suffix=".py") as module:
        module.write(PRELUDE + "".join(f"\n@triton.jit\n{k['source']}\n" for k in kernels.values()))
        module.flush()
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        serve(kernels, runpy.run_path(module.name), start)


if __name__ == "__main__":
    main()
