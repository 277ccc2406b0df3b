"""Quantized checkpoints, against the weights that their own libraries read from them."""

import json
from zipfile import ZipFile

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from aotload_export.checkpoint import Checkpoint
from aotload_export.conversion import convert
from aotload_export.errors import ExportError
from aotload_export.export import export
from aotload_export.stored import loaded
from batches import logits_in_chunks
from sweep import difference
from tiny import VOCABULARY, reference_model, save_tiny_model

SIZES = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}


def assert_weights(folder, expected, kind):
    """Scales are kept in fp16, and the library rounds four-bit floats to bf16."""
    model = Checkpoint(str(folder)).load()
    for name, weight in model.state_dict().items():
        torch.testing.assert_close(
            loaded(weight), expected[name].float(), rtol=5e-3 if kind == "fp4" else 1e-3, atol=1e-6
        )
    matrices = convert(model).matrices.values()
    assert {it.quantization(None) for it in matrices if it.role == "hidden"} == {kind}


def assert_package(folder, model):
    """The CPU rounds the inputs to int8."""
    export(str(folder), folder / "model.pt2", "cpu", "fp32", None, None)
    tokens = torch.randint(VOCABULARY, (20,))
    logits = logits_in_chunks(folder / "model.pt2", [tokens], longest_chunk=1)
    assert difference(logits, model(tokens[None]).logits[0]) < 0.03
    assert torch.equal(logits_in_chunks(folder / "model.pt2", [tokens], longest_chunk=20), logits)


def tame_model(folder, family, **fields):
    """Its activations do not grow, so rounding does not either."""
    save_tiny_model(folder, family, **SIZES | fields)
    model = reference_model(folder)
    for weight in (it for it in model.parameters() if it.dim() > 1):
        weight.data = weight / 4
    model.save_pretrained(folder)
    return model


def compress(model, folder, preset, **changes):
    """With each group's own range. The model is left with the library's dequantized weights."""
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    rule = scheme.weights.model_copy(update=changes)
    scheme.input_activations, scheme.weights = None, rule
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (it for it in model.modules() if hasattr(it, "weight_scale")):
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        groups = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        low, high, whole = groups.amin((1, 3)), groups.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, rule, whole)
        layer.weight_scale.data = scales.view_as(layer.weight_scale)
        layer.weight_zero_point.data = zeros.view_as(layer.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: it.float() for name, it in model.state_dict().items()}


@pytest.mark.parametrize(
    ("preset", "kind"),
    [(it, "int8") for it in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "W8A8", "W8A16")]
    + [
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("W4A8", "int4"),
        ("NVFP4A16", "fp4"),
        ("MXFP4A16", "fp4"),
    ],
)
def test_compressed_tensors(tmp_path, preset, kind):
    model = tame_model(tmp_path, "llama")
    assert_weights(tmp_path, compress(model, tmp_path, preset), kind)


def test_eight_bit_integers_with_zero_points(tmp_path):
    model = tame_model(tmp_path, "llama")
    assert_weights(tmp_path, compress(model, tmp_path, "W8A8", symmetric=False), "int8")


def rewrite(folder, config, change):
    """`change` gives the tensors that replace one, or None."""
    tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    new = {
        key: it
        for name, old in tensors.items()
        for key, it in (change(name, old) or {name: old}).items()
    }
    save_file({name: it.contiguous() for name, it in new.items()}, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))


def test_transformers_fp8_in_blocks_that_do_not_divide_a_matrix(tmp_path):
    expected = dict(tame_model(tmp_path, "llama", intermediate_size=160).state_dict())

    def change(name, weight):
        if not name.endswith("proj.weight"):
            return None
        scales = torch.rand([-(-it // 128) for it in weight.shape]) / 500 + 0.001
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[
            : len(weight), : weight.shape[1]
        ]
        rounded = (weight / each).to(torch.float8_e4m3fn)
        expected[name] = rounded.float() * each
        return {name: rounded, f"{name}_scale_inv": scales}

    rewrite(tmp_path, FineGrainedFP8Config().to_dict(), change)
    assert_weights(tmp_path, expected, "int8")


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model = tame_model(tmp_path, "gpt_oss", num_local_experts=2, layer_types=["full_attention"])

    def change(name, weight):
        if weight.dim() < 3:
            return None
        blocks = torch.randint(
            256, (2, weight.shape[2], weight.shape[1] // 32, 16), dtype=torch.uint8
        )
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        )
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    rewrite(tmp_path, {"quant_method": "mxfp4"}, change)
    assert_package(tmp_path, model)
    with ZipFile(tmp_path / "model.pt2") as package:
        assert any(
            b'quantization": "fp4' in package.read(it)
            for it in package.namelist()
            if it.endswith(".json")
        )


def words(nibbles, order=range(8)):
    shifted = nibbles.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)
    return shifted.sum(-1).int()


@pytest.mark.parametrize(("method", "family"), [("gptq", "llama"), ("awq", "mixtral")])
def test_zero_points_and_an_order_of_the_inputs_are_kept(tmp_path, method, family):
    """Both layouts were compared with GPTQModel's and AutoAWQ's, which are too heavy to install."""
    plain, folder = tmp_path / "plain", tmp_path / "quantized"
    for it in (plain, folder):
        tame_model(it, family, num_local_experts=2)
    expected = {}

    def change(name, weight):
        if weight.dim() < 2 or "layers" not in name or name.endswith("gate.weight"):
            return None
        (outputs, inputs), stem = weight.shape, name.removesuffix("weight")
        groups = (torch.randperm(inputs) if method == "gptq" else torch.arange(inputs)) // 64
        nibbles, zeros = (
            torch.randint(16, weight.shape),
            torch.randint(5, 11, (outputs, inputs // 64)),
        )
        scales = (torch.rand(zeros.shape) / 100 + 0.005).half()
        expected[name] = (nibbles - zeros[:, groups]) * scales.float()[:, groups]
        if method == "gptq":
            own = {"qweight": words(nibbles).T, "qzeros": words(zeros.T - 1), "g_idx": groups.int()}
        else:
            own = {
                key: words(it.T, [0, 2, 4, 6, 1, 3, 5, 7])
                for key, it in (("qweight", nibbles), ("qzeros", zeros))
            }
        return {stem + key: it for key, it in (own | {"scales": scales.T}).items()}

    rewrite(folder, {"quant_method": method, "bits": 4, "group_size": 64}, change)
    save_file(load_file(plain / "model.safetensors") | expected, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").replace(plain / "model.safetensors")
    model = reference_model(plain)
    assert_weights(folder, model.state_dict(), "int4")
    assert_package(folder, model)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq in 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "layout marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "layout gemv"),
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": 1}}, "transforms"),
        ({"group_size": 64, "bits": 4}, "does not name"),
        ({"quant_method": "gptq"}, "malformed"),
    ],
)
def test_any_other_scheme_is_refused_before_the_weights_are_wanted(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": config})
    )
    with pytest.raises(ExportError, match=cause):
        Checkpoint(str(tmp_path))


def test_a_scale_that_nothing_would_apply_is_an_error(tmp_path):
    tame_model(tmp_path, "llama")
    extra = {"model.layers.0.mlp.act.scales": torch.ones(128)}
    rewrite(tmp_path, {"quant_method": "awq", "bits": 4}, lambda name, it: {name: it} | extra)
    with pytest.raises(ExportError, match=r"act\.scales is a part of awq"):
        Checkpoint(str(tmp_path)).load()
