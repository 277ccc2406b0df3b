"""The artifacts that the card makes. Their exports run side by side, from the start."""

import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from machine import Machine
from report import Check, FailedError, Findings, SkippedError

#: Each is named after its recipe.
SMALL = ["operators.pt2", "bert.pt2", "llama.pt2", "resnet.pt2", "int8.pt2", "int4.pt2"]
#: Only aotload runs these.
FORMAT_2 = ["format-2.pt2", "floats.pt2", "experts.pt2"]
#: One for each kind of state, named after its family.
WITH_STATE = ["qwen3_5_text.pt2", "falcon_h1.pt2", "mamba.pt2"]
SMALL += [*FORMAT_2, *WITH_STATE, "f32-static.so"]
#: Those of `timed_cases`.
TIMED = ["bias", "attention-decode", "attention-prefill", "attention-encoder", "convolution"]
TIMED += ["depthwise", "int8-decode", "int8-prefill", "int4-decode", "int4-batch", "int4-prefill"]
SMALL_SECONDS, LARGE_SECONDS = 300, 540


class Exports:
    def __init__(self, machine: Machine, slowness: float, archive: Path) -> None:
        """`archive` is where the small artifacts are kept, without its `.tar.gz`."""
        self.machine, self.slowness, self.archive = machine, slowness, archive
        self.small_folder = machine.folder / "small"
        self.by_torch = machine.folder / "by-torch.pt2"
        self.streamed = machine.folder / "streamed.pt2"
        self.for_prefill = machine.folder / "prefill/model.so"
        self.for_engine = machine.folder / "int4.pt2"
        self.stand_ins = machine.folder / "stand-ins"
        # tests/torch/run has the other small ones on the simulator, which times nothing.
        self.small_names = ["bert.pt2", "experts.pt2"] if machine.is_simulated else SMALL
        self.timed_names = TIMED[:1] if machine.is_simulated else TIMED
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self.running: dict[Path, Future[Findings]] = {}

    def start_large(self) -> None:
        self._start(self.by_torch, LARGE_SECONDS, self._large_job(self.by_torch))

    def start_small(self, names: list[str]) -> None:
        self.small_folder.mkdir(exist_ok=True)
        for artifact in (self.small_folder / it for it in names if it in self.small_names):
            job: list[object] = ["export_small", artifact, artifact.name in WITH_STATE]
            self._start(artifact, SMALL_SECONDS, job)

    def start_timed(self) -> None:
        for name in self.timed_names:
            artifact = self.machine.folder / f"{name}.pt2"
            job: list[object] = ["export_timed", name, artifact, self.machine.torchs_device]
            self._start(artifact, SMALL_SECONDS, job)

    def start_for_prefill(self) -> None:
        if not self.machine.is_simulated:
            self.for_prefill.parent.mkdir(exist_ok=True)
            self._start(self.for_prefill, LARGE_SECONDS, ["export_for_prefill", self.for_prefill])

    def start_for_engine(self) -> None:
        job: list[object] = ["export_int4", self.for_engine, self.machine.is_simulated]
        self._start(self.for_engine, LARGE_SECONDS, job)

    def start_stand_ins(self) -> None:
        self._start(self.stand_ins, SMALL_SECONDS, ["export_stand_ins", self.stand_ins])

    def for_torchs_runner(self, on_a_card: Callable[[], Path], stand_in: str) -> Path:
        return (
            self.finished(self.stand_ins) / stand_in if self.machine.is_simulated else on_a_card()
        )

    def keep_small_ones(self, _: Machine) -> Findings:
        wait(job for path, job in self.running.items() if path.parent == self.small_folder)
        size = (
            Path(shutil.make_archive(str(self.archive), "gztar", self.small_folder)).stat().st_size
        )
        return Findings([Check(f"artifacts.tar.gz has {size:,} bytes", size > 1000)])

    def await_torchs_writer(self, _: Machine) -> Findings:
        self._await_all()
        return self.running[self.by_torch].result()

    def stream_instead(self, machine: Machine) -> Findings:
        if self.by_torch.exists():
            raise SkippedError("torch's writer has made it")
        return self._export(machine, self.streamed, self._large_job(self.streamed))

    def _await_all(self) -> None:
        """Until then they use the card and the cores, which would spoil a measurement."""
        wait(self.running.values())

    def large(self) -> Path:
        for artifact in (self.by_torch, self.streamed):
            if artifact.exists():
                return artifact
        raise FailedError("the large artifact was not made")

    def small(self, name: str) -> Path:
        if name not in self.small_names:
            raise SkippedError("tests/torch/run has it on the simulator")
        self.running[self.small_folder / name].result()
        return self.small_folder / name

    def finished(self, artifact: Path) -> Path:
        """For a measurement."""
        self._await_all()
        self.running[artifact].result()
        return artifact

    def _large_job(self, artifact: Path) -> list[object]:
        return ["export_large", artifact, self.machine.is_simulated, artifact == self.by_torch]

    def _start(self, artifact: Path, seconds: float, job: list[object]) -> None:
        if artifact in self.running:
            return
        self.running[artifact] = self.pool.submit(
            lambda: self._export(self.machine.within(seconds * self.slowness), artifact, job)
        )

    def _export(self, machine: Machine, artifact: Path, job: list[object]) -> Findings:
        has_kernels, figures = (
            artifact.parent == self.small_folder or artifact == self.for_engine,
            {},
        )
        last_file = artifact.with_suffix(".kernels.json") if has_kernels else artifact
        if not last_file.exists():
            # Inductor's cache keeps a whole copy of the artifact, for which the disk has no room.
            with tempfile.TemporaryDirectory(dir=machine.folder) as scratch:
                machine = machine.setting(TORCHINDUCTOR_CACHE_DIR=scratch, TMPDIR=scratch)
                if artifact not in (self.by_torch, self.streamed):
                    machine = machine.setting(TORCHINDUCTOR_COMPILE_THREADS="1")
                outcome = machine.torch(str(job[0]), *job[1:])
            figures = {"export_seconds": outcome.seconds, "host_peak_bytes": outcome.host_bytes}
        size = artifact.stat().st_size
        return Findings([Check(f"{artifact.name} has {size:,} bytes", size > 0)], figures)
