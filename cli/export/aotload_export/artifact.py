"""Compiles a model without its weights, and then streams them into the artifact.

torch holds the weights several times over while it writes them. So it compiles the code alone,
and the weights are appended in its own format for large models, which its loaders accept.
"""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any
from unittest import mock
from zipfile import ZipFile, ZipInfo

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from .errors import ExportError
from .privacy import own_folders, without_folders

#: By name, in the artifact's order.
Constants = list[tuple[str, Tensor]]
#: Gives a constant's elements in row-major order, some at a time.
Filler = Callable[[str, Tensor], Iterable[Tensor]]

PAGE = 4096
#: The fixed sizes in a zip member's header: its own, zip64's field, and the start of any field.
HEADER_BYTES, ZIP64_FIELD_BYTES, FIELD_START_BYTES = 30, 20, 4


@contextlib.contextmanager
def weights_left_out() -> Iterator[tuple[dict[str, Any], Constants]]:
    """Inductor's options for code that expects appended weights, and a list that gets those."""
    constants: Constants = []
    write_constructor: Any = CppWrapperCpu.codegen_model_constructor

    def constructor_that_loads_weights(wrapper: CppWrapperCpu) -> None:
        graph = V.graph
        names = graph.allocated_constant_name | graph.dynamo_flat_name_to_original_fqn
        values = (
            (names[key], graph.get_original_value_of_constant(key)) for key in graph.constants
        )
        constants[:] = values
        with inductor_config.patch({"aot_inductor.package_constants_in_so": True}):
            write_constructor(wrapper)

    options = {
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.force_mmap_weights": True,
    }
    with mock.patch.object(
        CppWrapperCpu, "codegen_model_constructor", constructor_that_loads_weights
    ):
        yield options, constants


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def write_library(code: bytes, constants: Constants, fill: Filler, target: IO[bytes]) -> None:
    """The code ends in a magic number. A header holds it too, after the size of what it ends."""
    alignment = 1 if all(constant.is_cuda for _, constant in constants) else 64
    code, magic = code[:-8], code[-8:]
    size = sum(it.nbytes + -it.nbytes % alignment for _, it in constants) + len(magic)
    header, new_header = (struct.pack("<q", it) + magic for it in (len(magic), size))
    if code.count(header) != 1:
        raise ExportError(f"torch {torch.__version__} appends weights in an unknown format")
    target.write(code.replace(header, new_header))
    for name, constant in constants:
        written = sum(target.write(bytes_of(piece)) for piece in fill(name, constant))
        if written != constant.untyped_storage().nbytes():
            raise ExportError(f"{name} is not laid out as torch {torch.__version__} expects")
        target.write(bytes(-written % alignment))
    target.write(magic)


def write_package(
    weightless: ZipFile,
    constants: Constants,
    fill: Filler,
    target: IO[bytes],
    attachments: dict[str, bytes],
) -> None:
    folders = [*own_folders(), Path(str(weightless.filename)).parent]
    with ZipFile(target, "w") as package:
        (library,) = (name for name in weightless.namelist() if name.endswith(".so"))
        for name in weightless.namelist():
            if name != library:
                package.writestr(name, without_folders(weightless.read(name), folders))
        for name, content in attachments.items():
            package.writestr(f"{library.rpartition('/')[0]}/aotload_{name}", content)
        # An unused field puts the library on a page.
        member = ZipInfo(library)
        header = HEADER_BYTES + len(library.encode()) + ZIP64_FIELD_BYTES + FIELD_START_BYTES
        padding = -(target.tell() + header) % PAGE
        member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
        with package.open(member, "w", force_zip64=True) as stream:
            code = without_folders(weightless.read(library), folders)
            write_library(code, constants, fill, stream)
