"""What a load takes, reports and gives back, and how it fails."""

import copy
import io
import multiprocessing
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy
import pytest

import aotload
from recorded import DEMO, DYNAMIC, FIXTURES, assert_close, assert_replays, calls


def holdings(artifact: Path) -> tuple[int, int, int]:
    """This process's mappings of an artifact and of its code, its descriptors and its threads."""
    maps = Path("/proc/self/maps").read_text()
    descriptors, threads = (len(list(Path("/proc/self", it).iterdir())) for it in ("fd", "task"))
    return maps.count(str(artifact)) + maps.count("aotload-image"), descriptors, threads


def test_closing_gives_everything_back_and_results_stay(tmp_path: Path) -> None:
    artifact, (inputs, outputs) = shutil.copy(DEMO, tmp_path), next(calls(DEMO))
    before = holdings(artifact)
    with aotload.load(artifact, threads=3) as model:
        logits = model(*inputs)
        assert all(now > then for now, then in zip(holdings(artifact), before, strict=True))
    assert holdings(artifact) == before
    assert_close(logits, outputs)
    model.close()
    with pytest.raises(aotload.Error, match="closed"):
        model(*inputs)
    assert model.get_metadata()["AOTI_DEVICE_KEY"] == model.report.device == "cpu"


def test_forgetting_a_model_gives_everything_back() -> None:
    before = holdings(DEMO)
    aotload.load(DEMO, threads=3)(*next(calls(DEMO))[0])
    assert holdings(DEMO) == before


def test_the_report() -> None:
    report = aotload.load(DYNAMIC, threads=3).report
    assert (report.backend, report.threads, report.gpu) == ("native", 3, None)
    assert list(report.step_seconds) == ["open", "check", "link", "survey", "plan", "place"]
    assert report.seconds == pytest.approx(sum(report.step_seconds.values()))
    assert 0 < report.weight_bytes < DYNAMIC.stat().st_size
    assert 0 < report.peak_host_private_bytes < report.peak_host_bytes


def test_an_open_file_and_a_name_that_is_no_text(tmp_path: Path) -> None:
    assert_replays(aotload.load(io.BytesIO(DYNAMIC.read_bytes())), DYNAMIC)
    odd = shutil.copy(DYNAMIC, tmp_path / os.fsdecode(b"mod\xe8le.pt2"))
    assert_replays(aotload.load(odd), DYNAMIC)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_and_close_its_parents_model() -> None:
    model, (inputs, outputs) = aotload.load(DEMO, threads=3), next(calls(DEMO))
    model(*inputs)

    def use() -> None:
        with model:
            assert_close(model(*inputs), outputs)

    child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_copy_shares_the_model_and_pickling_says_what_to_do() -> None:
    model = aotload.load(DEMO)
    assert copy.deepcopy({"model": model})["model"] is model
    with pytest.raises(TypeError, match="pass its path"):
        pickle.dumps(model)


@pytest.mark.parametrize(
    ("path", "options", "kind", "phrase"),
    [
        (FIXTURES / "absent.pt2", {}, FileNotFoundError, "absent.pt2"),
        (FIXTURES / "demo/tokenizer.json", {}, aotload.Error, "tokenizer.json"),
        (FIXTURES / "artifacts/2.5-linked.so", {}, aotload.Error, "libtorch="),
        (42, {}, TypeError, "not int"),
        (io.StringIO("text"), {}, TypeError, "binary"),
        (DEMO, {"device": "cuda"}, aotload.InputError, "device=None"),
        (DEMO, {"device": "tpu"}, aotload.InputError, "tpu"),
        (DEMO, {"model_name": "other"}, aotload.InputError, "model_name="),
        (DEMO, {"backend": "onnx"}, aotload.InputError, "auto, native, libtorch"),
        (DEMO, {"reserve": "plenty"}, aotload.InputError, "512MiB"),
        (DEMO, {"threads": 5000}, aotload.InputError, "5000"),
        (DEMO, {"threads": -1}, aotload.InputError, "threads"),
        (DEMO, {"weights": FIXTURES / "absent"}, aotload.Error, "absent"),
    ],
)
def test_a_failed_load(
    path: Any, options: dict[str, Any], kind: type[Exception], phrase: str
) -> None:
    with pytest.raises(kind, match=phrase) as caught:
        aotload.load(path, **options)
    assert " --" not in str(caught.value).replace("aotload inspect --constants", "")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_path_that_looks_like_a_flag_is_reported_as_it_is() -> None:
    with pytest.raises(FileNotFoundError, match="models--org--model--reserve"):
        aotload.load("models--org--model--reserve.pt2")


def test_a_failed_call_is_an_exception_and_the_model_goes_on() -> None:
    model, ((tokens, positions), outputs) = aotload.load(DYNAMIC), next(calls(DYNAMIC))
    for arguments, kind, phrase in [
        ((tokens,), aotload.InputError, "takes 2 inputs, not 1"),
        ((tokens.tolist(), positions), aotload.InputError, "argument 0 is of type list"),
        ((tokens.astype("i8"), positions), aotload.InputError, "not int64"),
        ((tokens[0], positions), aotload.InputError, "as input 0"),
        ((tokens.astype("U3"), positions), BufferError, "DLPack"),
        ((numpy.full_like(tokens, 96), positions), aotload.Error, "out of bounds"),
    ]:
        with pytest.raises(kind, match=phrase):
            model(*arguments)
    assert_close(model(tokens, positions), outputs)


def test_overwriting_the_file_is_an_exception(tmp_path: Path) -> None:
    artifact = Path(shutil.copy(DEMO, tmp_path))
    model = aotload.load(artifact)
    artifact.write_bytes(b"")
    with pytest.raises(aotload.Error, match="changed"):
        model(*next(calls(DEMO))[0])


def test_a_budget_that_is_too_small_is_refused_with_one_that_does() -> None:
    with pytest.raises(aotload.Error, match=r"needs at least (\d+) MiB") as refusal:
        aotload.load(DEMO, memory="1MiB")
    least = str(refusal.value).split("at least ")[1].split()[0]
    assert_replays(aotload.load(DEMO, memory=(int(least) + 1) << 20), DEMO)
