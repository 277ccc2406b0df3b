"""Exports one case, and judges aotload's answers by eager torch's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import aotload
from case import Case, Inputs, Wrapper

#: Compiled kernels sum in another order, and keep narrow types wide between operators.
TOLERANCES = {
    torch.bfloat16: 2e-2,
    torch.float16: 3e-3,
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
}
FAULTS = ["wrong", "crashed"]
Model = Callable[..., Any]


def export(case: Case, package: Path) -> None:
    shapes = case.dynamic_shapes and (case.dynamic_shapes,)
    program = torch.export.export(Wrapper(case.function), case.calls[0](), dynamic_shapes=shapes)
    quick = {"aot_inductor.compile_wrapper_opt_level": "O0"}
    draft = package.with_suffix(".draft.pt2")
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(draft), inductor_configs=quick
    )
    draft.rename(package)


def outcome(model: Model, make_inputs: Callable[[], Inputs]) -> list[Any]:
    """The results, and the inputs as the call has left them."""
    torch.manual_seed(0)
    inputs = make_inputs()
    return list(pytree.tree_leaves([model(*inputs), inputs]))


def difference(found: list[Any], expected: list[Any]) -> str | None:
    if len(found) != len(expected):
        return f"{len(found)} results, not {len(expected)}"
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            ours = ours.item() if isinstance(ours, torch.Tensor) and ours.dim() == 0 else ours
        dtype = getattr(theirs, "dtype", torch.float32)
        share = TOLERANCES.get(dtype, 1e-4) * (dtype.is_floating_point or dtype.is_complex)
        sizes = (
            theirs.abs().nan_to_num(0, 0) if share and torch.is_tensor(theirs) else torch.zeros(0)
        )
        largest = float(sizes.max()) if sizes.numel() else 0.0
        try:
            torch.testing.assert_close(
                ours, theirs, rtol=share, atol=share * largest, equal_nan=True
            )
        except (AssertionError, TypeError) as error:
            return f"result {at}: {error}"
    return None


def judge(case: Case, package: Path, backend: Any) -> tuple[str, str]:
    """The verdict, and its reason. Where torch's own loader is as far from eager, so may we be."""
    try:
        model = aotload.load(package, backend=backend, seed=0)
    except aotload.Error as error:
        return "refused", str(error)
    verdict = model.report.backend, ""
    for number, call in enumerate(case.calls + case.outside):
        is_outside = number >= len(case.calls)
        try:
            found = outcome(model, call)
        except aotload.Error as error:
            verdict = verdict if is_outside else ("refused", f"call {number}: {error}")
            continue
        try:
            problem = difference(found, outcome(case.function, call))
        except RuntimeError as error:
            problem = f"it has an answer where eager fails: {error}"
        if problem and number == 0:
            torchs = outcome(torch._inductor.aoti_load_package(str(package)), call)
            if not difference(found, torchs):
                return "as torch's loader", problem
        if problem:
            return "wrong", f"call {number}: {problem}"
    return verdict
