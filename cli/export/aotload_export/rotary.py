"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from .config import LlamaConfig


def rotary_table(config: LlamaConfig, context: int) -> Tensor:
    """The cosine and sine of every angle, as [context, 2, head_dim / 2]."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    frequencies /= config.rope_divisor
    if scaling := config.rope_scaling:
        turns = scaling.original_context * frequencies / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = torch.outer(torch.arange(context, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turns the last dimension, pairing element i with element i + head_dim / 2."""
    cos, sin = rotary.unbind(-2)
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).type_as(x)
