"""Makes aotload the loader of libraries that call torch's own."""

import contextlib
import importlib
from typing import Any

from aotload._load import load


def replace_torch_loader(**options: Any) -> contextlib.ExitStack:
    """From now on, `torch._inductor.aoti_load_package` gives a model of aotload's.

    It imports torch, and also holds for code that has imported that function by its name. `options`
    are passed on to `load`. In a `with` block, torch's own loader is back at the block's end.
    """
    # `aoti_load_package` looks this function up in each call.
    package: Any = importlib.import_module("torch._inductor.package")

    def load_package(path: Any, model_name: str | None = None, **given: Any) -> Any:
        return load(path, model_name=model_name, **(given | options))

    undo = contextlib.ExitStack()
    undo.callback(setattr, package, "load_package", package.load_package)
    package.load_package = load_package
    return undo
