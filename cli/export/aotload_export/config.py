"""The shape of a model, as a Hugging Face config.json gives it."""

from dataclasses import dataclass
from typing import Any

from .errors import ExportError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

#: What a field must be, unless it is absent or null.
_KINDS: dict[tuple[type, ...], str] = {
    (int,): "hidden_size intermediate_size vocab_size head_dim num_hidden_layers "
    "num_attention_heads num_key_value_heads sliding_window max_position_embeddings",
    (int, float): "rms_norm_eps rope_theta factor low_freq_factor high_freq_factor "
    "original_max_position_embeddings",
    (bool,): "attention_bias mlp_bias tie_word_embeddings use_sliding_window",
    (dict,): "rope_parameters rope_scaling",
}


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
    #: Linear scaling divides every frequency by this.
    rope_divisor: float = 1.0
    attention_bias: bool = False
    #: Qwen2 has a bias on these three alone.
    qkv_bias: bool = False
    qk_norm: bool = False
    #: How many tokens a query sees in the layers of `windowed_layers`.
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    mlp_bias: bool = False
    tied_embeddings: bool = False


def parse_config(fields: dict[str, Any]) -> LlamaConfig:
    """Reads config.json's fields, refusing a model that would be computed wrongly."""
    if (family := fields.get("model_type")) not in FAMILIES:
        raise ExportError(f"the architecture is {family!r}, and not one of {', '.join(FAMILIES)}")
    if fields.get("hidden_act", "silu") != "silu":
        raise ExportError(f"the activation is {fields['hidden_act']!r}, not 'silu'")
    if fields.get("quantization_config"):
        raise ExportError("the checkpoint is quantized; export the original one")
    _check_kinds(fields)
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    _check_kinds(rope)
    if (rope.get("partial_rotary_factor") or fields.get("partial_rotary_factor") or 1) != 1:
        raise ExportError("only a part of each head is rotated, which is not supported")
    try:
        dim, heads = fields["hidden_size"], fields["num_attention_heads"]
        return LlamaConfig(
            vocab_size=fields["vocab_size"],
            dim=dim,
            hidden_dim=fields["intermediate_size"],
            layers=fields["num_hidden_layers"],
            heads=heads,
            kv_heads=fields.get("num_key_value_heads") or heads,
            head_dim=fields.get("head_dim") or (128 if family == "qwen3" else dim // heads),
            norm_eps=fields.get("rms_norm_eps", 1e-6),
            rope_theta=rope.get("rope_theta") or fields.get("rope_theta", 10000.0),
            rope_scaling=_parse_rope_scaling(rope),
            rope_divisor=rope["factor"] if _rope_kind(rope) == "linear" else 1.0,
            attention_bias=fields.get("attention_bias", False),
            qkv_bias=family == "qwen2",
            qk_norm=family == "qwen3",
            window=fields.get("sliding_window", 4096),
            windowed_layers=_windowed_layers(fields),
            mlp_bias=fields.get("mlp_bias", False),
            tied_embeddings=fields.get("tie_word_embeddings", False),
        )
    except KeyError as missing:
        raise ExportError(f"config.json has no {missing}") from None
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise ExportError(f"config.json has a wrong value: {error}") from None


def _check_kinds(fields: dict[str, Any]) -> None:
    for kinds, names in _KINDS.items():
        for name in names.split():
            value = fields.get(name)
            if value is not None and (type(value) not in kinds or (int in kinds and value < 0)):
                raise ExportError(f"config.json has a wrong value: {name} is {value!r}")


def _windowed_layers(fields: dict[str, Any]) -> tuple[int, ...]:
    layers = range(fields["num_hidden_layers"])
    if fields["model_type"] == "mistral":
        return tuple(layers)
    if fields["model_type"] == "llama" or not fields.get("use_sliding_window"):
        return ()
    if kinds := fields.get("layer_types"):
        return tuple(at for at, kind in enumerate(kinds) if kind == "sliding_attention")
    return tuple(layers[fields.get("max_window_layers", 28) :])


def _rope_kind(rope: dict[str, Any]) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _parse_rope_scaling(rope: dict[str, Any]) -> RopeScaling | None:
    if (kind := _rope_kind(rope)) in ("default", "linear"):
        return None
    if kind != "llama3":
        raise ExportError(f"the rope scaling is {kind!r}, and not 'llama3' or 'linear'")
    return RopeScaling(
        factor=rope["factor"],
        low_freq_factor=rope["low_freq_factor"],
        high_freq_factor=rope["high_freq_factor"],
        original_context=rope["original_max_position_embeddings"],
    )
