"""Our stand-ins for the functions in which transformers' layers carry a state from token to token.

Each function is the same in every family that has it, and its stand-in has its arguments. The
export checks the result against transformers' own.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from .errors import UnsupportedError

#: The runtime pads the rows of a scan's state to this.
_LANES = 16

# These two only mark places in the trace, and never run.
_library = torch.library.Library("aotload_state", "DEF")
_library.define("causal_convolution(Tensor x, Tensor weight, int layer) -> Tensor")
_library.define(
    "scan(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? rate, int layer) -> Tensor"
)
_library.impl("causal_convolution", lambda x, *_: x.new_empty(x.shape), "Meta")
_library.impl("scan", lambda q, k, v, *_: v.new_empty(v.shape), "Meta")
CAUSAL_CONVOLUTION = torch.ops.aotload_state.causal_convolution.default
SCAN = torch.ops.aotload_state.scan.default


class Recurrences:
    def __init__(self) -> None:
        #: The elements that each call keeps for a sequence.
        self.states: list[int] = []

    @contextlib.contextmanager
    def installed(self, model: Any) -> Iterator[None]:
        stand_ins: dict[str, Callable[..., Any]] = {
            "causal_conv1d_fn": self._convolution,
            "torch_chunk_gated_delta_rule": self._delta_rule,
            "chunk_kimi_delta_attention": self._delta_rule,
            "mamba2_chunk_scan": self._mamba2,
            "mamba_selective_scan": self._mamba,
            "apply_mask_to_padding_states": lambda states, _: states,  # a flat batch has no padding
        }
        with contextlib.ExitStack() as stack:
            for source in {inspect.getmodule(type(it)) for it in model.modules()}:
                for name in stand_ins.keys() & vars(source).keys():
                    stack.enter_context(mock.patch.object(source, name, stand_ins[name]))
            for module in (it for it in model.modules() if hasattr(it, "_shift_right_ignore_eos")):
                earlier = partial(self._earlier_tokens, module.eos_token_id)
                stack.enter_context(
                    mock.patch.multiple(module, _shift_right_ignore_eos=earlier, context_len=0)
                )
            stack.enter_context(mock.patch.object(torch, "tensor_split", _split_unless_at_the_end))
            yield

    def _convolution(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        gaps = functional.pad(weight.T[:, None], (0, 0, dilation - 1, 0))
        taps = gaps.flatten(0, 1)[dilation - 1 :]
        self.states.append((len(taps) - 1) * len(weight))
        y: Tensor = CAUSAL_CONVOLUTION(_tokens_of(hidden_states.mT), taps, len(self.states) - 1)
        y = y if bias is None else y + bias
        return (ACT2FN[activation](y) if activation else y)[None].mT

    def _earlier_tokens(self, end: int, tokens: Tensor, distance: int, **_: Any) -> Tensor:
        """For Qwen 4's n-grams, which do not reach across an `end`. f32 holds any token's id."""
        if not distance:
            return tokens
        # Channel c is delayed by `distance - c`, and is 0 before the text.
        taps = torch.eye(distance + 1, distance)
        self.states.append(distance * distance)
        marked = torch.where(tokens == end, 0, tokens + 1).float()[0, :, None].expand(-1, distance)
        earlier: Tensor = CAUSAL_CONVOLUTION(marked, taps, len(self.states) - 1).long()
        return torch.where(earlier.amin(1) == 0, end, earlier[:, 0] - 1)[None]

    def _scan(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor | None) -> Tensor:
        """All are [1, T, heads, width]."""
        heads, width = v.shape[2:]
        self.states.append(heads * k.shape[3] * -(-width // _LANES) * _LANES)
        operands = (None if it is None else _tokens_of(it) for it in (q, k, v, decay, rate))
        y: Tensor = SCAN(*operands, len(self.states) - 1)
        return y[None]

    def _delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Kimi's has a decay for each channel of the keys."""
        if use_qk_l2norm_in_kernel:
            query, key = (it * ((it * it).sum(-1, True) + 1e-6).rsqrt() for it in (query, key))
        decay = (g if g.dim() == 4 else g[..., None]).exp()
        return self._scan(query * query.shape[-1] ** -0.5, key, value, decay, beta[..., None]), None

    def _mamba2(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        dt_limit: tuple[float, float] = (0.0, torch.inf),
        **others: Any,
    ) -> Tensor:
        step = _step(dt, others["dt_bias"], others["dt_softplus"]).clamp(*dt_limit)[..., None]
        y = self._scan(c, b, x * step, (step * a[:, None]).exp(), None)
        return y if others["D"] is None else y + others["D"][:, None] * x

    def _mamba(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **others: Any
    ) -> Tensor:
        """Its channels are the columns of one head, in which each element has its own decay."""
        x, b, c = (it.mT[:, :, None] for it in (x, b, c))
        step = _step(dt.mT, others["delta_bias"], others["delta_softplus"])[:, :, None]
        y = self._scan(c, b, x * step, (step * a.T).exp().flatten(2)[:, :, None], None)
        y = (y if others["D"] is None else y + others["D"] * x).flatten(2).mT
        return y if others["z"] is None else y * functional.silu(others["z"])


def _step(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if has_softplus else dt


def _tokens_of(batch: Tensor) -> Tensor:
    if batch.shape[0] != 1 or not isinstance(batch.shape[1], torch.SymInt):
        raise UnsupportedError("it has a state along something other than the tokens")
    return batch[0]


_split = torch.tensor_split


def _split_unless_at_the_end(x: Tensor, places: Any, dim: int = 0) -> Any:
    """With no cache, a layer sets none of its last tokens apart."""
    if isinstance(places, list) and [str(it) for it in places] == [str(x.shape[dim])]:
        return x, None
    return _split(x, places, dim)
