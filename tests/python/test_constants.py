"""Weights that are given after the load."""

import numpy
import pytest

import aotload
from recorded import DEMO, WEIGHTLESS, assert_replays, calls, tensors_in

CHECKPOINT = WEIGHTLESS.with_suffix(".weights.safetensors")


def test_a_weightless_model_runs_once_it_has_all_its_weights() -> None:
    model, weights = aotload.load(WEIGHTLESS), tensors_in(CHECKPOINT)
    assert sorted(model.get_constant_fqns()) == ["k_cache", "scale", "transposed", "view"]
    first = {"view": weights.pop("view")}
    with pytest.raises(aotload.InputError, match=r"full update also needs .*scale"):
        model.load_constants(first, check_full_update=True)
    model.load_constants(weights, check_full_update=False)
    with pytest.raises(aotload.Error, match="has not been given view"):
        assert_replays(model, WEIGHTLESS)
    model.load_constants(first, check_full_update=False)
    assert_replays(model, WEIGHTLESS)


def test_weights_come_from_files_at_the_load_or_later() -> None:
    assert_replays(aotload.load(WEIGHTLESS, weights=CHECKPOINT), WEIGHTLESS)
    model = aotload.load(WEIGHTLESS)
    model.replace_weights([str(CHECKPOINT)])
    assert_replays(model, WEIGHTLESS)


def test_user_managed_weights_are_used_where_they_lie() -> None:
    model, weights = aotload.load(WEIGHTLESS), tensors_in(CHECKPOINT)
    # The model writes to this one, so a copy would not do.
    turned = {"k_cache": numpy.zeros((3, 9), "f4", order="F")}
    with pytest.raises(aotload.InputError, match=r"k_cache must be .* strides \[9, 1\]"):
        model.load_constants(weights | turned, check_full_update=True, user_managed=True)
    cache = numpy.zeros((3, 9), "f4")
    weights |= {"transposed": numpy.asfortranarray(weights["transposed"]), "k_cache": cache}
    model.load_constants(weights, check_full_update=True, user_managed=True)
    del weights
    assert_replays(model, WEIGHTLESS)
    assert cache.any() and (cache == model.get_constant("k_cache")).all()

    left_behind = cache.copy()
    model.load_constants({"k_cache": numpy.zeros_like(cache)}, check_full_update=False)
    assert not model.get_constant("k_cache").any()
    assert (cache == left_behind).all()


def test_a_wrong_constant_changes_nothing() -> None:
    model = aotload.load(DEMO)
    norm = model.get_constant("norm.weight")
    for wrong in [{"absent": norm}, {"layers.0.input_layernorm.weight": norm[1:]}]:
        with pytest.raises(aotload.InputError, match=next(iter(wrong))):
            model.load_constants({"norm.weight": -norm} | wrong, check_full_update=False)
    assert_replays(model, DEMO)
    inputs, (logits,) = next(calls(DEMO))
    model.load_constants({"norm.weight": numpy.zeros_like(norm)}, check_full_update=False)
    assert logits.any() and not model(*inputs).any()
