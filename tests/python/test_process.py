"""Threads that share a model, forks, and OpenMP's environment."""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import aotload
from recorded import DEMO, FIXTURES, ONLY_CUBLAS, assert_close, assert_replays, calls

OPERATORS = FIXTURES / "artifacts/2.11-operators.so"
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def exit_status_of_fork(work: Callable[[], object]) -> int:
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)
    deadline = time.monotonic() + 60
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, 9)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def test_a_forked_child_starts_all_its_threads_again() -> None:
    model = aotload.load(DEMO, threads=3)
    assert_replays(model, DEMO)

    def use() -> None:
        model(numpy.ones((1, 200), "i4"), numpy.arange(200, dtype="i4"))
        assert len(list(Path("/proc/self/task").iterdir())) == 3
        assert_replays(model, DEMO)

    assert exit_status_of_fork(use) == 0


@pytest.mark.parametrize("activity", ["call", "load"])
def test_a_fork_during_another_threads_work_never_hangs(activity: str) -> None:
    model, is_over = aotload.load(DEMO, threads=2), threading.Event()

    def keep_busy() -> None:
        while not is_over.is_set():
            if activity == "call":
                assert_replays(model, DEMO)
            else:
                with aotload.load(DEMO) as other:
                    other.read_ahead()

    def use() -> None:
        try:
            assert_replays(model, DEMO)
        except aotload.Error as error:
            assert activity == "call" and "forked while another thread" in str(error)
        model.close()
        assert_replays(aotload.load(DEMO), DEMO)

    model.read_ahead()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            assert [exit_status_of_fork(use) for _ in range(25)] == [0] * 25
        finally:
            is_over.set()
        busy.result()


def test_a_fork_at_the_start_of_another_threads_load_never_hangs() -> None:
    def load() -> None:
        aotload.load(DEMO).close()

    for _ in range(40):
        (loading := threading.Thread(target=load)).start()
        assert exit_status_of_fork(load) == 0
        loading.join()


@pytest.mark.parametrize("artifact", [OPERATORS, ONLY_CUBLAS])
def test_runners_share_one_copy_of_the_weights(artifact: Path) -> None:
    one, several = aotload.load(artifact), aotload.load(artifact, num_runners=3)
    assert (one.report.runners, several.report.runners) == (1, 3)
    if one.report.gpu:
        assert several.report.gpu.upload_bytes == one.report.gpu.upload_bytes
    inputs, outputs = next(calls(artifact))
    name = several.get_constant_fqns()[0]
    with ThreadPoolExecutor(5) as pool:
        for found in pool.map(lambda _: several(*inputs), range(40)):
            assert_close(found, outputs)
        for model in (one, several):
            model.loader.update_constant_buffer({name: model.get_constant(name) * 2}, False, False)
        changed = one(*inputs)
        assert not all(map(numpy.array_equal, changed, outputs))
        for found in pool.map(lambda _: several(*inputs), range(40)):
            assert_close(found, changed)


def test_a_model_with_a_kv_cache_has_one_runner() -> None:
    assert aotload.load(DEMO, num_runners=4).report.runners == 1
    with pytest.raises(aotload.InputError, match="1 to 256 runners"):
        aotload.load(DEMO, num_runners=0)


@pytest.mark.parametrize(
    "setting", ["OMP_PROC_BIND=true", "OMP_PLACES=cores", "GOMP_CPU_AFFINITY=0"]
)
def test_openmps_binding_does_not_confine_the_process(setting: str) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    program = f"""import os, aotload
before = os.sched_getaffinity(0)
model = aotload.load({str(DEMO)!r})
assert os.sched_getaffinity(0) == before"""
    subprocess.run(["env", setting, sys.executable, "-c", program], check=True)


def test_a_package_loads_from_bytes_and_tells_its_metadata_unloaded() -> None:
    model = aotload.load(DEMO.read_bytes())
    assert_replays(model, DEMO)
    assert aotload.Loader.load_metadata_from_package(DEMO, "model") == model.get_metadata()


def test_a_fork_waits_for_the_import_of_ml_dtypes() -> None:
    script = f"""
import os, sys, threading, time, aotload
begun = threading.Event()
class Slow:
    def find_spec(self, name, *_):
        if name == "ml_dtypes._finfo":
            begun.set()
    def __init__(self):
        sys.addaudithook(lambda event, _: event == "exec" and begun.is_set() and time.sleep(0.1))
sys.meta_path.insert(0, Slow())
models = [aotload.load({str(FIXTURES / "artifacts/2.6-bf16.pt2")!r}) for _ in range(2)]
threading.Thread(target=models[0].get_constant, args=["norm.weight"]).start()
begun.wait()
if not os.fork():
    __import__("signal").alarm(20)
    os._exit(models[1].get_constant("norm.weight").dtype.name != "bfloat16")
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
