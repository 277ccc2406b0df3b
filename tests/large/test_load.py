"""The memory that a load of 16 GB takes, and whether the report tells it rightly."""

import json
import os
import subprocess
import tempfile

import pytest

from commands import AOTLOAD, ROOT, generate, on_simulator
from measured_files import by_script, llama_shape_for_cuda
from storage import evict

MIB = 1 << 20


def checked_report(launcher, artifact, tokens, *flags):
    """Its resident peak is the one that GNU time sees."""
    with tempfile.NamedTemporaryFile() as peak:
        timed = [*launcher, "/usr/bin/time", "-f", "%M", "-o", peak.name, AOTLOAD]
        report = generate(timed, artifact, "1,2,3", tokens, *flags)
        assert report["run"]["peak_host_bytes"] == about(int(peak.read()) * 1024)
        return report


def about(size):
    return pytest.approx(size, rel=0.02, abs=2 * MIB)


def test_the_cpu_keeps_no_copy_of_the_weights(folder):
    evict(artifact := by_script(folder / "8b.pt2", "make_8b_shape.py"))
    for _cache in ("cold", "warm"):
        report = checked_report([], artifact, 4)
        assert report["load"]["peak_host_bytes"] < 32 * MIB
        assert report["run"]["peak_host_private_bytes"] < 256 * MIB


@pytest.mark.parametrize("mode", ["mmap", "read", "direct"])
def test_a_simulated_gpu_holds_the_weights_once(folder, tmp_path, mode):
    artifact, counts = llama_shape_for_cuda(folder, tenth=False), tmp_path / "counts.json"
    card = on_simulator("--memory", "24GiB", "--report", counts)
    report = checked_report(card, artifact, 0, "--load-mode", mode)
    load, seen = report["load"], json.loads(counts.read_text())
    assert seen["peak_bytes"][0] - seen["context_bytes"] <= load["gpu"]["resident_bytes"] + 64 * MIB
    assert load["peak_device_bytes"] == about(seen["peak_allocated_bytes"])
    assert report["run"]["peak_host_bytes"] < 256 * MIB


def test_every_byte_reaches_a_simulated_gpu(folder):
    tests = "cargo test --test end_to_end -- --ignored --test-threads 1 gpu::large"
    environment = os.environ | {"AOTLOAD_16GB": str(llama_shape_for_cuda(folder, tenth=False))}
    subprocess.run(tests.split(), cwd=ROOT, env=environment, check=True)
