"""The script for a real GPU, on the simulator: it passes, and each kind of verdict can fail."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import pytest

from answers_steps import judge

HERE = Path(__file__).parent
IN_24_GB, IN_12_GB = "16 GB in 24 GB", "16 GB in 12 GB, offloaded"


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """It keeps the exports from one test to the next."""
    return tmp_path_factory.mktemp("artifacts")


def run(folder: Path, report: Path, *arguments: str, aotload: Path | None = None) -> int:
    command = [HERE / "run", "--rehearse", "--folder", folder, "--report", report, *arguments]
    command += ["--wheel", os.environ["REHEARSAL_WHEEL"]]
    command += ["--aotload", aotload] if aotload else []
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(list(map(str, command)), env=environment, check=False).returncode


def steps_in(report: Path) -> dict[str, Any]:
    return {it["step"]: it for it in json.loads((report / "report.json").read_text())["steps"]}


def wrapper(folder: Path, before: str) -> Path:
    """The binary, after some words of shell."""
    script = folder / "aotload"
    script.write_text(f'#!/bin/sh\n{before} exec "$REHEARSAL_BINARY" "$@"\n')
    script.chmod(0o755)
    return script


def test_it_runs_in_the_background_and_names_what_it_skips(folder: Path, tmp_path: Path) -> None:
    assert run(folder, tmp_path, "--background", "--watch", "--watch-seconds", "3") == 3
    assert steps_in(tmp_path)["the card"]["verdict"] == "running"
    assert run(folder, tmp_path, "--background") == 1
    shutil.rmtree(tmp_path)
    assert run(folder, tmp_path, "--watch", "--watch-seconds", "2400") == 0

    steps = steps_in(tmp_path)
    for name in (
        IN_24_GB,
        IN_12_GB,
        "unload and load again",
        "aotload doctor",
        "a fresh bert.pt2",
        "a fresh experts.pt2",
        "int4, one sequence",
        "int4, many sequences",
        "decoding beside torch",
        "prefill beside torch",
        "our kernels' times",
    ):
        assert steps[name]["verdict"] == "passed"
    assert steps[IN_24_GB]["findings"]["figures"]["artifact"] == "by-torch.pt2"
    assert steps["our kernels under memcheck"]["verdict"] == "skipped"
    assert all(it["findings"]["checks"] or it["reason"] for it in steps.values())
    with tarfile.open(tmp_path / "artifacts.tar.gz") as archive:
        assert {"./bert.pt2", "./bert.answers.safetensors"} <= set(archive.getnames())


@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        ("PLANTED_DEVICE_BYTES=1600000000", "are free"),
        ("PLANTED_DEVICE_BYTES=200000000", "the device peak is"),
        ("PLANTED_HOST_BYTES=1600000000", "the host peak is"),
    ],
)
def test_a_second_copy_of_the_weights_fails_the_proof(
    folder: Path, tmp_path: Path, planted: str, finding: str
) -> None:
    library = tmp_path / "second_copy.so"
    subprocess.run(["gcc", "-shared", "-fPIC", HERE / "second_copy.c", "-o", library], check=True)
    aotload = wrapper(tmp_path, f"{planted} LD_PRELOAD={library}")
    assert run(folder, tmp_path, "proof", aotload=aotload) == 1
    step = steps_in(tmp_path)[IN_24_GB]
    broken = [it["claim"] for it in step["findings"]["checks"] if not it["holds"]]
    assert step["verdict"] == "failed"
    assert finding in " ".join([*broken, step["reason"]])


def test_wrong_tokens_fail_and_a_hang_ends_at_the_deadline(folder: Path, tmp_path: Path) -> None:
    hanging = wrapper(tmp_path, "sleep 600;")
    assert run(folder, tmp_path, "proof", "--minutes", "0.1", aotload=hanging) == 1
    assert steps_in(tmp_path)[IN_24_GB]["verdict"] == "timed out"

    without_kernels = wrapper(tmp_path, "SIMGPU_KERNELS=skip")
    assert run(folder, tmp_path, "fixtures", "--minutes", "0.1", aotload=without_kernels) == 1
    assert steps_in(tmp_path)["the command's tokens"]["verdict"] == "failed"


@pytest.mark.parametrize(("recipe", "attention"), [("operators", "flash"), ("llama", "efficient")])
def test_an_export_for_sm_89_runs(tmp_path: Path, recipe: str, attention: str) -> None:
    """Most users' cards are of that kind, and torch picks other attention for them."""
    artifact, kernels = tmp_path / "model.pt2", tmp_path / "model.kernels.json"
    fake = [sys.executable, "-m", "fake_h100", "--architecture", "89", "--kernels", kernels]
    subprocess.run(list(map(str, [*fake, "recipes", f"cuda-{recipe}", artifact])), check=True)
    called = set(re.findall(r"cuda__scaled_dot_product_([a-z]+)", artifact.read_text("latin-1")))
    assert attention in called and "cudnn" not in called
    shutil.unpack_archive(os.environ["REHEARSAL_WHEEL"], tmp_path / "wheel", "zip")
    paths = os.pathsep.join(map(str, [tmp_path / "wheel", HERE / "../python"]))
    card = [HERE / "../simgpu/run", "--architecture", "89", "--kernels", kernels]
    replay = [sys.executable, HERE / "wheel_side.py", "replay", json.dumps([str(artifact)])]
    command = [*card, "--python", sys.executable, "--", "env", f"PYTHONPATH={paths}", *replay]
    found = json.loads(subprocess.check_output(list(map(str, command))))
    assert judge(found, "eager torch's", "native").verdict() == "passed", found


def test_the_holder_leaves_only_what_was_asked_for(tmp_path: Path) -> None:
    """Each process has its own simulator, so a rehearsal makes the card small instead."""
    simulator = [HERE / "../simgpu/run", "--memory", "8GB", "--report", tmp_path / "seen", "--"]
    command = [*simulator, sys.executable, HERE / "driver.py", "hold", "[2400000000]"]
    printed = subprocess.check_output(list(map(str, command)), input="\n\n", text=True)
    assert printed.split()[0] == "0"
    free = 8 * 10**9 - json.loads((tmp_path / "seen").read_text())["used_bytes"][0]
    assert 2_400_000_000 - (2 << 20) <= free <= 2_400_000_000
