"""The shape of a model, as a Hugging Face config.json gives it."""

from dataclasses import dataclass
from typing import Any

from .errors import ExportError


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    dim: int
    hidden_dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False


def parse_config(fields: dict[str, Any]) -> LlamaConfig:
    """Reads config.json's fields, refusing a model that `Llama` would compute wrongly."""
    if fields.get("model_type") != "llama":
        raise ExportError(f"the architecture is {fields.get('model_type')!r}, not 'llama'")
    if fields.get("hidden_act", "silu") != "silu":
        raise ExportError(f"the activation is {fields['hidden_act']!r}, not 'silu'")
    if fields.get("quantization_config"):
        raise ExportError("the checkpoint is quantized; export the original one")
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    try:
        dim, heads = fields["hidden_size"], fields["num_attention_heads"]
        return LlamaConfig(
            vocab_size=fields["vocab_size"],
            dim=dim,
            hidden_dim=fields["intermediate_size"],
            layers=fields["num_hidden_layers"],
            heads=heads,
            kv_heads=fields.get("num_key_value_heads") or heads,
            head_dim=fields.get("head_dim") or dim // heads,
            norm_eps=fields.get("rms_norm_eps", 1e-6),
            rope_theta=rope.get("rope_theta") or fields.get("rope_theta", 10000.0),
            rope_scaling=_parse_rope_scaling(rope),
            attention_bias=fields.get("attention_bias", False),
            mlp_bias=fields.get("mlp_bias", False),
            tied_embeddings=fields.get("tie_word_embeddings", False),
        )
    except KeyError as missing:
        raise ExportError(f"config.json has no {missing}") from None


def _parse_rope_scaling(rope: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise ExportError(f"the rope scaling is {kind!r}, and only 'llama3' is supported")
    return RopeScaling(
        factor=rope["factor"],
        low_freq_factor=rope["low_freq_factor"],
        high_freq_factor=rope["high_freq_factor"],
        original_context=rope["original_max_position_embeddings"],
    )
