"""An export, from top to bottom."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any
from unittest import mock
from zipfile import ZipFile

import torch
import torch._inductor.config
import torch.fx.config
from torch import Tensor

from . import cuda_home, description
from .artifact import Constants, weights_left_out, write_package
from .calibration import calibrate
from .checkpoint import Checkpoint
from .errors import ExportError, summary, warn
from .format2 import Format2
from .graph import Graph
from .output import replacing
from .progress import step
from .repository import Repository
from .sentences import EncoderCheckpoint, is_encoder
from .traffic import bytes_per_token

#: What is compiled, its manifest, and the files that go beside it.
Contents = tuple[Format2, dict[str, Any], dict[str, bytes]]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
#: For a model that names none.
USUAL_CONTEXT = 4096
PORTABLE_CPU = "x86-64-v3"
#: Inductor's options that save time or space, where this torch has them.
SAVINGS: dict[str, Any] = {
    # Its patterns are for matmuls and attention, which the graph leaves to aotload.
    "pattern_matcher": False,
    # It would check the results of aotload itself.
    "alignment_asserts": False,
    # Each header is used once.
    "aot_inductor.precompile_headers": False,
    # Symbols and line tables take megabytes.
    "cpp.extra_ldflags": ["-s"],
    "aot_inductor.enable_line_tables": False,
}


def export(
    model: str,
    output: Path,
    device: str,
    dtype: str,
    context: int | None,
    quantize: str | None,
    revision: str | None = None,
    adapter: str | None = None,
    quiet_output: bool = False,
    version: int | None = None,
    cpu: str = PORTABLE_CPU,
) -> None:
    _check_machine(torch.device(device))
    with (
        replacing(output) as target,
        # Noting the source line of each node takes a fifth of the tracing.
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
        tempfile.TemporaryDirectory(prefix="aotload-") as scratch,
        # It can take gigabytes, and the temporary folder may be in memory.
        tempfile.TemporaryFile(dir=output.resolve().parent) as spool,
    ):
        print(f"1/3 reading {model}", file=sys.stderr)
        if is_encoder(Repository(model, revision)):
            source = EncoderCheckpoint(model, revision, adapter)
            module, manifest, files = _encoder(source, context, quantize, torch.device(device))
        else:
            checkpoint = Checkpoint(model, revision, adapter)
            weights = (dtype, quantize, torch.device(device))
            module, manifest, files = _language_model(checkpoint, context, weights, spool)
        manifest |= {"name": description.name_of(model), "exporter": version}
        files["manifest.json"] = json.dumps(manifest, indent=1).encode()
        kinds = {it.quantization(None) for it in module.graph.matrices.values() if not quantize}
        metadata = description.metadata(manifest, quantize or "+".join(sorted(filter(None, kinds))))
        code = Path(scratch) / "model.pt2"
        with (
            step(f"2/3 compiling with torch {torch.__version__}, which takes minutes"),
            _compiling_for(cpu),
        ):
            constants = _compile(module, code, metadata)
        _check_imports(code)
        _write(module, code, constants, files, target)
    written = "exported" if quiet_output else f"wrote {output}"
    print(f"{written}, with a context of {manifest['context']} tokens", file=sys.stderr)


def _language_model(
    checkpoint: Checkpoint,
    asked: int | None,
    weights: tuple[str, str | None, torch.device],
    spool: IO[bytes],
) -> Contents:
    (dtype, quantize, device), files = weights, description.attachments(checkpoint)
    if not (has_tokenizer := files.keys() & description.TOKENIZERS):
        warn(f"{checkpoint.name} has no tokenizer to put in the package")
    graph, context = _read(checkpoint, asked)
    module = Format2(graph, DTYPES[dtype], quantize, device)
    if quantize == "int4":
        tokenizer = checkpoint.folder if has_tokenizer else None
        rounded = calibrate(graph, tokenizer, spool, "1/3 rounding to int4")
        module.deferred |= {f"{name}.weight": it for name, it in rounded.items()}
    read = bytes_per_token(graph, DTYPES[dtype], quantize)
    return module, description.manifest(module, context, dtype, read), files


def _encoder(
    checkpoint: EncoderCheckpoint, asked: int | None, quantize: str | None, device: torch.device
) -> Contents:
    from .encoder import Encoder  # it needs transformers 5 too

    if quantize == "int4":
        raise ExportError(f"{checkpoint.name} is no language model, and takes only --quantize int8")
    context = min(asked or checkpoint.context, checkpoint.context)
    module = Encoder(checkpoint.text_model(), context, quantize, device)
    manifest = {
        "version": 1,
        "task": checkpoint.task,
        "context": context,
        "vocabulary": module.graph.vocabulary,
        "width": module.width,
        "prompt": checkpoint.prompt,
        "inputs": ["tokens", "mask", "types"],
        "outputs": ["values"],
        "states": [],
        "weights": module.weight_roles(),
    }
    # transformers builds a tokenizer from its settings too, so the checkpoint's file may differ.
    tokenizer = checkpoint.tokenizer.backend_tokenizer.to_str()
    return module, manifest, {"tokenizer.json": tokenizer.encode()}


def _check_machine(device: torch.device) -> None:
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise ExportError(f"AOTInductor compiles with {compiler}, which is not installed")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ExportError(f"torch {torch.__version__} sees no {device}, and compiles only on one")


def _read(checkpoint: Checkpoint, asked: int | None) -> tuple[Graph, int]:
    """The model's graph, and the package's context."""
    # These need transformers 5, which the checkpoint has looked for.
    from .conversion import check_kind, convert
    from .tracing import trained_context

    check_kind(checkpoint.skeleton())
    model = checkpoint.load()
    with step("1/3 tracing the model, and checking it against transformers"):
        graph, trained = convert(model), trained_context(model) or USUAL_CONTEXT
    context = asked or trained
    for cause, limit in sorted(graph.limits.items(), key=lambda it: it[1]):
        if context > limit:
            problem = f"{checkpoint.name} can have a context of only {limit} tokens: {cause}"
            if asked:
                raise ExportError(problem)
            warn(problem)
            context = limit
    if context > trained:
        warn(f"{checkpoint.name} was trained for only {trained} tokens")
    return graph, context


def _compile(module: Format2, code: Path, metadata: dict[str, str]) -> Constants:
    inputs, shapes = module.example()
    choices: dict[str, Any] = {
        "aot_inductor.metadata": metadata,
        # The package then runs on any number of threads.
        "cpp.dynamic_threads": True,
    }
    known = torch._inductor.config.get_config_copy()
    choices |= {name: it for name, it in SAVINGS.items() if name in known}
    cache = mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(code.parent))
    toolkit = _toolkit(module.device, code.parent / "cuda")
    with torch.no_grad(), cache, toolkit, weights_left_out() as (options, constants):
        choices |= options | module.options()
        try:
            program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(code), inductor_configs=choices
            )
        except RuntimeError as error:
            problem = f"torch {torch.__version__} cannot compile the model: {summary(error)}"
            raise ExportError(problem) from error
    with ZipFile(code) as package:
        sources = [package.read(it) for it in package.namelist() if it.endswith(".cpp")]
    if any(b"aoti_torch_proxy_executor_call_function(" in it for it in sources):
        raise ExportError("the model has an operator that AOTInductor leaves to libtorch")
    return constants


@contextmanager
def _compiling_for(cpu: str) -> Iterator[None]:
    """A machine that lacks those instructions gets code for itself."""
    from torch._inductor.cpp_builder import CppBuilder

    if cpu == "native" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        yield
        return
    usual: Any = CppBuilder.get_command_line

    def command_line(builder: CppBuilder) -> Any:
        return usual(builder).replace("-march=native", f"-march={cpu}")

    # Every compiler has AVX2, so it need not be tried on each instruction set.
    vectors = torch._inductor.config.patch({"cpp.simdlen": 256, "cpp.vec_isa_ok": True})
    with vectors, mock.patch.object(CppBuilder, "get_command_line", command_line):
        yield


def _toolkit(device: torch.device, home: Path) -> AbstractContextManager[Any]:
    """Unless the machine has one."""
    from torch.utils import cpp_extension

    if device.type != "cuda" or cpp_extension.CUDA_HOME:
        return nullcontext()
    cuda_home.assemble_headers(home)
    cuda_home.link_driver(home)
    return mock.patch.object(cpp_extension, "CUDA_HOME", str(home))


def _check_imports(code: Path) -> None:
    """No libtorch can run format 2, so aotload must have every function that the code calls."""
    if program := os.environ.get("AOTLOAD_PROGRAM"):
        done = subprocess.run([program, "inspect", code, "--json"], capture_output=True, text=True)
        if done.returncode:
            raise ExportError(f"aotload cannot read what torch has compiled: {done.stderr.strip()}")
        if lacking := ", ".join(json.loads(done.stdout)["unsupported_imports"]):
            problem = f"with torch {torch.__version__}, the model calls {lacking}"
            raise ExportError(f"{problem}, which aotload lacks; a newer torch may compile it")


def _write(
    module: Format2, code: Path, constants: Constants, files: dict[str, bytes], target: IO[bytes]
) -> None:
    deferred, total, done = module.deferred, sum(it.nbytes for _, it in constants), 0
    # A blank one under another name would be written as it is.
    if lost := deferred.keys() - dict(constants):
        raise ExportError(f"torch {torch.__version__} has renamed or dropped {min(lost)}")

    def fill(name: str, constant: Tensor) -> Iterator[Tensor]:
        nonlocal done
        for piece in deferred[name]() if name in deferred else [constant]:
            yield piece
            done += piece.nbytes

    title = f"3/3 writing {total / 2**20:,.0f} MiB"
    with step(title, lambda: f"{done / total:.0%}, "), ZipFile(code) as weightless:
        write_package(weightless, constants, fill, target, files)
