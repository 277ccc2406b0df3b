"""A Llama decoder with torchchat's calling convention and Hugging Face's parameter names."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import LlamaConfig


def rotary_table(config: LlamaConfig, context: int) -> Tensor:
    """The cosine and sine of every angle, as [context, 2, head_dim / 2]."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if scaling := config.rope_scaling:
        turns = scaling.original_context * frequencies / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(context, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turns x[batch, heads, S, head_dim], pairing element i with element i + head_dim / 2."""
    cos, sin = rotary.unbind(1)
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).type_as(x)


class RmsNorm(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (wide * scale).type_as(x) * self.weight


class KvCache(nn.Module):
    # Loaders find the context length by these two names.
    k_cache: Tensor
    v_cache: Tensor

    def __init__(self, config: LlamaConfig, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        shape = (1, config.kv_heads, context, config.head_dim)
        self.register_buffer("k_cache", torch.zeros(shape, dtype=dtype))
        self.register_buffer("v_cache", torch.zeros(shape, dtype=dtype))

    def forward(self, positions: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.k_cache[:, :, positions] = keys
        self.v_cache[:, :, positions] = values
        return self.k_cache, self.v_cache


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.group = config.heads // config.kv_heads
        q_dim, kv_dim = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.dim, q_dim, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.dim, kv_dim, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.dim, kv_dim, bias=config.attention_bias)
        self.o_proj = nn.Linear(q_dim, config.dim, bias=config.attention_bias)
        self.cache: KvCache | None = None

    def forward(self, x: Tensor, positions: Tensor, rotary: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = rotate(queries, rotary), rotate(keys, rotary)
        if self.cache is not None:
            keys, values = self.cache(positions, keys, values)
        keys, values = (t.repeat_interleave(self.group, dim=1) for t in (keys, values))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        projected: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return projected


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.dim, config.hidden_dim, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.dim, config.hidden_dim, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.hidden_dim, config.dim, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        projected: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return projected


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RmsNorm(config)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, positions: Tensor, rotary: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, rotary, mask)
        updated: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return updated


class Llama(nn.Module):
    """Maps tokens [batch, S] and their positions [S] to logits [batch, S, vocabulary].

    Until `add_kv_cache` is called it keeps no state, and S must be the whole context.
    """

    rotary: Tensor

    def __init__(self, config: LlamaConfig, context: int) -> None:
        super().__init__()
        self.config, self.context = config, context
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = RmsNorm(config)
        self.lm_head = (
            None if config.tied_embeddings else nn.Linear(config.dim, config.vocab_size, bias=False)
        )
        with torch.device("cpu"):  # the rest may be built on the meta device
            self.register_buffer("rotary", rotary_table(config, context), persistent=False)

    def add_kv_cache(self) -> None:
        for module in list(self.modules()):
            if isinstance(module, Attention):
                module.cache = KvCache(self.config, self.context, self.embed_tokens.weight.dtype)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        mask = torch.arange(self.context, device=tokens.device) <= input_pos[:, None]
        rotary = self.rotary[input_pos]
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, input_pos, rotary, mask)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return functional.linear(self.norm(x), head.weight)


def with_weights(config: LlamaConfig, context: int, weights: dict[str, Tensor]) -> Llama:
    """A model that is ready to export and holds these very tensors."""
    with torch.device("meta"):
        model = Llama(config, context)
    model.load_state_dict(weights, assign=True)
    model.add_kv_cache()
    return model.eval().requires_grad_(False)
