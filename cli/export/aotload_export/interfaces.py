"""Our attention, masks and experts, which transformers calls while a model is traced."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.moe import ExpertsInterface

from .errors import UnsupportedError, summary
from .graph import Attention

NAME = "aotload"

# These two only mark places in the trace, and never run.
_library = torch.library.Library("aotload_trace", "DEF")
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor? sinks, int layer) -> Tensor")
_library.define("expert_linear(Tensor x, Tensor weight, Tensor experts) -> Tensor")
_library.impl("attention", lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]), "Meta")
_library.impl("expert_linear", lambda x, w, _: x.new_empty(x.shape[0], w.shape[1]), "Meta")
ATTENTION = torch.ops.aotload_trace.attention.default
EXPERT_LINEAR = torch.ops.aotload_trace.expert_linear.default

#: What an attention function may be given that does not change its result.
_HARMLESS = {"dropout", "position_ids", "cache_position", "input_ids", "token_type_ids"}


@dataclass
class _Mask:
    """The model passes `token` to its attention as if that were the mask."""

    token: Tensor
    sees: Callable[..., Tensor]
    window: int
    is_chunked: bool


class Recorder:
    """Notes what each call of attention asks for."""

    def __init__(self) -> None:
        self.attentions: list[Attention] = []
        self.limits: dict[str, int] = {}
        self._masks: list[_Mask] = []
        self._used_masks: dict[int, _Mask] = {}

    @contextlib.contextmanager
    def installed(self, model: Any) -> Iterator[None]:
        AttentionInterface.register(NAME, self._attention)
        AttentionMaskInterface.register(NAME, self._mask)
        ExpertsInterface.register(NAME, _experts)
        configs = {id(it.config): it.config for it in model.modules() if hasattr(it, "config")}
        with contextlib.ExitStack() as stack:
            for config in configs.values():
                for field in ("_attn_implementation_internal", "_experts_implementation_internal"):
                    stack.enter_context(mock.patch.object(config, field, NAME, create=True))
            for module in (it for it in model.modules() if type(it).__name__ == "Llama4TextMoe"):
                stack.enter_context(
                    mock.patch.object(module, "forward", partial(_llama4_experts, module))
                )
            # Only the tokens of one image see ahead, and the input is text.
            no_images = mock.patch.object(
                masking_utils, "blockwise_overlay", _no_blocks, create=True
            )
            with no_images:
                yield

    def check_masks(self, context: int) -> None:
        """After the trace, when they can be computed: each must be causal, with its window."""
        for mask in self._used_masks.values():
            if mask.is_chunked:
                self.limits["its attention is in chunks"] = mask.window
                continue
            near = {0, 1, 7, mask.window - 1, mask.window, mask.window + 1, context - 1}
            queries = torch.tensor([it for it in near if 0 <= it < context])[:, None]
            keys, zero = torch.arange(context)[None], torch.tensor(0)
            wanted = (keys <= queries) & (keys > queries - (mask.window or context))
            try:
                is_causal = bool((mask.sees(zero, zero, queries, keys) == wanted).all())
            except Exception as error:  # it holds a tensor of the trace
                problem = f"its attention mask depends on its input ({summary(error)})"
                raise UnsupportedError(problem) from error
            if not is_causal:
                raise UnsupportedError("its attention mask is not causal, with or without a window")

    def causal_mask(self) -> Tensor:
        return self._mask(masking_utils.causal_mask_function, None)

    def _mask(self, mask_function: Any, config: Any, local_size: int = 0, **_: Any) -> Tensor:
        is_chunked = bool(local_size) and local_size == getattr(
            config, "attention_chunk_size", None
        )
        token = torch.zeros(1, 1, 1, 1)
        self._masks.append(_Mask(token, mask_function, local_size or 0, is_chunked))
        return token

    def _window(self, owner: str, token: Tensor | None) -> int:
        if token is None:
            raise UnsupportedError(f"{owner} attends without a causal mask")
        whole = token if token._base is None else token._base
        for at, mask in enumerate(self._masks):
            if mask.token is whole and not whole._version:  # nothing was written to it
                self._used_masks[at] = mask
                return mask.window
        raise UnsupportedError(f"{owner} has a mask or a position bias of its own")

    def _attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        owner = type(module).__name__
        for name in sorted(others.keys() - _HARMLESS):
            if isinstance(others[name], Tensor):
                raise UnsupportedError(f"{owner} gives its attention {name}")
        q, k, v = (it[0].transpose(0, 1) for it in (query, key, value))
        is_per_token = all(isinstance(it.shape[0], torch.SymInt) for it in (q, k, v))
        if not is_per_token or query.shape[0] != 1 or str(q.shape[0]) != str(k.shape[0]):
            raise UnsupportedError(f"{owner} attends to something other than the tokens")
        if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
            raise UnsupportedError(f"{owner} does not share its keys evenly among its heads")
        attention = Attention(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            key_width=k.shape[2],
            value_width=v.shape[2],
            scale=float(q.shape[2] ** -0.5 if scaling is None else scaling),
            window=self._window(owner, attention_mask),
            soft_cap=float(softcap or 0),
        )
        self.attentions.append(attention)
        return ATTENTION(q, k, v, s_aux, len(self.attentions) - 1)[None], None


def _no_blocks(_: Tensor) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: key < 0


def _experts(module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """A token becomes one row for each of its experts."""
    experts = chosen.flatten()

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(module, name)
        weight = weight.transpose(1, 2) if module.is_transposed else weight
        y: Tensor = EXPERT_LINEAR(rows, weight, experts)
        return y + getattr(module, f"{name}_bias")[experts] if module.has_bias else y

    rows = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
    if module.has_gate:
        hidden = module._apply_gate(project("gate_up_proj", rows))
    else:
        hidden = module.act_fn(project("up_proj", rows))
    y = project("down_proj", hidden)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts)
    return torch.sum(y.unflatten(0, (-1, chosen.shape[1])) * shares[..., None], 1)


def _llama4_experts(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Its own code runs every expert, most of them on zeros. A share scales an expert's input."""
    x, experts = hidden.flatten(0, -2), module.experts
    logits = torch.nn.functional.linear(x, module.router.weight)
    scores, chosen = logits.topk(module.top_k)
    rows = (x[:, None] * scores.sigmoid()[..., None]).flatten(0, 1)
    gate, up = EXPERT_LINEAR(rows, experts.gate_up_proj.mT, chosen.flatten()).chunk(2, -1)
    y = EXPERT_LINEAR(up * experts.act_fn(gate), experts.down_proj.mT, chosen.flatten())
    return module.shared_expert(x) + y.unflatten(0, (-1, module.top_k)).sum(1), logits
