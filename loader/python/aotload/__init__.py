"""Runs the .so and .pt2 files that PyTorch's AOTInductor compiles, with one copy of the weights.

`load` takes the place of `torch._inductor.aoti_load_package` and `torch._export.aot_load`.
`Engine` generates text.

>>> import aotload, numpy
>>> tokens, positions = numpy.int32([[0, 48, 79]]), numpy.int32([0, 1, 2])
>>> with aotload.load("fixtures/demo/stories.pt2") as model:
...     logits = model(tokens, positions)
>>> logits.shape
(1, 3, 768)
"""

from aotload._completion import Completion, Logprob, Piece
from aotload._engine import Engine, Stream
from aotload._errors import Error, InputError, OutOfMemoryError
from aotload._load import load
from aotload._loader import Loader
from aotload._model import Model
from aotload._native import VERSION, Tensor
from aotload._profile import Profile, ProfileLine
from aotload._report import CudaGraphs, GpuReport, Input, LoadReport, WorkingMemory
from aotload._torchs_loader import replace_torch_loader

__version__ = VERSION
del VERSION

__all__ = [
    "Completion",
    "CudaGraphs",
    "Engine",
    "Error",
    "GpuReport",
    "Input",
    "InputError",
    "LoadReport",
    "Loader",
    "Logprob",
    "Model",
    "OutOfMemoryError",
    "Piece",
    "Profile",
    "ProfileLine",
    "Stream",
    "Tensor",
    "WorkingMemory",
    "load",
    "replace_torch_loader",
]
