"""Rounds a matrix to int4 so that its outputs change least, rather than its weights.

A row w becomes the q that makes |X (w - q) + e|^2 + sum(penalty * (w - q)^2) small. X has the
inputs of some tokens, and e is what their outputs lack already. As in GPTQ, columns are rounded in
turn, and those still to come make up for the error. Here the error is kept by token, so there is
no Hessian of [inputs, inputs]: wide matrices take little memory, and rare experts little time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .packing import GROUP

LOWEST, HIGHEST = -8, 7
#: A column's penalty is these shares of its own energy and of the mean. They are large, because
#: most correlations among so few tokens are chance.
OWN_DAMPING, MEAN_DAMPING = 0.7, 0.05
#: Where a group's largest weight may land. Beyond -8 it is clipped, and the others get finer steps.
_REACHES = [-7 - step / 4 for step in range(12)]


@dataclass
class _Group:
    index: int
    #: Its columns, in the order of rounding, which the fields below follow.
    order: Tensor
    #: [tokens, GROUP].
    inputs: Tensor
    #: [GROUP, tokens]: turns the outputs' errors into the best change of its weights.
    gain: Tensor
    #: [j, i] is the share of column i's error that the later column j takes on.
    feedback: Tensor
    #: The cost of a column's squared error, after later columns have made up what they can.
    importance: Tensor


class Rounder:
    """For the rows of one matrix. `x` is its inputs: any number of tokens, in whole groups."""

    def __init__(self, x: Tensor, emphasis: Tensor) -> None:
        """A token's error is multiplied by its `emphasis`."""
        # A few tokens, such as the first, are a thousand times larger and would drown the rest.
        norms = x.norm(dim=1, keepdim=True)
        self._sizes = norms.clamp(min=norms[norms > 0].median().nan_to_num(1))
        inputs = x.unflatten(1, (-1, GROUP))
        energy = torch.stack([(it / self._sizes).square_().sum(0) for it in inputs.unbind(1)])
        penalty = OWN_DAMPING * energy + MEAN_DAMPING * (float(energy.mean()) or 1)
        self._sizes /= emphasis[:, None]
        # The strongest columns go first, while most others can help. Planning goes backwards.
        lasting = torch.eye(len(x))
        self._groups = [
            _plan(index, inputs[:, index] / self._sizes, penalty[index], lasting)
            for index in energy.amax(1).argsort(stable=True).tolist()
        ][::-1]

    def round(self, rows: Tensor, errors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Integers [N, K], f16 scales [N, K / 32], and the errors that are left.

        `errors` [tokens, N] is the wanted outputs, less those of the unrounded `rows`.
        """
        weights, errors = rows.unflatten(1, (-1, GROUP)), errors / self._sizes
        integers = torch.empty(weights.shape, dtype=torch.int8)
        scales = torch.empty(weights.shape[:2], dtype=torch.float16)
        for group in self._groups:
            original = weights[:, group.index].contiguous().T.contiguous()[group.order]
            wanted = original.addmm(group.gain, errors)
            scale = _best_scales(wanted, group.importance)
            rounded = _round_columns(wanted / scale.where(scale != 0, torch.inf), group.feedback)
            errors.addmm_(group.inputs, original.sub_(rounded * scale))
            integers[:, group.index] = rounded[group.order.argsort()].T.contiguous().char()
            scales[:, group.index] = scale
        return integers.flatten(1), scales, errors.mul_(self._sizes)


def _plan(index: int, inputs: Tensor, penalty: Tensor, lasting: Tensor) -> _Group:
    """e' `lasting` e is the cost of errors e once later groups have helped. This one joins them."""
    order = penalty.argsort(descending=True, stable=True)
    inputs = inputs[:, order]
    felt = inputs.T @ lasting
    hessian = (felt @ inputs + penalty[order].diag()).double()
    # Factored from the last column, which has no other to help it.
    factor = torch.linalg.cholesky(hessian.flip(0, 1))
    gain = torch.cholesky_inverse(factor).flip(0, 1).float() @ felt
    lasting.addmm_(felt.T, gain, alpha=-1)
    factor = factor.flip(0, 1).float()
    feedback = (factor / factor.diagonal()).T.tril(-1).contiguous()
    return _Group(index, order, inputs, gain, feedback, factor.diagonal().square())


def _best_scales(weights: Tensor, importance: Tensor) -> Tensor:
    """Of [GROUP, N]. Each reach gives integers, and those get their least-squares scale."""
    low, high = weights.amin(0), weights.amax(0)
    largest = high.where(high > -low, low)
    unit = weights / largest.where(largest != 0, 1)
    scales, best = torch.zeros_like(largest), torch.zeros_like(largest)
    for reach in _REACHES:
        integers = (unit * reach).round_().clamp_(LOWEST, HIGHEST)
        overlap = importance @ (integers * unit)
        scale = overlap / (importance @ integers.square_())
        explained = overlap * scale
        # A group of zeros gives NaN, which is never better.
        scales, best = scale.where(explained > best, scales), best.fmax(explained)
    return (scales * largest).half().float()


def _round_columns(wanted: Tensor, feedback: Tensor) -> Tensor:
    """Of [GROUP, N], in units of the scale. Each gets `feedback` times (wanted - rounded)."""
    values = wanted.addmm(feedback, wanted)
    for at, (column, shares) in enumerate(zip(values, feedback, strict=True)):
        column.addmv_(values[:at].T, shares[:at], alpha=-1).round_().clamp_(LOWEST, HIGHEST)
    return values
