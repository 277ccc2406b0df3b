"""Tells from a checkpoint's `quantization_config` whether its weights can be read."""

from dataclasses import dataclass, field
from typing import Any

from .errors import ExportError
from .packing import GROUP

_COMPRESSED_FORMATS = {"pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"}


@dataclass
class Scheme:
    """What the tensors themselves do not show."""

    method: str
    #: Of the integers.
    bits: set[int] = field(default_factory=set)
    #: The outputs and inputs that share a scale.
    blocks: list[list[int]] = field(default_factory=list)
    #: GPTQ's first format stores each zero point less one.
    zero_bias: int = 0


def scheme_of(config: Any) -> Scheme:
    try:
        method = str(config.get("quant_method") or "modelopt" * ("quant_algo" in config)).lower()
        if method in ("gptq", "awq"):
            return _integers(method, config)
        if method == "compressed-tensors":
            return _compressed(config)
        if method == "modelopt" and config["quant_algo"] not in ("FP8", "NVFP4"):
            raise _refusal(f"ModelOpt's {config['quant_algo']}")
        if method not in ("fp8", "fbgemm_fp8", "modelopt", "mxfp4"):
            raise _refusal(method or "a method that it does not name")
        return Scheme(method, blocks=list(filter(None, [config.get("weight_block_size")])))
    except (AttributeError, KeyError, TypeError) as error:
        raise ExportError(f"the quantization_config is malformed ({error!r})") from error


def _refusal(name: str) -> ExportError:
    known = "FP8, MXFP4, NVFP4, GPTQ, AWQ and compressed-tensors"
    return ExportError(f"the checkpoint is quantized with {name}, and only {known} can be read")


def _check_integers(name: str, bits: int, group: int | None) -> None:
    if bits not in (4, 8):
        raise _refusal(f"{name} in {bits} bits")
    if bits == 4 and max(group or 0, 0) % GROUP:
        raise _refusal(f"{name} in groups of {group}")


def _integers(method: str, config: Any) -> Scheme:
    named = (config.get(it) for it in ("checkpoint_format", "format", "version"))
    layout = str(next(filter(None, named), "gptq" if method == "gptq" else "gemm")).lower()
    bits = config["bits"]
    if layout not in (("gptq", "gptq_v2") if method == "gptq" else ("gemm",)):
        raise _refusal(f"{method} in the layout {layout}")
    if config.get("pack_dtype", "int32") != "int32" or (method, bits) == ("awq", 8):
        raise _refusal(f"{method} in {bits} bits of {config.get('pack_dtype', 'int32')}")
    if config.get("rotation"):
        raise _refusal(f"{method} and a rotation")
    _check_integers(method, bits, config.get("group_size"))
    return Scheme(method, {bits}, zero_bias=int(layout == "gptq"))


def _compressed(config: Any) -> Scheme:
    scheme = Scheme("compressed-tensors")
    if config.get("transform_config"):
        raise _refusal("compressed-tensors' transforms")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors' {sparsity}")
    for group in (config.get("config_groups") or {}).values():
        layout, weights = group.get("format") or config["format"], group.get("weights")
        if weights and layout.removesuffix("-quantized") not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors' {layout}")
        if weights and weights["type"] == "int":
            _check_integers(scheme.method, weights["num_bits"], weights.get("group_size"))
            scheme.bits.add(weights["num_bits"])
        if weights and weights.get("block_structure"):
            scheme.blocks.append(weights["block_structure"])
    return scheme
