"""A case for each of torch's own descriptions of an operator, from a few of its samples."""

import copy
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from case import Case

SAMPLES = 3
#: Their results are random or left unset, or are no dense tensors.
WITHOUT_ONE_ANSWER = """empty rand normal uniform bernoulli multinomial exponential cauchy geometric
dropout rrelu fractional lowrank sparse jiterator resize"""
#: The phase of each of their vectors is free.
UP_TO_A_PHASE = {"linalg.eigh", "linalg.svd", "svd"}
#: Real models are mostly f32.
WEIGHTS = {torch.float32: 8, torch.float64: 3, torch.bfloat16: 3, torch.int64: 2}


def case_of(operator: Any, name: str, seed: int, is_dynamic: bool) -> Case:
    chance = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    dtypes = sorted(operator.supported_dtypes("cpu") - {torch.complex32}, key=str)
    (dtype,) = chance.choices(dtypes, [WEIGHTS.get(it, 1) for it in dtypes])
    samples = list(itertools.islice(operator.sample_inputs("cpu", dtype), 200))
    if is_dynamic:
        samples = [it for it in samples if long_sizes(pytree.tree_leaves(it.input))]
        assert samples, "none of its samples has a size that could vary"
    chosen = chance.sample(samples, min(1 if is_dynamic else SAMPLES, len(samples)))
    leaves, spec = pytree.tree_flatten([(it.input, it.args, it.kwargs) for it in chosen])

    def function(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        calls = spec.unflatten([next(given) if isinstance(it, Tensor) else it for it in leaves])
        results = [operator.op(first, *args, **kwargs) for first, args, kwargs in calls]
        if operator.name in UP_TO_A_PHASE:
            return [without_phases(operator.name, *it) for it in results]
        return results

    inputs = [it.detach() for it in leaves if isinstance(it, Tensor)]
    shapes = None
    if is_dynamic:
        inputs = [it.contiguous() for it in inputs]
        free = chance.choices(long_sizes(inputs), k=2)
        shapes = tuple(
            {at: Dim.AUTO for at, n in enumerate(it.shape) if n in free} for it in inputs
        )
    return Case(function, [lambda: tuple(map(copy.deepcopy, inputs))], shapes)


def without_phases(name: str, *parts: Tensor) -> list[Tensor]:
    """The values, and the matrix that they make with the vectors."""
    left, values, right = (parts[1], *parts) if name == "linalg.eigh" else parts
    right, count = right if name == "linalg.svd" else right.mH, values.shape[-1]
    return [values, left[..., :count] * values[..., None, :] @ right[..., :count, :]]


def long_sizes(leaves: list[Any]) -> list[int]:
    return [size for it in leaves if isinstance(it, Tensor) for size in it.shape if size > 1]


def operator_cases(seed: int) -> dict[str, Callable[[], Case]]:
    named = {operator.full_name: operator for operator in op_db}
    return {
        "dynamic-" * is_dynamic + name: partial(case_of, operator, name, seed, is_dynamic)
        for name, operator in named.items()
        for is_dynamic in (False, True)
        if not any(word in name for word in WITHOUT_ONE_ANSWER.split())
    }
