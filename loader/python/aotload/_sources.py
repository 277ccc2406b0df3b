"""Packages from `package_cpp_only`, which hold C++ that a loader has to compile."""

import contextlib
import json
import shlex
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from aotload._errors import Error

FLAGS = "_linker_flags.json"
#: torch pads a library to a multiple of this before it appends the weights.
WEIGHTS_ALIGNMENT = 16384


def holds_only_sources(package: Path) -> bool:
    try:
        with zipfile.ZipFile(package) as archive:
            names = archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False
    return any(it.endswith(FLAGS) for it in names) and not any(it.endswith(".so") for it in names)


@contextlib.contextmanager
def compiled(package: Path, model_name: str | None, torch: str | None) -> Iterator[str]:
    """A temporary folder with the package's files, and a library for the model."""
    with tempfile.TemporaryDirectory(prefix="aotload-") as folder:
        try:
            with zipfile.ZipFile(package) as archive:
                archive.extractall(folder)
            models = list(Path(folder).glob(f"**/data/aotinductor/*/*{FLAGS}"))
            chosen = [it for it in models if it.parent.name == (model_name or "model")]
            for flags in chosen or models:
                _build(flags, torch)
        except subprocess.CalledProcessError as error:
            needs = "needs its exporter's compiler and the headers of the same torch"
            raise Error(f"{package} holds C++, which {needs}:\n{error.stderr[-2000:]}") from None
        except (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError) as error:
            raise Error(f"{package} holds C++, which cannot be compiled: {error!r}") from None
        yield folder


def _build(flags: Path, torch: str | None) -> None:
    """The package names its exporter's folders. This Python's torch is searched after them."""
    options, stem = json.loads(flags.read_bytes()), flags.name.removesuffix(FLAGS)
    folder, library = flags.parent, flags.with_name(f"{stem}.so")
    command = [options["compiler"], f"./{stem}.cpp", *folder.glob("*.o"), "-o", library]
    prefixes = {
        "definitions": "-D",
        "include_dirs": "-I",
        "libraries_dirs": "-L",
        "libraries": "-l",
    }
    command += [prefix + it.strip() for kind, prefix in prefixes.items() for it in options[kind]]
    switches = [f"-{it}" for it in options["cflags"] + options["ldflags"]]
    command += shlex.split(" ".join(switches + options["passthrough_args"]))
    command += [f"-I{torch}/include", f"-L{torch}/lib"] if torch else []
    subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    for weights in folder.glob("*_serialized_weights.bin"):
        with weights.open("rb") as source, library.open("ab") as target:
            target.write(bytes(WEIGHTS_ALIGNMENT - target.tell() % WEIGHTS_ALIGNMENT))
            shutil.copyfileobj(source, target)
