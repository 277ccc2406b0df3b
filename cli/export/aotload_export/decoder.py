"""The decoder that is exported: tokens [1, S] and positions [S] give the last logits, [1, 1, V].

It is shaped for speed. Projections of one input are one product, the heads that share keys are
rows of one query, and attention sees only the part of the KV cache that has been filled.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import LlamaConfig
from .rotary import rotary_table, rotate
from .weights import Deferred, Linear, Source, zeros


def example_inputs(longest: int, device: torch.device) -> tuple[tuple[Tensor, ...], Any]:
    """With their dynamic shapes. torch would specialize on an example of length 1."""
    positions = torch.arange(min(5, longest), dtype=torch.int32)
    inputs = tuple(it.to(device, copy=True) for it in (positions[None], positions))
    if longest == 1:
        return inputs, None
    length = torch.export.Dim("length", min=1, max=longest)
    return inputs, ({1: length}, {0: length})


class RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, config: LlamaConfig) -> None:
        super().__init__()
        self.eps, self.weight = config.norm_eps, nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (wide * scale).type_as(x) * self.weight


def _norm(source: Source, name: str, width: int) -> RmsNorm:
    return RmsNorm(source.vector(f"{name}.weight", width), source.checkpoint.config)


class KvCache(Deferred):
    # Loaders find the context length by these two names.
    k_cache: Tensor
    v_cache: Tensor

    def __init__(self, source: Source, context: int) -> None:
        super().__init__(source)
        shape = (1, source.checkpoint.config.kv_heads, context, source.checkpoint.config.head_dim)
        for name in ("k_cache", "v_cache"):
            self.defer(name, shape, zeros(shape))

    def forward(self, positions: Tensor, keys: Tensor, values: Tensor, filled: int) -> list[Tensor]:
        self.k_cache[:, :, positions] = keys.transpose(0, 1)
        self.v_cache[:, :, positions] = values.transpose(0, 1)
        return [cache.narrow(2, 0, filled) for cache in (self.k_cache, self.v_cache)]


class Place(NamedTuple):
    """Where a layer's tokens stand among those before them."""

    positions: Tensor
    rotary: Tensor
    mask: Tensor
    cache: nn.Module


class Attention(nn.Module):
    def __init__(self, source: Source, name: str) -> None:
        super().__init__()
        config = self.config = source.checkpoint.config
        width, self.heads = config.head_dim, [config.heads, config.kv_heads, config.kv_heads]
        outputs = {f"{name}.{it}_proj": n * width for it, n in zip("qkv", self.heads, strict=True)}
        has_bias = config.attention_bias
        self.qkv_proj = Linear(source, config.dim, outputs, bias=has_bias or config.qkv_bias)
        self.o_proj = Linear(
            source, config.heads * width, {f"{name}.o_proj": config.dim}, bias=has_bias
        )
        self.q_norm, self.k_norm = (
            _norm(source, f"{name}.{it}_norm", width) if config.qk_norm else nn.Identity()
            for it in "qk"
        )

    def forward(self, x: Tensor, place: Place) -> Tensor:
        width, kv_heads = self.config.head_dim, self.config.kv_heads
        positions, rotary, mask, cache = place
        queries, keys, values = self.qkv_proj(x).unflatten(1, (-1, width)).split(self.heads, 1)
        queries, keys = rotate(self.q_norm(queries), rotary), rotate(self.k_norm(keys), rotary)
        keys, values = cache(positions, keys, values, mask.shape[1])
        queries = queries.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)[None]
        if x.is_cuda:  # a fused operator would need libtorch there
            scores = (queries @ keys.transpose(2, 3)).float() * width**-0.5 + mask
            mixed = scores.softmax(-1).type_as(x) @ values
        else:
            fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            mixed = fused(queries, keys, values, attn_mask=mask)[0]
        by_token = mixed[0].unflatten(1, (x.shape[0], self.config.heads // kv_heads))
        projected: Tensor = self.o_proj(by_token.transpose(0, 1).flatten(1))
        return projected


class Layer(nn.Module):
    def __init__(self, source: Source, name: str) -> None:
        super().__init__()
        config = source.checkpoint.config
        dim, hidden, bias = config.dim, config.hidden_dim, config.mlp_bias
        self.input_layernorm = _norm(source, f"{name}.input_layernorm", dim)
        self.self_attn = Attention(source, f"{name}.self_attn")
        self.post_attention_layernorm = _norm(source, f"{name}.post_attention_layernorm", dim)
        both = {f"{name}.mlp.gate_proj": hidden, f"{name}.mlp.up_proj": hidden}
        self.gate_up_proj = Linear(source, dim, both, bias=bias)
        self.down_proj = Linear(source, hidden, {f"{name}.mlp.down_proj": dim}, bias=bias)

    def forward(self, x: Tensor, place: Place) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), place)
        gate, up = self.gate_up_proj(self.post_attention_layernorm(x)).chunk(2, dim=1)
        updated: Tensor = x + self.down_proj(functional.silu(gate) * up)
        return updated


class Decoder(nn.Module):
    rotary: Tensor

    def __init__(self, source: Source, context: int) -> None:
        super().__init__()
        config = self.config = source.checkpoint.config
        self.context, plain = context, dataclasses.replace(source, quantize=None)
        self.embed_tokens = Linear(plain, config.dim, {"embed_tokens": config.vocab_size})
        layers = (Layer(source, f"layers.{at}") for at in range(config.layers))
        self.layers, self.norm = nn.ModuleList(layers), _norm(source, "norm", config.dim)
        # The logits lose most to four bits, and are a small share of a large model.
        for_logits = dataclasses.replace(source, quantize=source.quantize and "int8")
        head = {"embed_tokens" if config.tied_embeddings else "lm_head": config.vocab_size}
        is_shared = config.tied_embeddings and not source.quantize
        self.lm_head = None if is_shared else Linear(for_logits, config.dim, head)
        # Last, so that the weights lie in one stretch of the file.
        self.caches = nn.ModuleList(KvCache(source, context) for _ in self.layers)
        self.register_buffer("rotary", rotary_table(config, context).to(source.device))
        self.eval().requires_grad_(False)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        x = functional.embedding(tokens[0], self.embed_tokens.weight)
        rotary = self.rotary[input_pos][:, None]
        everything, window = self._masks(input_pos, x.dtype)
        for at, (layer, cache) in enumerate(zip(self.layers, self.caches, strict=True)):
            mask = window if at in self.config.windowed_layers else everything
            x = layer(x, Place(input_pos, rotary, mask, cache))
        logits: Tensor = (self.lm_head or self.embed_tokens)(self.norm(x[-1:]))
        return logits[None]

    def _masks(self, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """For all past tokens and for a window of them. Each has a row for each row of a query."""
        # Rounded up, because cuBLAS is slow on odd sizes and torch sets size 1 apart.
        filled: Any = (positions.max().long() // 16 * 16 + 16).clamp(2, self.context).item()
        torch._check(filled >= 2)
        torch._check(filled <= self.context)
        rows = positions[:, None].expand(-1, self.config.heads // self.config.kv_heads).flatten()
        ages = rows[:, None] - torch.arange(filled, device=positions.device)
        hidden = [ages < 0, (ages < 0) | (ages >= (self.config.window or self.context))]
        return [torch.where(it, -torch.inf, 0.0).to(dtype) for it in hidden]
