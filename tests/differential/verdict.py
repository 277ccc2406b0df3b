"""Exports one case, and judges aotload's answers by eager torch's."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import aotload
from case import Case, Inputs, Wrapper
from resizing import odd_calls

#: Compiled kernels sum in another order, and keep narrow types wide between operators.
TOLERANCES = {
    torch.bfloat16: 2e-2,
    torch.float16: 3e-3,
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
}
FAULTS = ["wrong", "crashed"]
Model = Callable[..., Any]


def program_of(case: Case) -> torch.export.ExportedProgram:
    shapes = case.dynamic_shapes and (case.dynamic_shapes,)
    return torch.export.export(Wrapper(case.function), case.calls[0](), dynamic_shapes=shapes)


def export(case: Case, package: Path) -> None:
    quick = {"aot_inductor.compile_wrapper_opt_level": "O0"}
    case.function(*case.calls[0]())  # The compiler takes some that have no answer.
    draft = package.with_suffix(".draft.pt2")
    torch._inductor.aoti_compile_and_package(
        program_of(case), package_path=str(draft), inductor_configs=quick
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


def judge_odd_call(
    model: Model, references: list[Model], call: Callable[[], Inputs]
) -> tuple[str, str | None]:
    """How a call ends that the export does not vouch for, and what is wrong with that."""
    expected, failure = [], ""
    for reference in references:
        try:
            expected.append(outcome(reference, call))
        except Exception as error:
            failure = str(error)
    torch.manual_seed(0)
    inputs = call()
    before, shapes = [it.clone() for it in inputs], [list(it.shape) for it in inputs]
    try:
        results = pytree.tree_leaves(model(*inputs))
    except aotload.Error as error:
        if difference(list(inputs), before):
            return "wrong", f"{shapes} was changed and refused"
        if expected and "reaches outside" in str(error):
            return "refused for straying where torch answers", f"{shapes} strays"
        return "refused", None
    problems = [difference([*results, *inputs], it) for it in expected]
    if None in problems:
        return "right", None
    if not expected and all(torch.is_tensor(it) and it.numel() == 0 for it in results):
        return "empty where torch fails", None
    return "wrong", f"{shapes}: {problems[-1] if problems else f'torch fails: {failure}'}"


def bare_model(package: Path, backend: Any) -> aotload.Model:
    """Without the source, which tells about its inputs."""
    with zipfile.ZipFile(package) as archive, tempfile.TemporaryDirectory() as folder:
        for name in (it for it in archive.namelist() if it.endswith((".so", ".json"))):
            Path(folder, Path(name).name).write_bytes(archive.read(name))
        return aotload.load(next(Path(folder).glob("*.so")), backend=backend, seed=0)


def judge(case: Case, package: Path, backend: Any) -> tuple[str, str, Counter[str]]:
    """The verdict, its reason, and how the odd calls ended.

    Where torch's own loader is as far from eager, so may we be.
    """
    ends: Counter[str] = Counter()
    try:
        models = [aotload.load(package, backend=backend, seed=0)]
    except aotload.Error as error:
        return "refused", str(error), ends
    verdict = models[0].report.backend, ""
    for number, call in enumerate(case.calls):
        try:
            found = outcome(models[0], call)
        except aotload.Error as error:
            verdict = "refused", f"call {number}: {error}"
            continue
        problem = difference(found, outcome(case.function, call))
        if problem and number == 0:
            torchs = outcome(torch._inductor.aoti_load_package(str(package)), call)
            if not difference(found, torchs):
                return "as torch's loader", problem, ends
        if problem:
            return "wrong", f"call {number}: {problem}", ends
    calls, references = case.outside, [case.function]
    if case.dynamic_shapes:
        program = program_of(case)
        calls = [*calls, *odd_calls(program, case.calls[0])]
        references.append(program.module())
        models.append(bare_model(package, backend))
    for model in models:
        for call in calls:
            end, problem = judge_odd_call(model, references, call)
            ends[end] += 1
            if problem and (end == "wrong" or not verdict[1]):
                verdict = "wrong" if end == "wrong" else verdict[0], problem
    return *verdict, ends
